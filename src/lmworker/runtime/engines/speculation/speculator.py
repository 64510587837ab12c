"""Adds guesses to a step where they are likely to pay."""

import logging
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from lmworker.runtime.engines.batched.pages import PageTable
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.speculation.cost import Cost
from lmworker.runtime.engines.speculation.drafter import Drafter
from lmworker.runtime.engines.speculation.lookup import Lookup
from lmworker.runtime.generation import Generation

log = logging.getLogger(__name__)

MOST_GUESSES = 7
_LEAST_ODDS = 0.1
_SURE_ENOUGH = 0.5
"""At these odds, a lookup's free guess is better than the drafter's."""
_FEW_JOBS = 8
"""Up to here, the host's work for a step is a small part of the device's."""
_WORTH_WAITING = 0.15
"""The hit rate at which fresh guesses for a few jobs gain more than that part."""
_SEARCHES_A_STEP = 2


class Speculator:
    """A guess pays if its odds beat its cost as a share of an ordinary token's.

    Reading the weights is shared by the batch, so the fuller a step, the surer a guess must be.
    """

    def __init__(self, table: PageTable, cost: Cost, drafter: Drafter | None) -> None:
        self._table, self.cost, self.drafter = table, cost, drafter
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._drafted: dict[Sequence, list[int]] = {}
        self._copying: set[Sequence] = set()
        self._searches = 0
        self.guessed = self.kept = 0

    def is_worth_waiting(self, jobs: Mapping[Sequence, Generation]) -> bool:
        """Whether guessing from the latest tokens beats overlapping the host with the device."""
        if self.drafter and jobs and self.drafter.pays(len(jobs), self.cost):
            return True
        if len(jobs) > _FEW_JOBS:
            return False
        hit_rates = 0.0
        for sequence, job in jobs.items():
            if job.token_ids:
                # A grammar often forces the next tokens, but only once it has seen the last.
                hit_rates += _SURE_ENOUGH if job.matcher else self._lookup(sequence).hit_rate
        return hit_rates > _WORTH_WAITING * len(jobs)

    def extend(self, spans: list[Span], jobs: Mapping[Sequence, Generation]) -> list[Span]:
        """The same step, with guesses after the last token of each answer that has begun."""
        streams = [s.sequence for s in spans if s.outputs and jobs[s.sequence].token_ids]
        if not streams:
            return spans
        least_odds = max(_LEAST_ODDS, self._price(len(streams)))
        guesses, unsure = {}, {}
        for sequence in streams:
            room, lookup = _room(jobs[sequence]), self._lookup(sequence)
            guesses[sequence] = lookup.guess(min(room, MOST_GUESSES), least_odds)
            if lookup.odds < _SURE_ENOUGH and not jobs[sequence].matcher:
                unsure[sequence] = room
        self._drafted = self._draft(unsure, len(streams), jobs)
        guesses |= self._drafted
        for sequence in streams:
            if matcher := jobs[sequence].matcher:
                most = min(_room(jobs[sequence]), MOST_GUESSES)
                guesses[sequence] = matcher.guesses(guesses[sequence])[:most]
        return [self._with(span, guesses.get(span.sequence, [])) for span in spans]

    def extend_ahead(self, spans: list[Span], jobs: Mapping[Sequence, Generation]) -> list[Span]:
        """Like `extend`, for a step that is made before the last one's tokens are known.

        The step after it will take its guesses as right, so a wrong one costs that step too. Only
        a sequence that is copying a passage is sure enough, and only a few are searched for one.
        """
        if self.drafter:
            self.drafter.recover()
        self._drafted = {}
        for _ in range(_SEARCHES_A_STEP):
            self._searches += 1
            self._watch(spans[self._searches % len(spans)].sequence, jobs)
        if not self._copying:
            return spans
        watched, self._copying = self._copying, set()
        least_odds = (1 + self._price(len(spans))) / 2
        for index, span in enumerate(spans):
            sequence = span.sequence
            if sequence in watched and (lookup := self._lookup(sequence)).is_copying:
                self._copying.add(sequence)
                if sequence.pending:
                    most = min(sequence.limit - span.end - 1, MOST_GUESSES)
                    guesses = lookup.guess_ahead(sequence.pending, most, least_odds)
                    spans[index] = self._with(span, guesses)
        return spans

    def learn(self, span: Span, kept: int) -> None:
        """Note how many of a span's guesses were right."""
        span.sequence.drafted = min(span.sequence.drafted, span.sequence.computed)
        self.guessed, self.kept = self.guessed + len(span.guesses), self.kept + kept
        if self.drafter and span.sequence in self._drafted:
            self.drafter.learn(len(span.guesses), kept)

    def _price(self, streams: int) -> float:
        """What a guess costs, as a share of what an ordinary token does."""
        return self.cost.per_token * streams / self.cost(streams)

    def _watch(self, sequence: Sequence, jobs: Mapping[Sequence, Generation]) -> None:
        """Follow a sequence token by token from now on, if it has begun to copy."""
        if not sequence.pending or jobs[sequence].matcher or sequence in self._copying:
            return
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence.ids)
        lookup.skip(sequence.ids)
        if lookup.is_copying:
            self._copying.add(sequence)

    def _lookup(self, sequence: Sequence) -> Lookup:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence.ids)
        lookup.follow(sequence.ids)
        return lookup

    def _draft(
        self, rooms: Mapping[Sequence, int], streams: int, jobs: Mapping[Sequence, Generation]
    ) -> dict[Sequence, list[int]]:
        if not (self.drafter and rooms):
            return {}
        chosen, depth = self.drafter.choose(rooms, streams, self.cost)
        plans = {s: jobs[s].plan for s in chosen if self._table.grow(s, len(s.ids) + depth)}
        try:
            return self.drafter.guess(plans, depth) if plans else {}
        except Exception:
            log.warning("The drafter has failed, and is off from now on", exc_info=True)
            self.drafter = None
            return {}

    def _with(self, span: Span, guesses: list[int]) -> Span:
        if not guesses or not self._table.grow(span.sequence, span.end + len(guesses)):
            return span
        return Span(span.sequence, span.start, span.ids + guesses, 1 + len(guesses), span.source)


def _room(job: Generation) -> int:
    return job.plan.max_tokens - len(job.token_ids) - 1
