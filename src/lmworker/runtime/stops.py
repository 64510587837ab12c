"""Keeps stop strings out of a stream of text."""

from collections.abc import Sequence


class StopFilter:
    """Holds back any ending that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def add(self, text: str) -> str:
        """The text that is now safe to publish."""
        if not self._stops:
            return text
        if self.matched:
            return ""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.matched, self._held = True, ""
            return text[: min(found)]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The unfinished match, once no more text can come."""
        held, self._held = self._held, ""
        return held
