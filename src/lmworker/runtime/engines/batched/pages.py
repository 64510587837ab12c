"""Who owns which page of the KV pool, and which pages can be used again."""

import hashlib
from collections import OrderedDict

from lmworker.runtime.engines.batched.sequence import Sequence

PAGE = 16
"""Tokens in a page."""


def pages_for(tokens: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // PAGE)


class PageTable:
    """A full page never changes, so sequences with the same start share it.

    It stays findable after its last user has gone, until the pool has no other page to give.
    """

    def __init__(self, count: int, share: bool = True) -> None:
        self.size, self.shares = count, share
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """How many pages nobody uses."""
        return len(self._blank) + len(self._idle)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its ids, or none. Cached ones count as computed."""
        shared: list[int] = []
        # The last id always runs, because its logits are needed.
        for index in range((len(sequence.ids) - 1) // PAGE):
            page = self._page_of.get(_name(sequence, index))
            if page is None:
                break
            shared.append(page)
        in_use = sum(self._users[page] > 0 for page in shared)
        if pages_for(len(sequence.ids)) - in_use > self.free:
            return False
        for page in shared:
            self._idle.pop(page, None)
            self._users[page] += 1
        sequence.pages, sequence.computed = shared, len(shared) * PAGE
        return self.grow(sequence, len(sequence.ids))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for a sequence's first `tokens` positions, if the pool has it."""
        needed = pages_for(tokens) - len(sequence.pages)
        if needed > self.free:
            return False
        sequence.pages += [self._allocate() for _ in range(needed)]
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Note a sequence's progress, and offer the pages that it has filled to others."""
        filled = sequence.computed // PAGE
        sequence.computed = computed
        if filled == computed // PAGE or not self.shares:
            return
        for index in range(filled, computed // PAGE):
            name, page = _name(sequence, index), sequence.pages[index]
            if self._page_of.setdefault(name, page) == page:
                self._name_of[page] = name

    def release(self, sequence: Sequence) -> None:
        """Take a sequence's pages back. Its last go first: they are of no use without the rest."""
        for page in reversed(sequence.pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._name_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
        sequence.pages, sequence.computed, sequence.drafted = [], 0, 0

    def _allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._name_of.pop(page)]
        self._users[page] = 1
        return page


def _name(sequence: Sequence, index: int) -> bytes:
    names = sequence.page_names
    while len(names) <= index:
        before = names[-1] if names else hashlib.sha256(b"salt:" + sequence.salt.encode()).digest()
        ids = sequence.marked(len(names) * PAGE, (len(names) + 1) * PAGE)
        names.append(hashlib.sha256(before + ids).digest())
    return names[index]
