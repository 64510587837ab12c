"""Anthropic's `system` and `messages` as a job's messages."""

from collections.abc import Iterator
from typing import Any

from lmworker.dialects.anthropic import shapes
from lmworker.dialects.conversation import Conversation, decode_reasoning, image_part, text_part
from lmworker.dialects.fields import Json, as_list, not_offered, read_shape, read_variant
from lmworker.errors import InvalidRequest

_TEXT: dict[str, type] = {"text": shapes.TextBlock}
_CONTENT = {**_TEXT, "image": shapes.ImageBlock, "document": shapes.DocumentBlock}
_BLOCKS_BY_ROLE = {
    "system": _TEXT,
    "user": {**_CONTENT, "tool_result": shapes.ToolResultBlock},
    "assistant": {
        **_TEXT,
        "thinking": shapes.ThinkingBlock,
        "redacted_thinking": shapes.RedactedThinkingBlock,
        "tool_use": shapes.ToolUseBlock,
    },
}


def read_messages(system: Any, turns: Any) -> list[Json]:
    """As at Anthropic, one role's turns in a row are one turn."""
    conversation = Conversation(joins_users=True)
    if system:
        _add_turn(conversation, "system", system, "system")
    for place, given in as_list(turns, "messages"):
        turn = read_shape(shapes.AnthropicTurn, given, place)
        if turn["role"] == "user" and turn["content"] == []:
            raise InvalidRequest("should not be empty", field=f"{place}.content")
        _add_turn(conversation, turn["role"], turn["content"], f"{place}.content")
    return conversation.messages()


def _add_turn(conversation: Conversation, role: str, content: Any, place: str) -> None:
    # Chat templates want the results of calls straight after the calls, so these come last.
    parts = []
    for its_place, block in _blocks(_BLOCKS_BY_ROLE[role], content, place):
        match block["type"]:
            case "thinking":
                hidden = decode_reasoning(block.get("signature", ""))
                conversation.think(block["thinking"] or hidden)
            case "tool_use":
                conversation.call(block["id"], block["name"], block["input"])
            case "tool_result":
                result = _result_parts(block, f"{its_place}.content")
                conversation.answer_call(block["tool_use_id"], result, f"{its_place}.tool_use_id")
            case "text" | "image" | "document":
                parts.append(_as_part(block, its_place))
    if parts:
        conversation.say(role, parts)


def _blocks(kinds: dict[str, type], content: Any, place: str) -> Iterator[tuple[str, Json]]:
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for its_place, given in as_list(content, place):
        block = read_variant(kinds, given, its_place)
        if block["type"] == "document" and given.get("citations") == {"enabled": True}:
            raise not_offered(f"{its_place}.citations")
        yield its_place, block


def _result_parts(block: Json, place: str) -> list[Json]:
    blocks = _blocks(_CONTENT, block.get("content", []), place)
    parts = [_as_part(each, its_place) for its_place, each in blocks]
    # No chat format has a place for the flag, and the model must know.
    return [text_part("Error:"), *parts] if block.get("is_error") else parts


def _as_part(block: Json, place: str) -> Json:
    if block["type"] == "text":
        return text_part(block["text"])
    if block["type"] == "image":
        source = read_variant({"base64": shapes.Base64Source}, block["source"], f"{place}.source")
        return image_part(source["data"])
    source = read_variant({"text": shapes.PlainTextSource}, block["source"], f"{place}.source")
    texts = [block.get("title"), block.get("context"), source["data"]]
    return text_part("\n".join(filter(None, texts)))
