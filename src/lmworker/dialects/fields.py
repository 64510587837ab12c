"""How the objects of a request are read, in every dialect.

A null counts as left out. An unknown key is an error at the top level, and is dropped below it.
"""

import difflib
import functools
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ConfigDict, with_config

from lmworker.errors import InvalidRequest, Unsupported
from lmworker.protocol.requests import EnqueueFields
from lmworker.protocol.validation import check_types

Json = dict[str, Any]

shape = with_config(ConfigDict(strict=True, use_attribute_docstrings=True))
"""For a request's TypedDict. A field in `SkipValidation` is read by hand, an object at a time."""

PASSED_ON = EnqueueFields.__annotations__.keys() - {
    *("prompt", "messages", "tools", "tool_choice", "job_id", "unread_timeout")
}
"""The fields of a job that a request may have beside its dialect's own."""
_LONGEST_NAME = 64


def read_shape(kind: type, given: Any, place: str) -> Json:
    """An object below the top level, with the fields that `kind` declares."""
    if not isinstance(given, dict):
        raise InvalidRequest("should be an object", field=place)
    return check_types(kind, known_fields(given, _names_in(kind), place), place)


def read_variant(kinds: Mapping[str, type], given: Any, place: str, default: str = "") -> Json:
    """The same for an object whose `type` says which kind it is. Other types are refused."""
    if not isinstance(given, dict):
        raise InvalidRequest("should be an object", field=place)
    name = given.get("type") or default
    if not isinstance(name, str) or not name:
        raise InvalidRequest(f"should be {' or '.join(kinds)}", field=f"{place}.type")
    if name not in kinds:
        raise Unsupported(
            f"{name[:64]!a} is not offered", field=f"{place}.type", hint=f"use {', '.join(kinds)}"
        )
    return read_shape(kinds[name], {**given, "type": name}, place)


def as_list(given: Any, place: str) -> list[tuple[str, Any]]:
    """A list's members, each after its place."""
    if not isinstance(given, list):
        raise InvalidRequest("should be a list", field=place)
    return [(f"{place}[{at}]", member) for at, member in enumerate(given)]


def fields_that_count(
    body: Mapping[str, Any],
    without_effect: Collection[str],
    refused: Mapping[str, tuple[Any, ...]],
) -> Json:
    """A copy of a body without nulls, and without the fields that cannot change the answer.

    `refused` has the fields that would change it, each with the values that ask for nothing.
    """
    fields = {name: value for name, value in body.items() if value is not None}
    for name in without_effect:
        fields.pop(name, None)
    for name, harmless in refused.items():
        if name in fields and fields.pop(name) not in harmless:
            raise not_offered(name)
    return fields


def split_body(kind: type, fields: Json, passed_on: Collection[str]) -> tuple[Json, Json]:
    """A request's own fields, checked, and those that go to its job as they are."""
    own_names = _names_in(kind)
    for name in fields:
        if name not in own_names and name not in passed_on:
            close = difflib.get_close_matches(name[:64], [*own_names, *passed_on], n=1)
            hint = f"did you mean {close[0]!r}?" if close else None
            raise InvalidRequest(f"{name[:64]!a}: unknown field", hint=hint)
    own = check_types(kind, {name: fields[name] for name in own_names if name in fields})
    return own, {name: value for name, value in fields.items() if name not in own_names}


def merged(translated: Json, passed_on: Json, names: Mapping[str, str]) -> Json:
    """A job's fields from both sources. `names` says what the dialect calls each of its own."""
    filled: Json = without_nulls(translated)
    if name := min(filled.keys() & passed_on.keys(), default=None):
        raise InvalidRequest(f"{names.get(name, name)} and {name}: give one, not both")
    return filled | passed_on


def translate_sampling(fields: Json) -> None:
    """Rewrite in place the values that other servers give a meaning of their own."""
    if fields.get("top_k") == -1:  # vLLM's way to keep every token
        fields["top_k"] = 0
    if type(fields.get("top_p")) in (int, float) and not fields["top_p"]:
        fields |= {"top_p": 1, "top_k": 1}  # OpenAI reads 0 as the likeliest token alone


def without_nulls(value: Any) -> Any:
    """An object without its own null fields. Any other value is left for validation."""
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def known_fields(given: Mapping[str, Any], known: tuple[str, ...], place: str) -> dict[str, Any]:
    """The fields that mean something here. SDKs and proxies add others for their own use."""
    kept = {}
    for name, value in given.items():
        if name in known:
            if value is not None:
                kept[name] = value
        elif value and len(name) <= _LONGEST_NAME:
            _refuse_another_spelling(name, known, place)
    return kept


def not_offered(place: str) -> Unsupported:
    """The error for a field that would change the answer, and that no worker honours."""
    return Unsupported("this route does not offer it", field=place)


@functools.cache
def _names_in(kind: type) -> tuple[str, ...]:
    return tuple(kind.__annotations__)


def _refuse_another_spelling(name: str, known: tuple[str, ...], place: str) -> None:
    """`toolCalls` and `tool_call` were meant to count, so they must not be dropped."""
    if meant := _by_stem(known).get(_stem(name)):
        raise InvalidRequest(f"{name!a} is unknown", field=place, hint=f"did you mean {meant!r}?")


@functools.cache
def _by_stem(known: tuple[str, ...]) -> dict[str, str]:
    return {_stem(name): name for name in reversed(known)}


def _stem(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("s")
