"""OpenAI's messages as a job's. A value of the wrong type is left for the job's validation."""

from typing import Any

from lmworker.dialects.fields import known_fields, not_offered
from lmworker.errors import InvalidRequest, Unsupported
from lmworker.protocol.images import PART_TYPES
from lmworker.protocol.requests import Message, Part

_MESSAGE_FIELDS = (*Message.__annotations__, "refusal")
_PART_FIELDS = (*Part.__annotations__, "refusal")
_NOT_OFFERED = (
    "audio",
    "function_call",
    "images",  # Ollama's place for pictures
    *("image", "image_url", "files", "attachments", "tools"),
    "prefix",  # Mistral's and DeepSeek's way to have a message continued
    "partial",  # Moonshot's
)


def read_messages(messages: Any, max_messages: int) -> Any:
    """The conversation with only what a model reads."""
    if not isinstance(messages, list) or len(messages) > max_messages:
        return messages
    return [_read_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _read_message(given: Any, place: str) -> Any:
    if not isinstance(given, dict):
        return given
    for name in _NOT_OFFERED:
        if given.get(name):
            raise not_offered(f"{place}.{name}")
    if given.get("role") == "function":
        raise Unsupported(
            "function is not offered", field=f"{place}.role", hint="use the role tool"
        )

    message = known_fields(given, _MESSAGE_FIELDS, place)
    if isinstance(parts := message.get("content"), list):
        message["content"] = [
            _read_part(part, f"{place}.content[{at}]") for at, part in enumerate(parts)
        ]
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [
            _read_call(call, f"{place}.tool_calls[{at}]") for at, call in enumerate(calls)
        ]
    if refusal := message.pop("refusal", None):
        message["content"] = _with_refusal(message.get("content"), refusal, place)
    return message


def _with_refusal(content: Any, refusal: Any, place: str) -> Any:
    """A refusal is what the assistant said, so the model reads it as such."""
    if not isinstance(refusal, str):
        raise InvalidRequest("should be a string", field=f"{place}.refusal")
    if not content:
        return refusal
    if isinstance(content, str):
        return f"{content}\n{refusal}"
    if isinstance(content, list):
        return [*content, {"type": "text", "text": refusal}]
    return content


def _read_part(given: Any, place: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidRequest("should be an object", field=place)
    kind = given.get("type")
    if kind is None:
        raise InvalidRequest("required", field=f"{place}.type")
    if not isinstance(kind, str):
        raise InvalidRequest("should be a string", field=f"{place}.type")
    if kind not in ("text", "refusal", *PART_TYPES):
        raise Unsupported(
            f"{kind[:64]!a} is not offered", field=f"{place}.type", hint="send text or images"
        )

    part = known_fields(given, _PART_FIELDS, place)
    if kind == "refusal":
        if not isinstance(part.get("refusal"), str):
            raise InvalidRequest("should be a string", field=f"{place}.refusal")
        return {"type": "text", "text": part["refusal"]}
    if isinstance(part.get(kind), dict) and kind in PART_TYPES:
        part[kind] = _read_image(part[kind], f"{place}.{kind}")
    return part


def _read_image(given: dict[str, Any], place: str) -> dict[str, Any]:
    image = known_fields(given, ("url", "detail"), place)
    if image.get("detail") == "original":
        image["detail"] = "high"  # the most that a job's max_image_size allows
    return image


def _read_call(given: Any, place: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidRequest("should be an object", field=place)
    call = known_fields(given, ("id", "type", "function"), place)
    if call.get("type", "function") != "function":
        raise InvalidRequest("should be 'function'", field=f"{place}.type")
    if not isinstance(call.get("function"), dict):
        raise InvalidRequest("should be an object", field=f"{place}.function")
    call["function"] = known_fields(call["function"], ("name", "arguments"), f"{place}.function")
    return call
