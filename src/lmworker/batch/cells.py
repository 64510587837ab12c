"""What a table's cell says as text, and what it means in the column of a request's field."""

import base64
import functools
import json
import math
import re
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from lmworker.errors import InvalidRequest
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.requests import EmbedTaskFields, EnqueueFields, RerankFields

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ID_PART = r'"[^";]*"|\\[^;]|[-0 ()/]'
_ID_FORMAT = re.compile(rf"(?:{_ID_PART})+(?:;.*)?")
"""Zeros and fixed text, as in 00000\\-0000 or "INV-"0000."""
_OPENAIS_COUNTS = ("max_completion_tokens", "max_output_tokens", "n", "top_logprobs")


class Formatted(NamedTuple):
    """A spreadsheet's number or date, with the format that it is shown in."""

    value: Any
    number_format: str

    @property
    def is_padded(self) -> bool:
        """Whether it is a whole number with leading zeros, such as a postcode."""
        if type(self.value) is not int or self.value < 0:
            return False
        return bool(_ID_FORMAT.fullmatch(self.number_format)) and self._parts.count("0") > 1

    def padded(self) -> str:
        """Such a number as its format shows it."""
        places = self._parts.count("0")
        digits = str(self.value).zfill(places)
        first = len(digits) - places + 1  # the first place takes any digits that are left over
        rest = iter([digits[:first], *digits[first:]])
        parts = (next(rest) if p == "0" else p.removeprefix("\\").strip('"') for p in self._parts)
        return "".join(parts)

    @property
    def _parts(self) -> list[str]:
        return re.findall(_ID_PART, self.number_format.partition(";")[0])


def plain(name: str) -> str:
    """A column's name as a field is spelt: `Max Tokens` gives `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def text_of(cell: Any) -> str:
    """A cell as a prompt or a CSV file has it. Dates are in ISO 8601."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case Formatted():
            return _as_shown(cell)
        case float() if math.isnan(cell):  # pandas's missing value
            return ""
        case Decimal():
            return f"{cell:f}"
        case float() if cell.is_integer() and abs(cell) < 1e15:
            return str(int(cell))
        case datetime():
            return cell.isoformat(" ")
        case date() | time():
            return cell.isoformat()
        case bytes():
            return base64.b64encode(cell).decode()
        case bool() | list() | dict():
            return json.dumps(cell, ensure_ascii=False, default=text_of)
    return str(cell)


def _as_shown(cell: Formatted) -> str:
    value = cell.value
    if cell.is_padded:
        return cell.padded()
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format:
        return text_of(value.date())
    if type(value) in (int, float) and cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    return text_of(value)


def value_of(field: str, cell: str, budget: Budget) -> Any:
    """What a cell means in the column of a request's field."""
    kinds = _kinds(field)
    word = cell.strip()
    if "string" in kinds and not (len(kinds) > 1 and word.startswith(('["', '{"'))):
        return cell
    if "boolean" in kinds:
        return _TRUTHS.get(word.lower(), word)
    if kinds & {"integer", "number"}:
        marks = "[.,]" if "integer" in kinds else ","
        if re.fullmatch(rf"-?[1-9][0-9]{{0,2}}{marks}[0-9]{{3}}", word):
            raise InvalidRequest(
                f"{word} may be thousands or a fraction", field=field, hint="write it plainly"
            )
        with suppress(ValueError):
            return int(word)
        with suppress(ValueError):
            return _whole_if_exact(float(word.replace(",", ".")))
    try:
        return bounded_json.loads(word, budget)
    except (ValueError, RecursionError):
        expected = "a number" if kinds & {"integer", "number"} else "JSON"
        raise InvalidRequest(f"{word[:64]!a} is not {expected}", field=field) from None


def with_numbers_mended(fields: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """A JSON row's fields. pandas writes 20 as 20.0, and a converter from CSV as "20"."""
    mended = dict(fields)
    for name in fields.keys() & _schemas().keys():
        kinds = _kinds(name)
        value = fields[name]
        if isinstance(value, str) and kinds & {"integer", "number", "boolean"}:
            mended[name] = value_of(name, value, budget)
        elif isinstance(value, float) and "integer" in kinds:
            mended[name] = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return mended


def _whole_if_exact(number: float) -> int | float:
    """A spreadsheet shows a long number rounded, as 1.23457E+11."""
    return int(number) if number.is_integer() and abs(number) < 1e6 else number


@functools.cache
def _schemas() -> dict[str, Any]:
    schemas: dict[str, Any] = {name: {"type": "integer"} for name in _OPENAIS_COUNTS}
    for kind in (RerankFields, EmbedTaskFields, EnqueueFields):
        schemas |= TypeAdapter(kind).json_schema()["properties"]
    return schemas


@functools.cache
def _kinds(field: str) -> set[str]:
    schema = _schemas()[field]
    return {shape.get("type") for shape in schema.get("anyOf") or schema.get("oneOf") or [schema]}
