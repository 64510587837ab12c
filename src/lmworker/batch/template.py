"""A prompt with places for a row's cells."""

import re
from collections.abc import Mapping

from lmworker.batch.cells import plain
from lmworker.errors import ConfigError

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_HINT = "write {{ and }} for braces of its own"


class Template:
    """`{name}` stands for a column. Unlike in `str.format`, all between the braces is the name."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns: list[str] = []
        for piece in _PIECE.finditer(text):
            if piece[0] in ("{", "}", "{}"):
                raise ConfigError(f"has a lone {piece[0]}", field="--template", hint=_HINT)
            if piece[1] and re.match(r'\s*"', piece[1]):
                raise ConfigError("has JSON in it", field="--template", hint=_HINT)
            if piece[1]:
                self.columns.append(piece[1])
        if not self.columns:
            raise ConfigError("names no column", field="--template", hint="write one as {name}")

    def fill(self, cells: Mapping[str, str]) -> str:
        """`cells` are by their columns' plain names. Braces in a cell mean nothing."""

        def filling(piece: re.Match[str]) -> str:
            return cells.get(plain(piece[1]), "") if piece[1] else piece[0][0]

        return _PIECE.sub(filling, self._text)
