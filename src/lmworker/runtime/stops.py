"""Keeps stop strings out of a stream of text."""

from collections.abc import Mapping, Sequence

_FIRST_LOW_SURROGATE = 0xDC00
MOST_SPECIAL_TOKENS = 1024
"""How many low surrogates there are. The reader of a reply uses the high ones."""


class StopFilter:
    """Holds back any ending that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None
        """The stop string that has come."""
        self.signs: dict[int, str] = {}
        """What to feed in for tokens that have no text of their own."""

    def would_match(self, text: str) -> bool:
        """Whether a stop string would be complete if this text came next."""
        return any(stop in self._held + text for stop in self._stops)

    def add(self, text: str) -> str:
        """The text that is now safe to publish."""
        if not self._stops:
            return text
        if self.matched:
            return ""
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            start, self.matched = min(found)
            self._held = ""
            return text[:start]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The unfinished match, once no more text can come."""
        held = self._held
        self._held = ""
        return held


class SpecialTokenStopFilter(StopFilter):
    """For stop strings that spell special tokens, which the text leaves out.

    Such a token is fed in as a lone surrogate, which no decoded text can hold.
    """

    def __init__(self, stops: Sequence[str], tokens: Mapping[str, int]) -> None:
        signs = {}
        signed_stops = list(stops)
        for index, text in enumerate(sorted(tokens, key=len, reverse=True)):
            sign = chr(_FIRST_LOW_SURROGATE + index)
            signs[tokens[text]] = sign
            signed_stops = [stop.replace(text, sign) for stop in signed_stops]
        super().__init__([*stops, *signed_stops])
        self.signs = signs
        self._as_given = dict(zip(signed_stops, stops, strict=True))
        self._erased = dict.fromkeys(map(ord, signs.values()))
        # With a sign taken out, the text on its two sides can join to a stop string.
        self._joined = StopFilter(stops)

    def add(self, text: str) -> str:
        """The text that is now safe to publish, without the signs."""
        return self._without_signs(super().add(text))

    def flush(self) -> str:
        """The unfinished match, once no more text can come."""
        return self._without_signs(super().flush()) + self._joined.flush()

    def _without_signs(self, text: str) -> str:
        safe = self._joined.add(text.translate(self._erased))
        if matched := self.matched or self._joined.matched:
            self.matched = self._as_given.get(matched, matched)
        return safe
