"""The checks that need no model. The client runs them to fail early, and the worker always."""

import difflib
import os
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pydantic import ValidationError

from lmworker.errors import InvalidRequest, TooLarge
from lmworker.protocol import webhooks
from lmworker.protocol.bounded_json import Budget, NotJson, dumps, plain_copy, sorted_hash
from lmworker.protocol.images import PART_TYPES, gather, with_files_read
from lmworker.protocol.requests import (
    CONSTRAINTS,
    CachePrefillFields,
    EnqueueOptions,
    GenerateFields,
    Message,
    RenderFields,
    TokenizeFields,
)
from lmworker.protocol.tools import arguments_of, check_tools, chosen
from lmworker.protocol.validators import validator_for
from lmworker.settings import ClientSettings
from lmworker.settings.client import MOST_IMAGES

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
_SHARE_FOR_METADATA = 10
_GRAMMARS = (*CONSTRAINTS, "tools")
_HOLD_IMAGES = ("images", "messages")
_FILES = (bytes, bytearray, os.PathLike)


def validate(
    kind: type[Fields],
    given: Mapping[str, Any],
    limits: ClientSettings,
    *,
    read_files: bool = False,
) -> Fields:
    """`given` as plain JSON values of the right types, which share nothing with it.

    Args:
        kind: The TypedDict that declares the fields.
        given: The fields.
        limits: The settings that bound a request.
        read_files: Whether an image may be a path object or bytes, as in the Python clients.

    Raises:
        InvalidRequest: A field is wrong. The error names the first that is.
        TooLarge: The request is past a limit.
    """
    budget = Budget.of(limits)
    _check_counts(given, limits)
    fields = {}
    for name, value in given.items():
        if name not in kind.__annotations__:
            close = difflib.get_close_matches(name[:64], kind.__annotations__, n=1)
            hint = f"did you mean {close[0]!r}?" if close else None
            raise InvalidRequest(f"{name[:64]!a}: unknown field", hint=hint)
        # None means left out, except that a null max_tokens fills the context.
        if value is not None or name == "max_tokens":
            bytes_before = budget.bytes
            items_before = budget.items
            fields[name] = _plain_field(name, value, budget, read_files)
            if name in _GRAMMARS and budget.bytes - bytes_before > limits.max_grammar_bytes:
                raise TooLarge(
                    f"larger than {limits.max_grammar_bytes} bytes (max_grammar_bytes)", field=name
                )
            if name == "metadata":
                _check_metadata(budget.items - items_before, limits)
    if isinstance(fields.get("messages"), list):
        fields["messages"] = list(map(_without_blanks, fields["messages"]))
    checked = check_types(kind, fields)
    if "webhook_url" in checked:
        webhooks.check_form(checked["webhook_url"])
        if limits.webhook_hosts:  # a client that has none leaves this to the worker
            webhooks.check(checked["webhook_url"], limits.webhook_hosts)
    if inputs := _INPUTS.get(kind):
        _check_inputs(checked, inputs, budget)
        _check_images(checked, limits, are_read="prompt" in inputs)
    return cast(Fields, checked)


