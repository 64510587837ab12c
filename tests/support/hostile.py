"""Large values, right and wrong, and every place in a request where one can go.

The places come from the declarations of the fields, so a new field or task is covered by itself.
"""

import functools
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from lmworker.dialects.completions import request as completion_requests
from lmworker.dialects.completions import shapes
from lmworker.protocol import requests
from lmworker.protocol.task_table import TASKS

HERE = object()
_HELLO = {"role": "user", "content": "Hello"}
_PART = {"type": "text", "text": "a"}
_ROOM = 0.98


def _call(arguments):
    function = {"name": "f", "arguments": arguments}
    return {"id": "1", "type": "function", "function": function}


def _calling(*calls):
    return {"role": "assistant", "tool_calls": list(calls)}


def _nested(value, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


def _repeated(member):
    return lambda count: [member] * count


# For each: the bytes and the items of one unit, and what makes a value of so many units.
SHAPES = {
    "ids": (2, 1, _repeated(1)),
    "large ids": (7, 1, _repeated(100_000)),
    "negative ids": (3, 1, _repeated(-1)),
    "nulls": (5, 2, _repeated(None)),
    "words": (5, 2, _repeated("ab")),
    "fractions": (19, 2, _repeated(0.1234567890123456)),
    "mixed": (24, 4, lambda count: [0.1234567890123456, None] * count),
    "small fractions": (23, 7, _repeated(1.234567890123456e-05)),
    "tiny fractions": (9, 302, _repeated(1.7e-300)),
    "huge numbers": (1002, 1003, _repeated(10**1000)),
    "lists": (3, 10, _repeated([])),
    "objects": (3, 10, _repeated({})),
    "deep lists": (103, 510, _repeated(_nested([], 50))),
    "deep ids": (2, 1, lambda count: _nested([1] * count, 30)),
    "parts": (27, 18, _repeated(_PART)),
    "image parts": (17, 14, _repeated({"type": "image"})),
    "calls": (75, 48, _repeated(_call("{}"))),
    "conversation": (200, 126, _repeated(_calling(_call('{"days": 1.5}'), _call("{}")))),
    "word keys": (13, 4, lambda count: {f"w{n * 7919 % count}": 1 for n in range(count)}),
    "null keys": (16, 4, lambda count: {f"w{n}": None for n in range(count)}),
    "biases": (14, 4, lambda count: {str(n): 0.5 for n in range(count)}),
    "long key": (1, 0, lambda count: {"k" * count: 1}),
    "text": (8, 0, lambda count: "a, [b]: " * count),
    "quotes": (2, 0, lambda count: '"' * count),
    "spaces": (1, 0, lambda count: " " * count),
    "base64": (4, 0, lambda count: "AAAA" * count),
    "russian": (2, 0, lambda count: "я" * count),
    "wide text": (1, 0, lambda count: "a" * count + "🙂"),
    "JSON in a text": (3, 10, lambda count: '{"a": [' + "[]," * count + "[]]}"),
}


def sizes(shape, most_bytes, most_items):
    """How many units just fit both limits, and how many fit the limit in bytes alone."""
    size, items, _ = SHAPES[shape]
    full = int(most_bytes * _ROOM) // size
    within = min(full, int(most_items * _ROOM) // items) if items else full
    return {"within": within, "full": full} if within < full else {"within": within}


def make(shape, count):
    return SHAPES[shape][2](count)


@dataclass(frozen=True)
class Place:
    """`target` is a task's name or one of OpenAI's routes."""

    target: str
    name: str
    template: Any

    def holding(self, value):
        return _filled(self.template, value)

    def __str__(self):
        return f"{self.target} {self.name}"


def _filled(template, value):
    if template is HERE:
        return value
    if isinstance(template, dict):
        return {name: _filled(member, value) for name, member in template.items()}
    if isinstance(template, list):
        return [_filled(member, value) for member in template]
    return template


def _templates(schema, definitions, name):
    """A value that fits the schema but for one place, for each place that it has."""
    yield name, HERE
    for choice in schema.get("anyOf") or schema.get("oneOf") or [schema]:
        choice = definitions[choice["$ref"].rpartition("/")[2]] if "$ref" in choice else choice
        if choice.get("type") == "array":
            for inner, template in _templates(choice.get("items", {}), definitions, f"{name}[0]"):
                yield inner, [template]
        elif "properties" in choice:
            required = {
                key: _example(choice["properties"][key]) for key in choice.get("required", ())
            }
            required |= {"content": "Hello"} if "content" in choice["properties"] else {}
            for key, member in choice["properties"].items():
                for inner, template in _templates(member, definitions, f"{name}.{key}"):
                    yield inner, {**required, key: template}
        elif choice.get("type") == "object":
            yield f"{name}.1", {"1": HERE}


def _example(schema):
    if "enum" in schema:
        return "user" if "user" in schema["enum"] else schema["enum"][0]
    if schema.get("type") != "array":
        return "text"
    return ["text"] if schema["items"]["type"] == "string" else [1]


def _saying(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def _offering(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


# These are checked by hand, so no declaration shows them.
_IN_A_CHAT = {
    "arguments": {"messages": [_calling(_call(HERE)), _HELLO]},
    "image_url.url": _saying({"type": "image_url", "image_url": {"url": HERE}}),
    "image_url.detail": _saying({"type": "image_url", "image_url": {"url": "", "detail": HERE}}),
    "function.name": _offering(name=HERE),
    "function.parameters": _offering(parameters=HERE),
}


def _places_of(target, kinds, usual):
    for kind in kinds:
        schema = TypeAdapter(kind).json_schema()
        for name, template in _templates(schema, schema.get("$defs", {}), ""):
            if template is not HERE:
                is_input = template.keys() & {"prompt", "text", "messages"}
                others = {k: v for k, v in usual.items() if not (is_input and k in _INPUTS)}
                if target in _ROUTES and name != ".model":
                    template = {k: v for k, v in template.items() if k != "model"}
                yield Place(target, name[1:], {**others, **template})
    yield Place(target, "unknown", {**usual, "unknown": HERE})
    if "messages" in usual:
        for name, template in _IN_A_CHAT.items():
            yield Place(target, name, {**usual, **template})


_INPUTS = ("prompt", "messages")
_ROUTES = {
    completion_requests.CHAT: (shapes.ChatOptions, {"messages": [_HELLO]}),
    completion_requests.COMPLETIONS: (shapes.CompletionOptions, {"prompt": "Hello"}),
}
KINDS = {task.name: task.request for task in TASKS}


@functools.cache
def places():
    """Every place in every task and route."""
    found = []
    for task, kind in KINDS.items():
        usual = {"messages": [_HELLO]} if "messages" in kind.__annotations__ else {}
        usual |= {"max_tokens": 1} if task == "generate" else {}
        kinds = [kind, requests.EnqueueOptions] if task == "generate" else [kind]
        found += _places_of(task, kinds, usual)
    for route, (kind, usual) in _ROUTES.items():
        usual = {"model": "scripted", "max_tokens": 1, **usual}
        found += _places_of(route, [kind, requests.GenerateFields], usual)
        for name in (*completion_requests._NOT_OFFERED, *completion_requests._WITHOUT_EFFECT):
            found.append(Place(route, name, {**usual, name: HERE}))
        found.append(Place(route, "metadata, n=128", {**usual, "n": 128, "metadata": HERE}))
    return found
