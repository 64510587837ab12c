"""Walks a request type of OpenAI's SDK, and makes requests that differ in one field alone."""

import types
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_BY_TYPE = {str: ["f", "g"], int: [1, 2], float: [0.25, 0.5], bool: [True, False]}
_SCHEMAS = [{"type": "object"}, {"type": "object", "required": []}]
_BY_NAME = {
    "arguments": ["{}", '{"a": 1}'],
    "logit_bias": [{"1": 1}, {"2": 1}],
    "metadata": [{"a": "b"}, {"a": "c"}],
    "parameters": _SCHEMAS,
    "schema": _SCHEMAS,
    "stream": [True, False],
    "tools[]": [{"type": "function", "function": {"name": name}} for name in "fg"],
    "url": ["data:image/png;base64,AAAA", "data:image/png;base64,BBBB"],
}


class Field(NamedTuple):
    """`values` are whole requests, or at a lower level the objects that hold the field."""

    path: str
    values: list[Any]
    is_null_check: bool = False
    """The values are two: one without the field, and one where it is null."""


def fields_of(kind, path=""):
    """Every field at every depth. `<text>` in a path is the `type` of the object there."""
    origin = get_origin(kind)
    if is_typeddict(kind):
        yield from _fields_of_object(kind, path)
    elif origin in (Union, types.UnionType):
        for member in get_args(kind):
            if member is not types.NoneType:
                yield from fields_of(member, path)
    elif origin in (list, Iterable, Sequence):
        for field in fields_of(get_args(kind)[0], f"{path}[]"):
            yield field._replace(values=[[value] for value in field.values])
    elif (name := path.rpartition(".")[2]) in _BY_NAME:
        yield Field(path, _BY_NAME[name])
    elif origin is Literal:
        yield Field(path, list(get_args(kind)))
    else:
        assert kind in _BY_TYPE, f"{path} needs sample values of {kind}"
        yield Field(path, _BY_TYPE[kind])


def _fields_of_object(kind, path):
    hints = get_type_hints(kind)
    if "type" in hints:
        path += f"<{get_args(hints['type'])[0]}>"
    inner = {
        name: list(fields_of(hint, f"{path}.{name}".lstrip("."))) for name, hint in hints.items()
    }
    marked = get_type_hints(kind, include_extras=True)
    # An assistant's content is optional only beside its calls.
    needed = [name for name in hints if get_origin(marked[name]) is Required or name == "content"]
    smallest = {name: inner[name][0].values[0] for name in needed}

    for name, fields in inner.items():
        if name in ("type", "role") and len(hints) > 1:
            continue  # every value of the other fields has it
        for field in fields:
            yield field._replace(values=[{**smallest, name: value} for value in field.values])
        if name not in needed:
            yield Field(f"{path}.{name}".lstrip("."), [smallest, {**smallest, name: None}], True)
