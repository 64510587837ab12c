"""Guesses that a sequence will go on as it did the last time that it said the same."""

from collections.abc import Sequence

_LONGEST_SEARCH = 4
_LONGEST_KNOWN = 8
_PRIOR_TRIES = 4
_MEMORY = 32
"""About how many tokens the hit rate is taken over."""


class Lookup:
    """One sequence's guesser. It learns its odds from every token, guessed aloud or not."""

    def __init__(self, ids: Sequence[int]) -> None:
        # As characters, the ids are searched at the speed of C.
        self._text = "".join(map(chr, ids))
        self._source = self._matched = 0
        """The text's last `_matched` tokens also come just before `_source`."""
        lengths = range(_LONGEST_KNOWN + 1)
        self._hits = [_PRIOR_TRIES * length / (length + 3) for length in lengths]
        self._tries = [_PRIOR_TRIES for _ in lengths]
        self.hit_rate = 0.0
        """The share of the latest tokens that a first guess would have got right."""
        self._search()

    @property
    def odds(self) -> float:
        """The chance that the first guess is right."""
        return self._odds(self._matched)

    @property
    def is_copying(self) -> bool:
        """Whether the text's end matches for as far back as a search looks."""
        return self._matched >= _LONGEST_SEARCH

    def follow(self, ids: Sequence[int]) -> None:
        """Catch up with the sequence, and learn from its latest tokens."""
        if len(ids) > len(self._text) + _MEMORY:
            self.skip(ids[:-_MEMORY])
        for token in map(chr, ids[len(self._text) :]):
            is_hit = self._matched > 0 and self._text[self._source] == token
            length = min(self._matched, _LONGEST_KNOWN)
            self._tries[length] += 1
            self._hits[length] += is_hit
            self.hit_rate += (is_hit - self.hit_rate) / _MEMORY
            self._text += token
            if is_hit:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search()

    def skip(self, ids: Sequence[int]) -> None:
        """Catch up with one search, and learn nothing from the tokens in between."""
        if len(ids) > len(self._text):
            self._text += "".join(map(chr, ids[len(self._text) :]))
            self._search()

    def guess(self, most: int, least_odds: float) -> list[int]:
        """The next tokens, for as long as the chance that all are right is high enough."""
        return self._continuation(0, most, least_odds)

    def guess_ahead(self, pending: int, most: int, least_odds: float) -> list[int]:
        """Like `guess`, for the tokens after `pending` that are not known yet.

        All but the last of those were guessed too. They are taken as right, since these guesses
        are dropped otherwise.
        """
        return self._continuation(pending - 1, most + 1, least_odds)[1:]

    def _continuation(self, first: int, most: int, least_odds: float) -> list[int]:
        guesses: list[int] = []
        period = len(self._text) - self._source
        odds = 1.0
        for ahead in range(first, first + most):
            odds *= self._odds(self._matched + ahead)
            if odds <= least_odds:
                break
            guesses.append(ord(self._text[self._source + ahead % period]))
        return guesses

    def _odds(self, matched: int) -> float:
        length = min(matched, _LONGEST_KNOWN)
        return self._hits[length] / self._tries[length]

    def _search(self) -> None:
        text, self._matched = self._text, 0
        for length in range(1, min(_LONGEST_SEARCH, len(text)) + 1):
            if (found := text.rfind(text[-length:], 0, -1)) < 0:
                return
            self._source, self._matched = found + length, length
