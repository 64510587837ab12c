"""Tokens to text, one at a time, and never half a character."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

_BROKEN = "\ufffd"
_CONTEXT = 4
_LONGEST_CHARACTER = 4


class Decoder:
    """A token's text depends on its neighbours, so each is decoded after the piece before it.

    `tokenizers.DecodeStream` does the same, but cannot give up what it holds when a job ends.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt_ids: Sequence[int]) -> None:
        self._decode = decode
        # One stray byte at the window's start can spoil a whole run of byte tokens.
        for size in range(_CONTEXT, _CONTEXT + _LONGEST_CHARACTER):
            self._window = list(prompt_ids[-size:])
            self._given = decode(self._window)
            if not self._given.startswith(_BROKEN):
                break
        self._settled = len(self._window)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_BROKEN) or text == self._given:
            return ""
        return self._give(text)

    def add_all(self, tokens: Sequence[int]) -> str:
        """The same as `add` for each, in two calls of the tokenizer where no character is split."""
        if len(tokens) > 1:
            last = self._decode(tokens[-1:])
            text = self._decode([*self._window, *tokens])
            if last and _BROKEN not in last + text and text.startswith(self._given):
                new = text[len(self._given) :]
                self._window, self._settled, self._given = [tokens[-1]], 1, last
                return new
        return "".join(map(self.add, tokens))

    def flush(self) -> str:
        """What is still held."""
        return self._give(self._decode(self._window)) if self._window[self._settled :] else ""

    def _give(self, text: str) -> str:
        new = text[len(commonprefix([text, self._given])) :]  # noqa: RUF071
        del self._window[: self._settled]
        self._settled, self._given = len(self._window), self._decode(self._window)
        return new
