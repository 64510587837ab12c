"""The input's table, with each row's answer in further columns."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lmworker.batch.cells import plain
from lmworker.batch.rows import Source
from lmworker.batch.table_ledger import TableLedger

_LAST_COLUMNS = (
    *("answer", "reasoning", "tool_calls", "logprobs", "embedding", "results", "response"),
    *("finish_reason", "error"),
)
_MOST_PROPERTIES = 1000
CUT_OFF = "cut off before its JSON ended; raise --max-tokens"


@dataclass(frozen=True)
class _Property:
    """The key of a column that a schema gives, which may have any name."""

    name: str


class Answered:
    """Its rows are in the input's order, and can be iterated many times."""

    def __init__(self, source: Source, ledger: TableLedger, schema: dict[str, Any] | None) -> None:
        self.source = source
        self._ledger = ledger
        declared = (schema or {}).get("properties")
        found: dict[Any, None] = dict.fromkeys(map(_Property, declared or ()))
        with source.table() as table:
            self.input_names = list(table.names)
            self.delimiter: str | None = getattr(table, "delimiter", None)
            for position, record in enumerate(table, start=1):
                self.input_names += [""] * (len(record.cells) - len(self.input_names))
                found |= dict.fromkeys(_answer_cells(ledger.entry_at(position)))
        properties = [key for key in found if isinstance(key, _Property)][:_MOST_PROPERTIES]
        self._keys: list[Any] = [*properties, *(key for key in _LAST_COLUMNS if key in found)]
        self.names = list(self.input_names)
        self.vector_column: int | None = None
        for key in self._keys:
            if key == "embedding":
                self.vector_column = len(self.names)
            name = key.name if isinstance(key, _Property) else key
            while plain(name) in map(plain, self.names):
                name += "_answer" if isinstance(key, _Property) else "_2"
            self.names.append(name)

    def __iter__(self) -> Iterator[list[Any]]:
        """Each row has a cell for each name. The last is its error."""
        with self.source.table() as table:
            for position, record in enumerate(table, start=1):
                answer = _answer_cells(self._ledger.entry_at(position))
                blanks = [None] * (len(self.input_names) - len(record.cells))
                yield [*record.cells, *blanks, *map(answer.get, self._keys)]


def _answer_cells(entry: dict[str, Any]) -> dict[Any, Any]:
    if error := entry["error"]:
        return {"error": f"{error['code']}: {error['message']}"}
    if "result" not in entry:
        return {"response": entry["response"]["body"], "error": None}
    result = entry["result"]
    cells: dict[Any, Any] = {name: result[name] for name in _LAST_COLUMNS if name in result}
    cells["error"] = CUT_OFF if entry.get("is_cut_off") else None
    if vectors := result.get("embeddings"):
        cells["embedding"] = vectors[0] if len(vectors) == 1 else vectors
    if "text" in result:
        cells["answer"] = result["text"]
        if entry.get("has_schema"):
            with suppress(ValueError, RecursionError):  # it is cut off
                value = json.loads(result["text"])
                if isinstance(value, dict):
                    cells |= {_Property(name): each for name, each in value.items()}
                elif isinstance(value, str):
                    cells["answer"] = value
    return cells
