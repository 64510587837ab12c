"""Decides what goes through the model at each step."""

from collections import deque

from lmworker.runtime.engines.batched.pages import PageTable
from lmworker.runtime.engines.batched.sequence import Sequence, Span

UNDISTURBED = 4
"""How many times longer a step may be when no stream is waiting on it."""


class Scheduler:
    """First come, first served. When the pool is full, the newest sequence makes way.

    The pool holds any one sequence, so the oldest always advances.
    """

    def __init__(self, table: PageTable, step_tokens: int) -> None:
        self.table = table
        self._step_tokens = step_tokens
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.short_of_pages = False
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, and free its pages."""
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.table.release(sequence)
        self.short_of_pages &= bool(self.waiting)

    def schedule(self) -> list[Span]:
        """One token for each sequence that is generating, and a share of the waiting prompts."""
        self._make_room()
        unpaused = [each for each in self.running if not each.pauses or each.ready]
        spans = [_span(sequence, 1) for sequence in unpaused if sequence.behind == 1]
        budget = self._step_tokens * (1 if spans else UNDISTURBED)
        reading = deque(sequence for sequence in unpaused if sequence.behind > 1)
        while budget and (sequence := reading.popleft() if reading else self._admit()):
            if count := min(budget, sequence.ready):
                spans.append(_span(sequence, count))
                budget -= count
        return spans

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.table.grow(sequence, len(sequence.ids)):
                index += 1
                continue
            newest = self.running.pop()
            self.table.release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1

    def _admit(self) -> Sequence | None:
        admitted = bool(self.waiting) and self.table.admit(self.waiting[0])
        self.short_of_pages = bool(self.waiting) and not admitted
        if not admitted:
            return None
        sequence = self.waiting.popleft()
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(sequence)
        return sequence


def _span(sequence: Sequence, count: int) -> Span:
    start = sequence.computed
    ids = sequence.ids[start : start + count].tolist()
    return Span(sequence, start, ids, outputs=int(count == sequence.behind))