def check_types(kind: type, fields: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """Check JSON values against a TypedDict, and nothing else. `place` is the object's path."""
    try:
        checked: dict[str, Any] = validator_for(kind).validate_python(fields)
    except ValidationError as error:
        raise first_fault(error, place) from None
    return checked


def validate_partial(given: Mapping[str, Any], limits: ClientSettings) -> dict[str, Any]:
    """Check the arguments of `Client.generate`, whose prompt may come from elsewhere."""
    options = {name: given[name] for name in EnqueueOptions.__annotations__ if name in given}
    fields = {name: value for name, value in given.items() if name not in options}
    stand_in: dict[str, Any] = {}
    if fields.get("prompt") is None and fields.get("messages") is None:
        is_chat = any(fields.get(name) for name in _NEED_MESSAGES)
        stand_in = {"messages": [{"role": "user", "content": ""}]} if is_chat else {"prompt": ""}
    checked = validate(GenerateFields, fields | stand_in, limits, read_files=True)
    kept = {name: value for name, value in checked.items() if name not in stand_in}
    return {**kept, **validate(EnqueueOptions, options, limits)}


def is_small(given: Mapping[str, Any]) -> bool:
    """Whether validating and sending these fields reads no file, and takes milliseconds at most."""
    try:
        plain_copy(dict(given), Budget(most_items=10_000, most_bytes=2**18))
    except (TooLarge, NotJson):
        return False
    return True


def digest(request: Mapping[str, Any]) -> str:
    """A hash that tells a second send of a request from another request under the same id."""
    return sorted_hash(request)[:32]


def _plain_field(name: str, value: Any, budget: Budget, read_files: bool) -> Any:
    """One field's value as plain JSON, with its items and its bytes charged to the budget."""
    items_before = budget.items
    try:
        try:
            copy = plain_copy(value, budget)
        except NotJson:
            if not (read_files and name in _HOLD_IMAGES):
                raise
        else:
            budget.spend_bytes(_size(name, copy))
            return copy
        # It may have files. They are looked for only in a value that is within the limits.
        budget.items = items_before
        with_files = {name: plain_copy(value, budget, keep=_FILES)}
    except NotJson as error:
        raise InvalidRequest(f"not JSON ({error})", field=name) from None
    except TooLarge as error:
        raise TooLarge(error.message, field=name) from None
    budget.items = items_before
    as_base64 = with_files_read(with_files, budget.most_bytes)[name]
    return _plain_field(name, as_base64, budget, read_files=False)


def _size(name: str, value: Any) -> int:
    try:
        return len(dumps(value))
    except ValueError:
        raise InvalidRequest("not valid Unicode (it has a lone surrogate)", field=name) from None


def _check_metadata(items: int, limits: ClientSettings) -> None:
    """Metadata has a lower limit, as it is copied into the plan, the result and Celery's state."""
    limit = limits.max_request_items // _SHARE_FOR_METADATA
    if items > limit:
        raise TooLarge(
            f"more than {limit} items of JSON (a tenth of max_request_items)", field="metadata"
        )


def _check_counts(fields: Mapping[str, Any], limits: ClientSettings) -> None:
    for name, setting in (("messages", "max_messages"), ("stop", "max_stop_strings")):
        value = fields.get(name)
        if isinstance(value, (list, tuple)) and len(value) > (limit := getattr(limits, setting)):
            raise TooLarge(f"{len(value)} items, and the limit is {limit} ({setting})", field=name)
    stop = fields.get("stop")
    for text in stop if isinstance(stop, (list, tuple)) else [stop]:
        if isinstance(text, str) and len(text) > limits.max_stop_length:
            raise TooLarge(
                f"longer than {limits.max_stop_length} characters (max_stop_length)", field="stop"
            )


def _without_blanks(message: Any) -> Any:
    """Drop what a message copied from OpenAI's SDK adds: `parsed`, and blanks such as `refusal`."""
    if not isinstance(message, dict):
        return message
    known = Message.__annotations__
    if message.keys() <= known.keys():
        return message
    message.pop("parsed", None)
    return {key: value for key, value in message.items() if key in known or value not in (None, [])}


def _check_inputs(fields: Mapping[str, Any], inputs: tuple[str, ...], budget: Budget) -> None:
    for name, needed in _NEED_ANOTHER.items():
        if name in fields and needed not in fields:
            raise InvalidRequest(f"has no use without {needed}", field=name)
    present = [name for name in inputs if name in fields]
    if not present and len(inputs) == 1:
        raise InvalidRequest("required", field=inputs[0])
    if not present:
        raise InvalidRequest(f"{' or '.join(inputs)}: required")
    if len(present) > 1:
        raise InvalidRequest(f"{' and '.join(inputs)}: give one, not both")
    if "messages" not in fields:
        for name in _NEED_MESSAGES:
            if fields.get(name):
                raise InvalidRequest(f"applies to messages, not to {present[0]}", field=name)
    if len(constraints := [name for name in CONSTRAINTS if name in fields]) > 1:
        raise InvalidRequest(f"{' and '.join(constraints)}: give one of them")
    check_tools(fields.get("tools", ()))
    if "messages" in fields:  # a prompt's tools can come from a chain's parent
        chosen(fields.get("tool_choice", "auto"), fields.get("tools", ()))
    for index, message in enumerate(fields.get("messages", ())):
        _check_message(message, f"messages[{index}]", budget)


def _check_images(fields: Mapping[str, Any], limits: ClientSettings, are_read: bool) -> None:
    """Count the images, and check their encoding.

    Unless `are_read`, image parts may be empty, as a chat template needs only their positions.
    """
    contents = (message.get("content") for message in fields.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = [part["type"] for part in parts if part["type"] != "text"]
    listed = fields.get("images", ())
    if not are_read and not listed:
        _count_images(len(kinds), limits)
        return
    # Listed images fill the parts that are empty, so the larger count is that of all.
    count = max(len(listed), sum(kind in PART_TYPES for kind in kinds))
    if not count:
        return
    _count_images(count, limits)
    _, sources = gather(fields)
    _count_images(len(sources), limits)
    for source in sources:
        source.read()


def _count_images(count: int, limits: ClientSettings) -> None:
    # At 0 the worker refuses any image, with a better reason than this.
    limit = limits.max_images or MOST_IMAGES
    if count > limit:
        raise TooLarge(f"{count} of them, and the limit is {limit} (max_images)", field="images")


def _check_message(message: Mapping[str, Any], place: str, budget: Budget) -> None:
    content = message.get("content")
    own = [name for name in ("tool_calls", "reasoning", "reasoning_content") if message.get(name)]
    if own and message["role"] != "assistant":
        raise InvalidRequest("only an assistant's message has this", field=f"{place}.{own[0]}")
    if content is None and not own:
        raise InvalidRequest("required", field=f"{place}.content")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if part["type"] == "text" and "text" not in part:
            raise InvalidRequest("required", field=f"{place}.content[{index}].text")
        if len(part) == 2 and part["type"] in part:
            continue
        stray = sorted(name for name in part.keys() - {"type", part["type"]} if part[name])
        if stray and part["type"] in ("text", *PART_TYPES):
            kind = part["type"]
            raise InvalidRequest(
                f"not in a part of type {kind}", field=f"{place}.content[{index}].{stray[0]}"
            )
    for index, call in enumerate(message.get("tool_calls") or ()):
        arguments_of(call, f"{place}.tool_calls[{index}]", budget)


def first_fault(error: ValidationError, place: str = "") -> InvalidRequest:
    """pydantic's error as ours."""
    fault = error.errors(include_url=False, include_input=False)[0]
    if "[key]" in fault["loc"] and fault["loc"][0] == "logit_bias":
        return InvalidRequest("each key should be a token id", field="logit_bias")
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in fault["loc"]
        if step not in ("<text>", "<list>", "<object>")
    )
    cause = {"extra_forbidden": "unknown field", "missing": "required"}.get(fault["type"])
    field = f"{place}{path}".removeprefix(".")
    return InvalidRequest(cause or fault["msg"].removeprefix("Input "), field=field)
