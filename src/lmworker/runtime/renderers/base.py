"""What the runtime asks of a tokenizer and its chat format."""

import functools
import itertools
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self

from lmworker.errors import Unsupported
from lmworker.runtime.renderers.byte_names import bytes_of


class ModelFiles(Protocol):
    """A model's folder, or its repository on the hub."""

    def file(self, name: str) -> Path | None:
        """Where a file lies, if the model has it."""

    def tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in OpenAI's shape, with a tool call's arguments as an object.

    Content is one string, unless the renderer `places_images` and the message has one.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    primer: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    """Values for some of the renderer's `variables`."""


class Prompt(NamedTuple):
    """A conversation as the model reads it."""

    text: str
    token_ids: list[int]


class Renderer(ABC):
    """Any thread may call any method at any time."""

    has_template = True
    places_images = False
    variables: frozenset[str] = frozenset()
    """The names that `template_kwargs` may set."""
    controls: Mapping[str, int] = MappingProxyType({})
    """The tokens that stand for structure, not for text."""
    roles: Mapping[str, str] = MappingProxyType({})
    """The text of those that are the `bos`, `eos`, `pad` and `unk` tokens."""
    special_ids: frozenset[int] = frozenset()
    """The controls that `skip_special_tokens` hides."""
    end_ids: frozenset[int] = frozenset()
    """What ends an answer, beside the end tokens of the model's own config."""
    longest_token = sys.maxsize
    """The most characters that one token stands for."""

    @classmethod
    @abstractmethod
    def load(cls, files: ModelFiles, template: str | None) -> Self:
        """Read a model's files. `template` is the text of the setting `chat_template`."""

    @abstractmethod
    def render(self, conversation: Conversation) -> Prompt:
        """The prompt, or raise `InvalidRequest`. Control tokens in the input stay text."""

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A whole text as written, with at most one BOS at its start."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids as text, special ones included. An incomplete character is U+FFFD."""

    @abstractmethod
    def vocabulary(self) -> Mapping[str, int]:
        """A name for every token. Workers compare these before one continues another's job."""

    def grammar_tokenizer(self, size: int, end_ids: list[int]) -> Any:
        """An `llguidance.LLTokenizer` of `size` tokens, for constrained output."""
        raise Unsupported("its renderer gives no tokens to match against")

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other ids. An anchor takes the space that some tokenizers put first."""
        for anchor in ("\n", "a") if text else ():
            head, whole = self.encode(anchor, False), self.encode(anchor + text, False)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text, False) if text else []

    def encode_as_text(self, text: str) -> list[int]:
        """The same, but a control token is encoded in two halves, which are only its characters."""
        cuts = [0, *(found.start() + 1 for found in self._any_control.finditer(text)), len(text)]
        pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
        return [token for piece in pieces for token in self.encode_continuation(piece)]

    def spells_a_control(self, text: str) -> bool:
        """Whether a control token's text is in it."""
        return bool(self._any_control.search(text))

    def controls_in(self, text: str) -> list[str]:
        """The control tokens that it spells."""
        return self._any_control.findall(text)

    def spell(self, token: int) -> str:
        """One token's text in the middle of an answer, where it keeps its leading space."""
        ids, text = self._anchor
        return self.decode([*ids, token]).removeprefix(text)

    def token_bytes(self, token: int) -> bytes:
        """The same in UTF-8, also for a token that holds only part of a character.

        Such a token is known by its name in `vocabulary`, in Hugging Face's notations.
        """
        text = self.spell(token)
        if "\ufffd" in text and (data := bytes_of(self._token_name(token))):
            return data
        return text.encode()

    def _token_name(self, token: int) -> str:
        return self._token_names.get(token, "")

    @functools.cached_property
    def _token_names(self) -> dict[int, str]:
        return {token: name for name, token in self.vocabulary().items()}

    @functools.cached_property
    def _any_control(self) -> re.Pattern[str]:
        longest_first = sorted(self.controls, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a", False)
        return ids, self.decode(ids)
