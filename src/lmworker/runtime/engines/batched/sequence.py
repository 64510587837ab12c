"""A job as the scheduler sees it: integers only."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass


class Sequence:
    """Some ids, of which the first `computed` have their keys and values in `pages`.

    Reading a prompt, generating and recovering from preemption are all the same thing:
    `computed` catching up with the ids. A position counts as computed once its step is queued
    on the device, which runs steps in order.
    """

    def __init__(self, ids: Iterable[int], salt: str = "", limit: int = sys.maxsize) -> None:
        self.ids = array("q", ids)
        self.salt = salt
        self.limit = limit
        """The length at which its answer ends."""
        self.computed = 0
        self.pending = 0
        """How many ids the step in flight adds, if all its guesses are right."""
        self.pending_row = 0
        """The last of those ids, as a row of that step's sampled tokens."""
        self.drafted = 0
        """The same as `computed`, for the drafter's pool."""
        self.pages: list[int] = []
        self.page_names: list[bytes] = []
        """For each full page, a hash of the salt and of every id up to the page's end."""
        self.cached: int | None = None
        """How many tokens a cache supplied before any was computed."""
        self.pauses: list[tuple[int, int]] = []
        """Ranges of positions that cannot go through the model yet."""
        self._marks = array("q")

    def mark(self, marks: Iterable[int]) -> None:
        """Have its pages named for these in place of its first ids."""
        self._marks = array("q", marks)

    def marked(self, start: int, end: int) -> bytes:
        """What names a range of positions."""
        marks = self._marks[start:end]
        return (marks + self.ids[start + len(marks) : end]).tobytes()

    @property
    def ready(self) -> int:
        """How many ids can go through the model now."""
        ahead = (start for start, end in self.pauses if end > self.computed)
        return max(0, min(ahead, default=len(self.ids)) - self.computed)

    @property
    def behind(self) -> int:
        """How many ids have yet to go through the model."""
        return len(self.ids) - self.computed


@dataclass(slots=True)
class Span:
    """A sequence's part in one step: `ids` go through the model at positions from `start`."""

    sequence: Sequence
    start: int
    ids: list[int]
    outputs: int
    """How many of the last ids need logits."""
    source: int = -1
    """If the first id is not known yet, its row among the tokens of the step in flight."""

    @property
    def end(self) -> int:
        """The position after the last id."""
        return self.start + len(self.ids)

    @property
    def guesses(self) -> list[int]:
        """The last ids, which are not the sequence's yet. Each follows an id that needs logits."""
        return self.ids[len(self.ids) - self.outputs + 1 :]
