"""Grok 2: a tiktoken vocabulary, and turns that are labelled Human and Assistant."""

import json
from typing import Any, Self

import tiktoken

from lmworker.errors import ConfigError, InvalidRequest
from lmworker.runtime.renderers.base import Conversation, ModelFiles, Prompt
from lmworker.runtime.renderers.table import TableRenderer

_FILE = "tokenizer.tok.json"
_SEPARATOR = "<|separator|>"
_LABELS = {"system": "System", "user": "Human", "assistant": "Assistant"}
_WORD_SPLITS = {
    "V1": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
}


class Grok2Renderer(TableRenderer):
    """Reads `tokenizer.tok.json`."""

    def __init__(self, table: dict[str, Any]) -> None:
        regular, special = (
            {bytes(entry["bytes"]): entry["token"] for entry in table[kind]}
            for kind in ("regular_tokens", "special_tokens")
        )
        if not (pattern := table.get("pat_str") or _WORD_SPLITS.get(table.get("word_split", ""))):
            raise ConfigError(f"renderer: {_FILE} has a word_split other than V1, and no pat_str")
        self._words = tiktoken.Encoding(
            "grok2", pat_str=pattern, mergeable_ranks=regular, special_tokens={}
        )
        by_id = {token: piece for piece, token in (*regular.items(), *special.items())}
        controls = {piece.decode(): token for piece, token in special.items()}
        pieces = [by_id.get(token, b"") for token in range(max(by_id) + 1)]
        roles = {role: f"<|{role}|>" for role in ("eos", "pad") if f"<|{role}|>" in controls}
        super().__init__(pieces, controls, roles)
        self.end_ids |= {controls[_SEPARATOR]}

    @classmethod
    def load(cls, files: ModelFiles, template: str | None) -> Self:
        """From the model's vocabulary file."""
        if template is not None:
            raise ConfigError("chat_template: the grok2 renderer takes none")
        if (path := files.file(_FILE)) is None:
            raise ConfigError(f"renderer: grok2 needs the file {_FILE}")
        return cls(json.loads(path.read_bytes()))

    def render(self, conversation: Conversation) -> Prompt:
        """A separator and a blank line end each turn."""
        pieces = [""]
        for message in conversation.messages:
            role, content = message["role"], message["content"]
            if role not in _LABELS or message.get("tool_calls"):
                raise InvalidRequest("messages: Grok 2 has system, user and assistant text only")
            pieces[-1] += f"{_LABELS[role]}: {content if role == 'assistant' else content.strip()}"
            pieces.append("\n\n")
        if conversation.add_generation_prompt:
            pieces[-1] += "Assistant:" + (conversation.primer and f" {conversation.primer}")
        ids = self.encode_plain(pieces[0])
        for piece in pieces[1:]:
            ids += [self.controls[_SEPARATOR], *self.encode_plain(piece)]
        return Prompt(_SEPARATOR.join(pieces), ids)

    def encode_plain(self, text: str) -> list[int]:
        """Text with no control token."""
        return self._words.encode_ordinary(text)
