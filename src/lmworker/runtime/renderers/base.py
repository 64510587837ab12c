"""What the runtime asks of a tokenizer and its chat format."""

from collections.abc import Sequence
from typing import Protocol

from lmworker.requests import RenderFields
from lmworker.results import RenderResult, SpecialToken


class Renderer(Protocol):
    """Any thread may call any method at any time."""

    has_template: bool
    special_tokens: dict[str, SpecialToken]
    special_ids: frozenset[int]
    longest_token: int
    """The most characters that one token stands for."""

    def render(self, request: RenderFields) -> RenderResult:
        """A conversation as the model reads it. Control tokens in its text stay text."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A whole text as written, with at most one BOS at its start."""

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other ids, without the space that some tokenizers put first."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids as text, special ones included. An incomplete character is U+FFFD."""
