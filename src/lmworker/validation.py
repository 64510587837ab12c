"""The checks that need no model. The client runs them to fail early, and the worker always."""

import difflib
import functools
import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from lmworker.errors import InvalidRequest, TooLarge
from lmworker.images import PART_TYPES, gather
from lmworker.requests import (
    CONSTRAINTS,
    CachePrefillFields,
    EnqueueOptions,
    GenerateFields,
    Message,
    RenderFields,
    TokenizeFields,
)
from lmworker.settings import ClientSettings
from lmworker.tools import arguments_of, check_tools, chosen

Fields = TypeVar("Fields", bound=Mapping[str, Any])

# A request has exactly one of its task's inputs.
_INPUTS: dict[type, tuple[str, ...]] = {
    GenerateFields: ("prompt", "messages"),
    CachePrefillFields: ("prompt", "messages"),
    RenderFields: ("messages",),
    TokenizeFields: ("text", "messages"),
}
_NEED_MESSAGES = ("tools", "reasoning_effort", "template_kwargs", "add_generation_prompt")
_NEED_ANOTHER = {"cache_trim_tokens": "cache", "trim_to_tokens": "base"}


def validate(kind: type[Fields], given: Mapping[str, Any], limits: ClientSettings) -> Fields:
    """`given` as plain JSON values of the right types, or an error that names the field."""
    fields = {}
    room = limits.max_request_bytes
    for name, value in given.items():
        if name not in kind.__annotations__:
            close = difflib.get_close_matches(name[:64], kind.__annotations__, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InvalidRequest(f"{name[:64]!a}: unknown field{hint}")
        # None means left out, except that a null max_tokens fills the context.
        if value is not None or name == "max_tokens":
            encoded = _encode(name, value, limits)
            room -= len(encoded)
            if room < 0:
                raise TooLarge(
                    f"{name}: the request is larger than {limits.max_request_bytes} bytes "
                    "(max_request_bytes)"
                )
            if name in (*CONSTRAINTS, "tools") and len(encoded) > limits.max_grammar_bytes:
                raise TooLarge(
                    f"{name}: larger than {limits.max_grammar_bytes} bytes (max_grammar_bytes)"
                )
            fields[name] = json.loads(encoded)
    _check_counts(fields, limits)
    if isinstance(fields.get("messages"), list):
        fields["messages"] = list(map(_without_blanks, fields["messages"]))
    try:
        checked = _adapter(kind).validate_python(fields)
    except ValidationError as error:
        raise InvalidRequest(_describe(error)) from None
    if inputs := _INPUTS.get(kind):
        _check_inputs(checked, inputs)
        _check_images(checked, limits, are_read="prompt" in inputs)
    return cast(Fields, checked)


def validate_partial(given: Mapping[str, Any], limits: ClientSettings) -> dict[str, Any]:
    """Check the arguments of `Client.generate`, whose prompt may come from elsewhere."""
    options = {name: given[name] for name in EnqueueOptions.__annotations__ if name in given}
    fields = {name: value for name, value in given.items() if name not in options}
    stand_in: dict[str, Any] = {}
    if fields.get("prompt") is None and fields.get("messages") is None:
        is_chat = any(fields.get(name) for name in _NEED_MESSAGES)
        stand_in = {"messages": [{"role": "user", "content": ""}]} if is_chat else {"prompt": ""}
    checked = validate(GenerateFields, fields | stand_in, limits)
    kept = {name: value for name, value in checked.items() if name not in stand_in}
    return {**kept, **validate(EnqueueOptions, options, limits)}


def digest(request: Mapping[str, Any]) -> str:
    """A hash that tells a second send of a request from another request under the same id."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


_building = threading.Lock()


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    # pydantic reads the fields' docstrings with `ast.parse`, which in Python 3.11 can raise
    # SystemError if two threads are in it.
    with _building:
        return _build_adapter(kind)


@functools.cache
def _build_adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _encode(name: str, value: Any, limits: ClientSettings) -> bytes:
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{name}: not valid Unicode (it has a lone surrogate)") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name}: not JSON ({error})") from None
    except RecursionError:
        encoded = None
    if encoded is None or (
        len(encoded) <= limits.max_request_bytes and _deeper_than(limits.max_nesting, value)
    ):
        raise TooLarge(f"{name}: nested deeper than {limits.max_nesting} levels (max_nesting)")
    return encoded


def _deeper_than(limit: int, value: Any) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return False
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    return True


def _check_counts(fields: Mapping[str, Any], limits: ClientSettings) -> None:
    for name, setting in (("messages", "max_messages"), ("stop", "max_stop_strings")):
        value, limit = fields.get(name), getattr(limits, setting)
        if isinstance(value, list) and len(value) > limit:
            raise TooLarge(f"{name}: {len(value)} items, and the limit is {limit} ({setting})")
    stop = fields.get("stop")
    for text in stop if isinstance(stop, list) else [stop]:
        if isinstance(text, str) and len(text) > limits.max_stop_length:
            raise TooLarge(
                f"stop: longer than {limits.max_stop_length} characters (max_stop_length)"
            )


def _without_blanks(message: Any) -> Any:
    """OpenAI's replies have such blanks as a null `refusal`, and its SDK adds `parsed`."""
    if not isinstance(message, dict):
        return message
    known = Message.__annotations__
    message = {key: value for key, value in message.items() if key != "parsed"}
    return {key: value for key, value in message.items() if key in known or value not in (None, [])}


def _check_inputs(fields: Mapping[str, Any], inputs: tuple[str, ...]) -> None:
    for name, needed in _NEED_ANOTHER.items():
        if name in fields and needed not in fields:
            raise InvalidRequest(f"{name}: has no use without {needed}")
    present = [name for name in inputs if name in fields]
    if not present:
        raise InvalidRequest(f"{' or '.join(inputs)}: required")
    if len(present) > 1:
        raise InvalidRequest(f"{' and '.join(inputs)}: give one, not both")
    if "messages" not in fields:
        for name in _NEED_MESSAGES:
            if fields.get(name):
                raise InvalidRequest(f"{name}: applies to messages, not to {present[0]}")
    if len(constraints := [name for name in CONSTRAINTS if name in fields]) > 1:
        raise InvalidRequest(f"{' and '.join(constraints)}: give one of them")
    check_tools(fields.get("tools", ()))
    if "messages" in fields:  # a prompt's tools can come from a chain's parent
        chosen(fields.get("tool_choice", "auto"), fields.get("tools", ()))
    for index, message in enumerate(fields.get("messages", ())):
        _check_message(message, f"messages[{index}]")


def _check_images(fields: Mapping[str, Any], limits: ClientSettings, are_read: bool) -> None:
    """Where they need not be read, a chat format may want no more than their places."""
    if not are_read and not fields.get("images"):
        contents = (message.get("content") for message in fields.get("messages", ()))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        _count_images(sum(part["type"] != "text" for part in parts), limits)
        return
    _, sources = gather(fields)
    _count_images(len(sources), limits)
    for source in sources:
        source.read()


def _count_images(count: int, limits: ClientSettings) -> None:
    if count > limits.max_images > 0:
        raise TooLarge(
            f"images: {count} of them, and the limit is {limits.max_images} (max_images)"
        )


def _check_message(message: Mapping[str, Any], place: str) -> None:
    content = message.get("content")
    own = [name for name in ("tool_calls", "reasoning", "reasoning_content") if message.get(name)]
    if own and message["role"] != "assistant":
        raise InvalidRequest(f"{place}.{own[0]}: only an assistant's message has this")
    if content is None and not own:
        raise InvalidRequest(f"{place}.content: required")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if part["type"] == "text" and "text" not in part:
            raise InvalidRequest(f"{place}.content[{index}].text: required")
        stray = sorted(name for name in part.keys() - {"type", part["type"]} if part[name])
        if stray and part["type"] in ("text", *PART_TYPES):
            kind = part["type"]
            raise InvalidRequest(
                f"{place}.content[{index}].{stray[0]}: not in a part of type {kind}"
            )
    for index, call in enumerate(message.get("tool_calls") or ()):
        arguments_of(call, f"{place}.tool_calls[{index}]")


def _describe(error: ValidationError) -> str:
    fault = error.errors()[0]
    if "[key]" in fault["loc"]:
        return f"{fault['loc'][0]}: each key should be a token id"
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in fault["loc"]
        if step not in ("<text>", "<list>", "<object>")
    )
    cause = {"extra_forbidden": "unknown field", "missing": "required"}.get(fault["type"])
    return f"{path[1:]}: {cause or fault['msg'].removeprefix('Input ')}"
