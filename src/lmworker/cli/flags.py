"""Flags, made from the declarations of settings and of request fields."""

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click
from pydantic import TypeAdapter
from typing_extensions import is_typeddict

from lmworker.settings import ClientSettings, read_text

Command = TypeVar("Command", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound=ClientSettings)

_CONFIG = click.option("--config", type=Path, metavar="FILE", help="A TOML file of settings.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
model_flag = click.option("--model", help="A model's name, in place of --queue.")


class _Json(click.ParamType):  # type: ignore[type-arg]
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            is_a_file = value.lower().endswith(".json")  # no JSON text ends so
            return json.loads(read_text(Path(value)) if is_a_file else value)
        except (ValueError, RecursionError) as error:
            self.fail(f"not JSON: {error}", param, ctx)


_SCALARS: dict[str, Any] = {"integer": int, "number": float, "string": str}


def settings_flags(kind: type[ClientSettings], own: str = "") -> Callable[[Command], Command]:
    """A flag for each setting, and `--config`. `own` is a start that flags may go without."""
    options = []
    for name, field in kind.model_fields.items():
        short = [f"--{name.removeprefix(own)}"] if own and name.startswith(own) else []
        reads = bool if field.annotation is bool else str  # pydantic reads the value
        options.append(_option(name, field.description, reads, *short, metavar="VALUE"))
    return _all([_CONFIG, *options])


def take_settings(kind: type[Kind], given: dict[str, Any]) -> Kind:
    """The settings, whose flags are removed from `given`."""
    return kind.load({name: given.pop(name) for name in kind.model_fields}, given.pop("config"))


def field_flags(kind: type, names: Iterable[str]) -> Callable[[Command], Command]:
    """A flag for each of these fields of a request."""
    properties = _properties(kind)
    descriptions = _descriptions(kind)
    return _all([_field_option(name, properties[name], descriptions.get(name)) for name in names])


def given_fields(given: dict[str, Any]) -> dict[str, Any]:
    """The request fields whose flags were given."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value is not None and value != ()
    }


@functools.cache
def _properties(kind: type) -> dict[str, dict[str, Any]]:
    return dict(TypeAdapter(kind).json_schema()["properties"])


def _descriptions(kind: type) -> dict[str, str]:
    """Each field's docstring. pydantic does not read those that a TypedDict inherits."""
    found: dict[str, str] = {}
    for base in getattr(kind, "__orig_bases__", ()):
        if is_typeddict(base):
            found |= _descriptions(base)
    for name, schema in _properties(kind).items():
        if "description" in schema:
            found[name] = schema["description"]
    return found


def _field_option(name: str, schema: dict[str, Any], help_text: str | None) -> Any:
    shapes = schema.get("anyOf") or schema.get("oneOf") or [schema]
    listed = [shape["items"]["type"] for shape in shapes if shape.get("type") == "array"]
    if listed and (item := _SCALARS.get(listed[0])):
        return _option(name, f"{help_text or ''} Can be repeated.", item, multiple=True)
    shape = shapes[0].get("type")
    return _option(name, help_text, bool if shape == "boolean" else _SCALARS.get(shape, _Json()))


def _option(name: str, help_text: str | None, kind: Any, *aliases: str, **more: Any) -> Any:
    flag = name.replace("_", "-")
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", name, default=None, help=help_text)
    return click.option(*aliases, f"--{flag}", name, type=kind, help=help_text, **more)


def _all(options: list[Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
