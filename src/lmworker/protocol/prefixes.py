"""Short keys for the starts of a prompt, by which a job finds the worker that has them cached.

They only choose a worker. The prefix cache compares tokens, so a wrong match costs only time.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MOST_TURNS = 8
_MOST_BLOCKS = 32
_BLOCK_CHARACTERS = 128
_BLOCK_TOKENS = 32
_SKETCH_CHARACTERS = 512


class Prefixes(NamedTuple):
    """The keys of one request."""

    own: str | None
    """What a later request that continues this one will look for."""
    earlier: list[str]
    """Those of the requests that this one may continue, longest first."""


def prefixes_of(request: Mapping[str, Any]) -> Prefixes:
    """The keys of a valid `generate` request. They cost little, however long it is."""
    apart = [request.get(name) for name in ("tenant", "adapter")]
    salt = ascii([*apart, request.get("cache_salt", "")[:_SKETCH_CHARACTERS]])
    if "messages" in request:
        return _of_a_conversation(salt, request["messages"])
    return _of_a_prompt(salt, request.get("prompt", ""))


def _of_a_conversation(salt: str, messages: Sequence[Mapping[str, Any]]) -> Prefixes:
    """An earlier turn's request ended just before one of the assistant's messages."""
    key = _key(salt)
    earlier = []
    for message in messages:
        if message["role"] == "assistant":
            earlier.append(key)
        key = _key(key, _sketch(message.get("content")))
    return Prefixes(key, earlier[::-1][:_MOST_TURNS])


def _of_a_prompt(salt: str, prompt: str | list[int]) -> Prefixes:
    size = _BLOCK_CHARACTERS if isinstance(prompt, str) else _BLOCK_TOKENS
    start = _key(salt, prompt[:size])
    ends = range(len(prompt) // size * size, 0, -size)[:_MOST_BLOCKS]
    keys = [_key(start, end, prompt[end - size : end]) for end in ends]
    return Prefixes(keys[0] if keys else None, keys)


def _sketch(content: Any) -> tuple[int, str, str]:
    if isinstance(content, list):
        content = next((part["text"] for part in content if part.get("text")), "")
    text = content or ""
    return len(text), text[:_SKETCH_CHARACTERS], text[-_SKETCH_CHARACTERS:]


def _key(*parts: Any) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
