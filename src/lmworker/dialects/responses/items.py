"""A conversation's items: read from a request, given ids, and turned into a job's messages."""

import re
from typing import Any

from lmworker.dialects.conversation import Conversation, decode_reasoning, image_part, text_part
from lmworker.dialects.fields import Json, as_list, read_variant
from lmworker.dialects.responses import shapes
from lmworker.errors import Unsupported

RESPONSE_PREFIX = "resp_"
_ITEMS: dict[str, type] = {
    "message": shapes.MessageItem,
    "reasoning": shapes.ReasoningItem,
    "function_call": shapes.FunctionCallItem,
    "function_call_output": shapes.FunctionCallOutputItem,
    "item_reference": shapes.ItemReference,
}
_PARTS: dict[str, type] = {
    "input_text": shapes.InputText,
    "input_image": shapes.InputImage,
    "output_text": shapes.OutputText,
    "refusal": shapes.Refusal,
}
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
}
_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32}-[0-9a-f]{16})_(in)?[0-9]{1,9}")


def read_items(given: Any) -> list[Json]:
    """A request's `input`, in the form in which items are listed."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    return [_read_item(item, place) for place, item in as_list(given, "input")]


def item_id(response_id: str, kind: str, number: int | str) -> str:
    """An item's id names its response, so that an `item_reference` needs no index."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix(RESPONSE_PREFIX)}_{number}"


def response_with(its_item_id: str) -> str | None:
    """The id of the response that gave an item its id, if one of ours did."""
    match = _ITEM_ID.fullmatch(its_item_id)
    return match and RESPONSE_PREFIX + match["response"]


def is_input(its_item_id: str) -> bool:
    """Whether `with_ids` made this id."""
    return its_item_id.rpartition("_")[2].startswith("in")


def is_continuation(its_item_id: str) -> bool:
    """Whether a stream gave this id to more text or reasoning, which is stored with the first."""
    return bool(re.fullmatch(r"(msg|rs)_.*_[1-9][0-9]*", its_item_id))


def with_ids(items: list[Json], response_id: str) -> list[Json]:
    """Each keeps its own id, unless it has none or an earlier item has the same."""
    seen = set()
    named = []
    for at, item in enumerate(items):
        if not item.get("id") or item["id"] in seen:
            item = {**item, "id": item_id(response_id, item["type"], f"in{at}")}
        seen.add(item["id"])
        named.append(item)
    return named


def as_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    """A job's `messages`. Any `item_reference` must have been replaced by its item."""
    conversation = Conversation(joins_users=False)
    if instructions:
        conversation.say("system", [text_part(instructions)])
    for item in items:
        match item["type"]:
            case "message":
                conversation.say(item["role"], _as_parts(item["content"]))
            case "reasoning":
                conversation.think(_reasoning_in(item))
            case "function_call":
                conversation.call(item["call_id"], item["name"], item["arguments"])
            case "function_call_output":
                conversation.answer_call(item["call_id"], _as_parts(item["output"]), "input")
    return conversation.messages()


def _read_item(given: Any, place: str) -> Json:
    is_reference = isinstance(given, dict) and "id" in given and not given.get("role")
    item = read_variant(_ITEMS, given, place, "item_reference" if is_reference else "message")
    match item["type"]:
        case "message":
            item["content"] = _read_content(item["content"], item["role"], f"{place}.content")
        case "function_call_output" if not isinstance(item["output"], str):
            item["output"] = _read_content(item["output"], "tool", f"{place}.output")
        case "reasoning":
            item["summary"] = _read_texts(
                item, "summary", {"summary_text": shapes.SummaryText}, place
            )
            item["content"] = _read_texts(
                item, "content", {"reasoning_text": shapes.ReasoningText}, place
            )
    return {"status": "completed", **item}


def _read_texts(item: Json, name: str, kinds: dict[str, type], place: str) -> list[Json]:
    parts = as_list(item.get(name, []), f"{place}.{name}")
    return [read_variant(kinds, part, its_place) for its_place, part in parts]


def _read_content(given: Any, role: str, place: str) -> list[Json]:
    if isinstance(given, str):
        given = [{"type": "input_text", "text": given}]
    return [_read_part(part, role, its_place) for its_place, part in as_list(given, place)]


def _read_part(given: Any, role: str, place: str) -> Json:
    if isinstance(given, dict) and given.get("type") == "input_image" and given.get("file_id"):
        raise Unsupported("is not offered", field=f"{place}.file_id", hint="send a data URL")
    part = read_variant(_PARTS, given, place)
    if part["type"] == "input_image":
        return {"detail": "auto", **part}
    text = part["refusal"] if part["type"] == "refusal" else part["text"]
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def _as_parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        text_part(part["text"]) if "text" in part else image_part(part["image_url"], part["detail"])
        for part in content
    ]


def _reasoning_in(item: Json) -> str:
    """Clients differ in which of the three they send back."""
    content = "\n".join(part["text"] for part in item.get("content", ()))
    summary = "\n".join(part["text"] for part in item["summary"])
    return content or decode_reasoning(item.get("encrypted_content", "")) or summary
