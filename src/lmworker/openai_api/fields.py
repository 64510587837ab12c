"""How an object inside one of OpenAI's requests is read."""

from collections.abc import Collection, Mapping
from typing import Any

from lmworker.errors import InvalidRequest, Unsupported


def without_nulls(value: Any) -> Any:
    """An object without its own null fields. Any other value is left for validation."""
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def known_fields(given: Mapping[str, Any], known: Collection[str], place: str) -> dict[str, Any]:
    """The fields that mean something here. SDKs and proxies add others for their own use."""
    kept = {}
    for name, value in without_nulls(given).items():
        if name in known:
            kept[name] = value
        elif value:
            _refuse_another_spelling(name, known, place)
    return kept


def not_offered(place: str) -> Unsupported:
    """The error for a field that would change the answer, and that no worker honours."""
    return Unsupported(f"{place}: this route does not offer it")


def _refuse_another_spelling(name: str, known: Collection[str], place: str) -> None:
    """`toolCalls` and `tool_call` were meant to count, so they must not be dropped."""
    stem = _stem(name)
    for meant in known:
        if stem == _stem(meant):
            raise InvalidRequest(f"{place}: {name[:64]!a} is unknown; did you mean {meant!r}?")


def _stem(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("s")
