"""Guesses that a sequence will go on as it did the last time that it said the same."""

from collections.abc import Sequence

_LONGEST_SEARCH = 4
_LONGEST_KNOWN = 8
_PRIOR_TRIES = 4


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
        self._search()

    @property
    def odds(self) -> float:
        """The chance that the first guess is right."""
        return self._odds(self._matched)

    def follow(self, ids: Sequence[int]) -> None:
        """Catch up with the sequence."""
        for token in map(chr, ids[len(self._text) :]):
            is_hit = self._matched > 0 and self._text[self._source] == token
            length = min(self._matched, _LONGEST_KNOWN)
            self._tries[length] += 1
            self._hits[length] += is_hit
            self._text += token
            if is_hit:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search()

    def guess(self, most: int, least_odds: float) -> list[int]:
        """The next tokens, for as long as the chance that all are right is high enough."""
        guesses: list[int] = []
        odds, period = self.odds, len(self._text) - self._source
        while len(guesses) < most and odds > least_odds:
            guesses.append(ord(self._text[self._source + len(guesses) % period]))
            odds *= self._odds(self._matched + len(guesses))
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
