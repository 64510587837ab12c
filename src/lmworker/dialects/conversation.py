"""Builds a job's messages from a dialect that has an item or a block for each thing said."""

import base64
from contextlib import suppress
from typing import Any

from lmworker.dialects.fields import Json
from lmworker.errors import InvalidRequest

_INSTRUCTING = ("system", "developer")
_ENCODED = "lmworker1:"


class Conversation:
    """Chat templates want one opening system message, and one message for an assistant's turn."""

    def __init__(self, joins_users: bool) -> None:
        """With `joins_users`, a user's messages in a row also become one."""
        self._joined_roles = ("assistant", "user") if joins_users else ("assistant",)
        self._messages: list[Json] = []
        self._call_ids: set[str] = set()

    def say(self, role: str, parts: list[Json]) -> None:
        """Add a job's content parts."""
        self._turn_of(role)["content"] += parts

    def think(self, text: str) -> None:
        """Add the assistant's reasoning."""
        if text:
            self._turn_of("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        """Add the assistant's call of a tool."""
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn_of("assistant").setdefault("tool_calls", []).append(call)
        self._call_ids.add(call_id)

    def answer_call(self, call_id: str, parts: list[Json], field: str) -> None:
        """Add a tool's result."""
        if call_id not in self._call_ids:
            raise InvalidRequest(f"no earlier tool call has the id {call_id[:64]!a}", field=field)
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def messages(self) -> list[Json]:
        """All that has been added, as a job's `messages`."""
        return [_finished(message) for message in self._messages]

    def _turn_of(self, role: str) -> Json:
        last = self._messages[-1]["role"] if self._messages else None
        is_opening = len(self._messages) == 1 and last in _INSTRUCTING and role in _INSTRUCTING
        if not (is_opening or (role == last and role in self._joined_roles)):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def text_part(text: str) -> Json:
    """A job's content part."""
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Json:
    """The same for an image. The most that any detail gets is the job's `max_image_size`."""
    image = {"url": url, "detail": "high" if detail == "original" else detail}
    return {"type": "image_url", "image_url": image}


def encode_reasoning(text: str) -> str:
    """For a field that clients send back without reading it. This is no encryption."""
    return _ENCODED + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """What `encode_reasoning` was given, or nothing if another provider wrote the value."""
    with suppress(ValueError):
        if encoded.startswith(_ENCODED):
            return base64.b64decode(encoded.removeprefix(_ENCODED)).decode()
    return ""


def _finished(message: Json) -> Json:
    finished = dict(message)
    if all(part["type"] == "text" for part in message["content"]):
        finished["content"] = "\n".join(part["text"] for part in message["content"] if part["text"])
    if "reasoning" in message:
        finished["reasoning"] = "\n".join(message["reasoning"])
    return finished
