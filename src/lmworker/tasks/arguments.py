"""A job's arguments, with a chain's parent result among them, as one request."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lmworker.errors import InvalidRequest
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.requests import GenerateFields, RenderFields
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import GENERATE, Task
from lmworker.protocol.validation import validate
from lmworker.runtime.planner import Rendered
from lmworker.settings import Settings

_ANY_MESSAGES = [{"role": "user", "content": ""}]
_FROM_A_PARENT = {"generate": ("prompt", "messages"), "embed": ("input",), "rerank": ("documents",)}


class Arguments(NamedTuple):
    """A valid request."""

    request: Any
    """The TypedDict of its task."""
    parent: Rendered | None = None


def read_recorded(text: str, settings: Settings, task: Task[Reply] = GENERATE) -> Arguments:
    """Validate the request in a job's record, which a client with other limits may have written."""
    return read_arguments(
        [], bounded_json.loads(text, Budget.for_parsing(settings)), settings, task
    )


def read_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings, task: Task[Reply] = GENERATE
) -> Arguments:
    """Validate a task's arguments."""
    if not args:
        return Arguments(validate(task.request, kwargs, settings))
    if len(args) > 1:
        raise InvalidRequest(
            f"takes one positional argument, a parent's result, not {len(args)}", field="args"
        )
    for name in _FROM_A_PARENT[task.name]:
        if kwargs.get(name) is not None:
            raise InvalidRequest(
                "given as well as a positional argument", field=name, hint="give one"
            )
    parent = args[0]
    if task is not GENERATE:
        is_an_answer = isinstance(parent, dict) and "finish_reason" in parent
        texts = {_FROM_A_PARENT[task.name][0]: parent.get("text") if is_an_answer else parent}
        return Arguments(validate(task.request, {**kwargs, **texts}, settings))
    rendered = None
    if isinstance(parent, dict) and "token_ids" in parent and "finish_reason" not in parent:
        if any(name in parent for name in ("formatted_prompt", "primer", "tools")):
            carried = {name: parent.get(name) for name in ("primer", "tools")}
            chat = validate(RenderFields, {"messages": _ANY_MESSAGES, **carried}, settings)
            rendered = Rendered(chat.get("primer", ""), chat.get("tools", []))
        # Pictures of the job's own take the place of those that the parent was given.
        merged = {name: parent.get(name) for name in ("images", "max_image_size")}
        for name, value in kwargs.items():
            if value is not None or name not in merged:
                merged[name] = value
        kwargs = merged
        parent = parent["token_ids"]
    if not isinstance(parent, str | list):
        raise InvalidRequest(
            "should be a string, token ids, messages, or the result of render or tokenize",
            field="args",
        )
    is_chat = isinstance(parent, list) and bool(parent) and isinstance(parent[0], dict)
    fields = {**kwargs, "messages" if is_chat else "prompt": parent}
    return Arguments(validate(GenerateFields, fields, settings), rendered)
