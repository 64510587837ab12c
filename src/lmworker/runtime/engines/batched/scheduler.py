"""Decides what goes through the model at each step."""

from collections import deque

from lmworker.runtime.engines.batched.pages import PAGE, PageTable
from lmworker.runtime.engines.batched.sequence import Sequence, Span

UNDISTURBED = 4
"""How many times longer a step may be when no stream is waiting on it."""
_UNKNOWN = [0]
"""Stands for an id that the device will fill in."""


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
        spans: list[Span] = []
        reading: deque[Sequence] = deque()
        for each in self.running:
            if each.pending:
                length = len(each.ids) + each.pending
                if length < each.limit:
                    spans.append(Span(each, length - 1, _UNKNOWN, 1, each.pending_row))
            elif each.pauses and not each.ready:
                continue
            elif each.behind == 1:
                spans.append(_span(each, 1))
            else:
                reading.append(each)
        budget = self._step_tokens * (1 if spans else UNDISTURBED)
        while budget and (sequence := reading.popleft() if reading else self._admit()):
            if count := min(budget, sequence.ready):
                spans.append(_span(sequence, count))
                budget -= count
        return spans

    def _make_room(self) -> None:
        """Give each running sequence a place for its next token, oldest first."""
        for sequence in self.running:
            length = len(sequence.ids) + sequence.pending
            if len(sequence.pages) * PAGE < length < sequence.limit:
                while sequence.pages and not self.table.grow(sequence, length):
                    self._preempt_newest()

    def _preempt_newest(self) -> None:
        newest = self.running.pop()
        self.table.release(newest)
        self.waiting.appendleft(newest)
        self.preemptions += 1

    def _admit(self) -> Sequence | None:
        self.short_of_pages = False
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        # One that was preempted with a step in flight must first get that step's token.
        if sequence.pending or not self.table.admit(sequence):
            self.short_of_pages = True
            return None
        self.waiting.popleft()
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(sequence)
        return sequence


def _span(sequence: Sequence, count: int) -> Span:
    start = sequence.computed
    ids = sequence.ids[start : start + count].tolist()
    return Span(sequence, start, ids, outputs=int(count == sequence.behind))
