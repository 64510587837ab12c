"""Writes a grammar in llguidance's Lark. A request's text enters only as JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Its methods return expressions, and keep the rules and grammars that those refer to."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that have to be written as one token."""
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._grammars: list[dict[str, Any]] = []

    def fixed(self, text: str) -> str:
        """A format's own text, with its markers."""
        pieces = enumerate(self._token.split(text))
        words = [f"<[{self._tokens[p]}]>" if at % 2 else literal(p) for at, p in pieces if p]
        return " ".join(words) or '""'

    def text_up_to(self, marker: str) -> str:
        """Any text, and then a marker."""
        first, *rest = self._token.split(marker)
        if not rest:
            return self.rule(self._terminal(f"{ANY_TEXT} {literal(first)}"), "[lazy]")
        return f"{self._terminal(f'{ANY_TEXT} {literal(first)}')} {self.fixed(''.join(rest))}"

    def one_of(self, texts: Iterable[str]) -> str:
        """One of these texts, as it is."""
        return self._terminal(" | ".join(map(literal, texts)))

    def rule(self, body: str, options: str = "") -> str:
        """A name for an expression."""
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def nested(self, kind: str, source: Any) -> str:
        """A whole `json_schema` or `lark_grammar`, with names of its own."""
        self._grammars.append({"name": f"part{len(self._grammars)}", kind: source})
        return f"@part{len(self._grammars) - 1}"

    def source(self, start: str) -> str:
        """All of it, as llguidance takes it."""
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._grammars]})

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TERMINAL{len(self._rules)}: {body}")
        return f"TERMINAL{len(self._rules) - 1}"


def literal(text: str) -> str:
    """Text that stands for itself."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
