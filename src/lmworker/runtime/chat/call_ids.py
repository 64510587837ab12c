"""Mistral's formats refuse any id of a tool call but nine letters and digits."""

import hashlib
import re
import string
from typing import Any

_LENGTH = 9
_ALPHABET = string.ascii_letters + string.digits
_TAKEN = re.compile(f"[{_ALPHABET}]{{{_LENGTH}}}")


def with_mistral_ids(message: dict[str, Any]) -> dict[str, Any]:
    """A message whose calls, or whose result, have such ids in place of another provider's."""
    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = _mistral_id(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [
            {**call, "id": _mistral_id(str(call["id"]))} if call.get("id") is not None else call
            for call in message["tool_calls"]
        ]
    return message


def _mistral_id(call_id: str) -> str:
    """A hash, so that a call and its result still match, and the next turn has the same prefix."""
    if _TAKEN.fullmatch(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode()).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:_LENGTH])
