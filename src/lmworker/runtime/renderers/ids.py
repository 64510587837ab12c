"""No tokenizer at all: ids in, ids out."""

from collections.abc import Sequence

from lmworker.errors import Unsupported
from lmworker.requests import RenderFields
from lmworker.results import RenderResult, SpecialToken


class IdsRenderer:
    """Refuses all text, and gives none."""

    has_template = False
    special_ids: frozenset[int] = frozenset()
    longest_token = 1

    def __init__(self) -> None:
        self.special_tokens: dict[str, SpecialToken] = {}

    def render(self, request: RenderFields) -> RenderResult:
        """Refuse."""
        raise _refusal("messages")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Refuse."""
        raise _refusal("text")

    def encode_continuation(self, text: str) -> list[int]:
        """Refuse, unless there is no text."""
        return self.encode(text, False) if text else []

    def decode(self, token_ids: Sequence[int]) -> str:
        """Nothing."""
        return ""


def _refusal(field: str) -> Unsupported:
    return Unsupported(f"{field}: this worker has no tokenizer, and takes only token ids")
