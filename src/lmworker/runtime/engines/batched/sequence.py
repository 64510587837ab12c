"""A job as the scheduler sees it: integers only."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lmworker.runtime.adapters.weights import Lora

EMPTY_STATE = 0
"""This slot holds zeros, the state before the first token, and is never written."""
SPARE_STATE = 1
"""This slot takes the states that are of no use: those of padding, checks and trials."""
FIRST_STATE = 2


class Sequence:
    """Token ids, of which the first `computed` have their keys and values in `pages`.

    Prefill, decode and recovery from preemption are all the same thing: `computed` catching up
    with the ids. A position counts as computed once its step is queued on the device, which runs
    steps in order.
    """

    def __init__(self, ids: Iterable[int], salt: str = "", max_length: int = sys.maxsize) -> None:
        self.ids = array("q", ids)
        """The prompt, and then the answer so far."""
        self.salt = salt
        """Sequences with different salts share no pages."""
        self.adapter: Lora | None = None
        self.max_length = max_length
        """The number of ids at which the answer ends."""
        self.pending = 0
        """How many ids the step in flight adds, if all its draft tokens are accepted."""
        self.pending_row = 0
        """The index of the last of those ids, among that step's sampled tokens."""
        self.page_hashes: list[bytes] = []
        """For each full page, a hash of the salt and of every id up to the page's end."""
        self.cached_tokens: int | None = None
        """How many tokens a cache supplied. None until the sequence is first admitted."""
        self.is_exported = False
        """Whether its prompt goes into a named cache."""
        self.is_long = False
        """Whether it is past the layout's `rope_switch`."""
        self.pauses: list[tuple[int, int]] = []
        """The ranges of positions that wait for a saved prefix or a picture's embeddings."""
        self.indivisible: list[tuple[int, int]] = []
        """The ranges in which no span may end, as their tokens see each other both ways."""
        self.rope_shifts: list[tuple[int, int]] = []
        """In order, the positions from which RoPE counts `position + shift`, as after a picture."""
        self._cache_ids = array("q")
        self.forget_progress()

    def forget_progress(self) -> None:
        """Make it a sequence that waits: one that holds nothing, and has computed nothing."""
        self.computed = 0
        self.drafter_computed = 0
        """The same as `computed`, for the drafter's pool."""
        self.pages: list[int] = []
        """The pool's page for each `PAGE` positions."""
        self.window_pages: list[int] = []
        """The same for windowed layers. Those before `window_start` have been freed, and are 0."""
        self.window_start = 0
        self.room = 0
        """The position up to which it has pages of both kinds."""
        self.state = EMPTY_STATE
        """The slot with the recurrent layers' state after the computed ids."""
        self.next_state = SPARE_STATE
        """Where the next span leaves its state. It differs from `state` if that must be kept."""
        self.stops: list[int] = []
        """In order, the positions at which a span must end, so that the state there can be kept."""

    def hash_as(self, cache_ids: Iterable[int]) -> None:
        """Hash `cache_ids` instead of the first ids, which do not tell two pictures apart."""
        self._cache_ids = array("q", cache_ids)

    def hash_input(self, start: int, end: int) -> bytes:
        """The bytes that identify a range of positions to the prefix cache."""
        replaced = self._cache_ids[start:end]
        return (replaced + self.ids[start + len(replaced) : end]).tobytes()

    @property
    def uncomputed(self) -> int:
        """How many ids have yet to go through the model."""
        return len(self.ids) - self.computed

    @property
    def runnable(self) -> int:
        """How many ids can go through the model before the next pause."""
        pause_starts = (start for start, end in self.pauses if end > self.computed)
        return max(0, min(pause_starts, default=len(self.ids)) - self.computed)

    def span_end(self, wanted: int) -> int:
        """Where the next span ends, if it would like to end at a position after `computed`.

        That is no later, unless the span starts in an indivisible range, and must finish it.
        """
        end = min([wanted, *(stop for stop in self.stops if stop > self.computed)])
        for first, last in self.indivisible:
            if first < end < last:
                return first if first > self.computed else last
        return end


@dataclass(slots=True)
class Span:
    """A sequence's part in one step: `ids` go through the model at positions from `start`."""

    sequence: Sequence
    start: int
    ids: list[int]
    outputs: int
    """How many of the last ids need logits: 0 mid-prefill, else 1 and one for each draft token."""
    source: int = -1
    """If the first id is not known yet, its index among the tokens of the step in flight."""

    @property
    def end(self) -> int:
        """The position after the last id."""
        return self.start + len(self.ids)

    @property
    def draft_tokens(self) -> list[int]:
        """The last ids, which are proposed and not the sequence's yet."""
        return self.ids[len(self.ids) - self.outputs + 1 :]

    @property
    def rope_positions(self) -> list[int]:
        """Each id's position as RoPE counts it."""
        positions = list(range(self.start, self.end))
        for first, shift in self.sequence.rope_shifts:
            first = max(first, self.start)
            positions[first - self.start :] = range(first + shift, self.end + shift)
        return positions


def rows_by_adapter(spans: list[Span]) -> "tuple[dict[Lora, list[int]], dict[Lora, list[int]]]":
    """Each adapter's rows among the spans' tokens, end to end, and among their outputs."""
    tokens: dict[Lora, list[int]] = {}
    outputs: dict[Lora, list[int]] = {}
    token = output = 0
    for span in spans:
        if adapter := span.sequence.adapter:
            tokens.setdefault(adapter, []).extend(range(token, token + len(span.ids)))
            if span.outputs:
                outputs.setdefault(adapter, []).extend(range(output, output + span.outputs))
        token += len(span.ids)
        output += span.outputs
    return tokens, outputs
