"""The requests in a file of any of the three formats."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmworker.batch.table import FIELDS, Table, plain, value_of
from lmworker.dialects.batches.rows import ENDPOINTS, check_wrapping
from lmworker.errors import ConfigError, Error, InvalidRequest, TooLarge
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.lines import Line, read_lines
from lmworker.settings import ClientSettings

FORMATS = ("jsonl", "csv", "text")
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass
class Row:
    """One request of a batch file. Its `custom_id` defaults to its `position`, counted from 1."""

    line: int
    position: int
    custom_id: str | None
    """None if it may have one that could not be read."""
    fields: dict[str, Any] = field(default_factory=dict)
    url: str | None = None
    """The route, if it is one of OpenAI's lines."""
    columns: dict[str, str] = field(default_factory=dict)
    """The cells that mean nothing to a request."""
    error: Error | None = None


@dataclass(frozen=True)
class Source:
    """A file, and how to read it."""

    path: Path
    longest: int
    format: str | None = None
    encoding: str = "utf-8"
    prompt_column: str = "prompt"
    system: str | None = None
    raw: bool = False
    limits: ClientSettings = field(default_factory=ClientSettings)

    @property
    def kind(self) -> str:
        """One of `FORMATS`."""
        return self.format or _BY_SUFFIX.get(self.path.suffix.lower(), "text")

    def check(self) -> list[str]:
        """Refuse a file that is wrong as a whole, and return what else its user should know."""
        if self.kind == "jsonl" and (self.system or self.raw):
            raise ConfigError("--system and --raw do not apply to JSON Lines, which say it all")
        if self.kind != "csv" and self.prompt_column != "prompt":
            raise ConfigError("--prompt-column applies to CSV", hint="give --format csv")
        first = next((text.strip() for _, text in self._lines() if text.strip()), None)
        if first is None:
            raise ConfigError(f"{self.path} is empty")
        if "\0" in first:
            raise ConfigError(f"{self.path} is not text", hint="save it as CSV or text, in UTF-8")
        if self.kind == "jsonl" and (first.startswith("[") or first == "{"):
            raise ConfigError(f"{self.path} should have one whole JSON object on each line")
        if self.kind == "text" and not self.format and re.fullmatch(r'\{\s*".*\}', first):
            raise ConfigError(
                f"{self.path} looks like JSON Lines", hint="give --format jsonl or text"
            )
        if not any(self):
            raise ConfigError(f"{self.path} has no rows under its header")
        names = self._table().names if self.kind == "csv" else []
        known = {*FIELDS, plain(self.prompt_column), "custom_id", "system"}
        hints = {name: f"Did you mean {name!r}?" for name in known}
        hints |= {name: f"--{name} sets that." for name in ("model", "priority", "expires")}
        hints |= dict.fromkeys(("messages", "metadata"), "A job takes that from JSON Lines.")
        return [
            f"The column {name!r} is only copied to the output. {hints[close]}"
            for name in names
            if plain(name) not in known
            for close in difflib.get_close_matches(plain(name), hints, 1, 0.8)
        ]

    def __iter__(self) -> Iterator[Row]:
        """Yield every row. A bad row comes with its `error` set, and does not stop the others."""
        table = self._table() if self.kind == "csv" else None
        lines = ((line, line.text) for line in self._lines() if line.text.strip())
        records: Iterator[tuple[Line, Any]] = iter(table or lines)
        if table:
            has_ids = any(plain(name) in ("custom_id", "id") for name in table.names)
        else:
            has_ids = self.kind == "jsonl"
        readers: dict[str, Any] = {"jsonl": self._read_json, "csv": self._read_cells}
        read = readers.get(self.kind, self._read_prompt)
        for position, (line, content) in enumerate(records, start=1):
            row = Row(line.number, position, None if has_ids else str(position))
            try:
                self._check_text(line.text)
                if isinstance(content, Error):
                    raise content
                read(row, content)
            except Error as error:
                row.error = error
            yield row

    def _lines(self) -> Iterator[Line]:
        return read_lines(self.path, self.encoding, self.longest)

    def _table(self) -> Table:
        return Table(self._lines(), self.prompt_column, self.longest)

    def _check_text(self, text: str) -> None:
        if len(text) > self.longest:
            raise TooLarge(f"longer than {self.longest} characters (max_request_bytes)")
        if "\0" in text:
            raise InvalidRequest("has a NUL character", hint="remove it, or save the file as UTF-8")
        if not text.isascii() and _NO_TEXT.search(text):
            raise InvalidRequest(
                f"not {self.encoding} text",
                hint="save the file as UTF-8, or give --encoding, such as windows-1252",
            )

    def _read_prompt(self, row: Row, prompt: str, system: str | None = None) -> None:
        system = system or self.system
        if self.raw and system:
            raise InvalidRequest("needs the chat template, which --raw leaves out", field="system")
        opening = [{"role": "system", "content": system}] if system else []
        asked = [*opening, {"role": "user", "content": prompt.strip()}]
        row.fields |= {"prompt": prompt} if self.raw else {"messages": asked}

    def _read_cells(self, row: Row, cells: dict[str, str]) -> None:
        filled = {plain(name): cell for name, cell in cells.items() if cell.strip()}
        prompt = filled.pop(plain(self.prompt_column), None)
        system = filled.pop("system", "")
        own_id = "custom_id" if "custom_id" in map(plain, cells) else "id"
        row.custom_id = filled.pop(own_id, str(row.position)).strip()
        others = filled.keys() - FIELDS
        row.columns = {name: cell.strip() for name, cell in cells.items() if plain(name) in others}
        if prompt is None:
            raise InvalidRequest("is empty", field=self.prompt_column)
        budget = Budget.for_parsing(self.limits)
        row.fields = {
            name: value_of(name, cell, budget) for name, cell in filled.items() if name in FIELDS
        }
        self._read_prompt(row, prompt, system.strip())

    def _read_json(self, row: Row, text: str) -> None:
        try:
            fields = bounded_json.loads(text.strip(), Budget.for_parsing(self.limits))
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"not JSON: {getattr(error, 'msg', error)}") from None
        _read_fields(row, fields)


def _read_fields(row: Row, fields: Any) -> None:
    if not isinstance(fields, dict):
        raise InvalidRequest("should be a JSON object")
    custom_id = fields.pop("custom_id", row.position)
    if type(custom_id) not in (str, int) or custom_id == "" or _NO_TEXT.search(str(custom_id)):
        raise InvalidRequest("should be a text or a whole number", field="custom_id")
    row.custom_id = str(custom_id)
    row.fields = fields
    if "url" not in fields and "body" not in fields:
        return
    url = fields.get("url")
    row.url = url if isinstance(url, str) and url else "none"
    check_wrapping(fields, ENDPOINTS)
    row.fields = fields["body"]
