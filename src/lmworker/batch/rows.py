"""The requests in a file of any format."""

import difflib
import functools
import importlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmworker.batch.cells import plain, text_of, value_of, with_numbers_mended
from lmworker.batch.readers.delimited import MOST_CELLS, Delimited
from lmworker.batch.readers.json_rows import is_own_key, json_rows
from lmworker.batch.readers.table import Candidate, Record, Table, Wanted, find_header
from lmworker.batch.template import Template
from lmworker.dialects.batches.rows import ENDPOINTS, check_wrapping, task_of
from lmworker.errors import ConfigError, Error, InvalidRequest, TooLarge
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.lines import Line, read_lines
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import EMBED, GENERATE, RERANK, Task
from lmworker.settings import ClientSettings

FORMATS = ("jsonl", "csv", "xlsx", "parquet", "text")
TABLES = {".csv": "csv", ".tsv": "csv", ".xlsx": "xlsx", ".parquet": "parquet"}
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".xlsm": "xlsx", **TABLES}
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_NEVER_FIELDS = {"prompt", "messages", "input", "metadata", "tenant", "webhook_url", "adapter"}
"""Such a column is the user's own data. It does not say who pays for a row, or whom to call."""
_WRAPPING = ("method", "url", "body")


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
    columns: dict[str, Any] = field(default_factory=dict)
    """The cells that mean nothing to a request."""
    error: Error | None = None
    task: Task[Reply] = GENERATE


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
    template: Template | None = None
    sheet: str | None = None
    task: Task[Reply] = GENERATE
    """What is done with a table's or a text file's prompts."""

    @property
    def kind(self) -> str:
        """One of `FORMATS`."""
        return self.format or _BY_SUFFIX.get(self.path.suffix.lower(), "text")

    def check(self) -> list[str]:
        """Refuse a file that is wrong as a whole, and return what else its user should know."""
        self._check_flags()
        if self.kind not in ("xlsx", "parquet"):
            self._check_first_line()
        if not any(self):
            raise ConfigError(f"{self.path} has no rows")
        if self.kind in ("text", "jsonl"):
            return []
        with self.table() as table:
            notes = [] if self.template else self._notes_on(table.names)
            if (line := getattr(table, "header_line", 1)) > 1:
                notes.append(f"The header is on line {line}. The lines before it are left out.")
            if len(getattr(table, "titles", ())) > 1:
                title = table.title  # type: ignore[attr-defined]
                notes.append(f"Reading the sheet {title!r}. --sheet chooses another.")
        return notes

    def __iter__(self) -> Iterator[Row]:
        """Yield every row. A bad row comes with its `error` set, and does not stop the others."""
        if self.kind == "jsonl" and not self.template:
            for position, line in enumerate(self._json_rows(), start=1):
                row = Row(line.number, position, None)
                with _noting_faults(row):
                    self._read_json(row, self._object_in(line))
                yield row
            return
        with self.table() as table:
            has_ids = any(plain(name) in ("custom_id", "id") for name in table.names)
            for position, record in enumerate(table, start=1):
                own_id = None if has_ids else str(position)
                row = Row(record.line, position, own_id, task=self.task)
                with _noting_faults(row):
                    self._read_record(row, table.names, record)
                yield row

    @contextmanager
    def table(self) -> Iterator[Table]:
        """The file as a table, with a record for each row."""
        wanted = (
            Wanted(self.template.columns, True) if self.template else Wanted([self.prompt_column])
        )
        with ExitStack() as opened:
            match self.kind:
                case "xlsx":
                    sheet = with_tables_extra("readers.sheet").Sheet(self.path, wanted, self.sheet)
                    yield opened.enter_context(sheet)
                case "parquet":
                    yield with_tables_extra("readers.parquet").Parquet(self.path, wanted)
                case "csv":
                    yield Delimited(self._lines(), wanted, self.longest)
                case "jsonl":
                    yield _Made(self._json_keys, self._json_records())
                case _:
                    lines = (line for line in self._lines() if line.text.strip())
                    names = find_header([Candidate(["prompt"])], wanted).names
                    yield _Made(names, (Record(number, [text]) for number, text in lines))

    def _check_flags(self) -> None:
        is_json = self.kind == "jsonl" and not self.template
        if (self.system or self.raw) and (is_json or self.task is not GENERATE):
            what = "JSON Lines, which say it all" if is_json else f"--task {self.task.name}"
            raise ConfigError(f"--system and --raw do not apply to {what}")
        if self.template and self.prompt_column != "prompt":
            raise ConfigError("--template and --prompt-column: give one, not both")
        if self.template and self.raw:
            raise ConfigError("--template needs the chat template, which keeps a cell's text text")
        if self.kind in ("jsonl", "text") and self.prompt_column != "prompt":
            raise ConfigError("--prompt-column applies to a table", hint="give --format csv")
        if self.sheet is not None and self.kind != "xlsx":
            raise ConfigError("--sheet applies to XLSX")

    def _check_first_line(self) -> None:
        first = next((text.strip() for _, text in self._lines() if text.strip()), None)
        if first is None:
            raise ConfigError(f"{self.path} is empty")
        if "\0" in first:
            raise ConfigError(f"{self.path} is not text", hint="save it as XLSX, or CSV in UTF-8")
        if self.kind == "text" and not self.format and re.fullmatch(r'\{\s*".*\}', first):
            raise ConfigError(
                f"{self.path} looks like JSON Lines", hint="give --format jsonl or text"
            )

    def _notes_on(self, names: list[str]) -> list[str]:
        known = {*self._fields, plain(self.prompt_column), "custom_id", "system"}
        hints = {name: f"Did you mean {name!r}?" for name in known}
        hints |= {name: f"--{name} sets that." for name in ("model", "priority", "expires")}
        hints |= dict.fromkeys(("messages", "metadata"), "A job takes that from JSON Lines.")
        return [
            f"The column {name!r} is only copied to the output. {hints[close]}"
            for name in names
            if plain(name) not in known
            for close in difflib.get_close_matches(plain(name), hints, 1, 0.8)
        ]

    @functools.cached_property
    def _fields(self) -> set[str]:
        """The columns that set a field. With a template, every column is data."""
        return set() if self.template else self.task.request.__annotations__.keys() - _NEVER_FIELDS

    def _lines(self) -> Iterator[Line]:
        return read_lines(self.path, self.encoding, self.longest)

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

    # Tables -----------------------------------------------------------------------------------

    def _read_record(self, row: Row, names: list[str], record: Record) -> None:
        texts = list(map(text_of, record.cells))
        self._check_text("".join(texts))
        if record.error:
            raise record.error
        cells = {name: text for name, text in zip(names, texts, strict=False) if name}
        filled = {plain(name): text for name, text in cells.items() if text.strip()}
        own_id = "custom_id" if "custom_id" in map(plain, names) else "id"
        row.custom_id = filled.get(own_id, str(row.position)).strip()
        used = {own_id, *self._fields}
        if not self.template:
            used |= {plain(self.prompt_column), "system"}
        others = filled.keys() - used
        row.columns = {name: text.strip() for name, text in cells.items() if plain(name) in others}

        if self.template:
            if filled.keys().isdisjoint(map(plain, self.template.columns)):
                raise InvalidRequest("all the template's columns are empty")
            self._read_prompt(row, self.template.fill(filled), self.system)
            return
        prompt = filled.pop(plain(self.prompt_column), None)
        if prompt is None:
            raise InvalidRequest("is empty", field=self.prompt_column)
        budget = Budget.for_parsing(self.limits)
        for name in filled.keys() & self._fields:
            row.fields[name] = value_of(name, filled[name], budget)
        self._read_prompt(row, prompt, filled.get("system", "").strip() or self.system)

    def _read_prompt(self, row: Row, prompt: str, system: str | None) -> None:
        if system and (self.raw or self.task is EMBED):
            raise InvalidRequest("needs the chat template, which is not used", field="system")
        if self.task is EMBED:
            row.fields["input"] = prompt.strip()
        elif self.raw:
            row.fields["prompt"] = prompt
        else:
            opening = [{"role": "system", "content": system}] if system else []
            row.fields["messages"] = [*opening, {"role": "user", "content": prompt.strip()}]

    # JSON -------------------------------------------------------------------------------------

    def _json_rows(self) -> Iterator[Line]:
        return json_rows(self.path, self.encoding, self.longest)

    def _object_in(self, line: Line) -> dict[str, Any]:
        self._check_text(line.text)
        try:
            found = bounded_json.loads(line.text.strip(), Budget.for_parsing(self.limits))
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(found, dict):
            raise InvalidRequest("should be a JSON object")
        return found

    def _json_objects(self) -> Iterator[tuple[int, dict[str, Any], Error | None]]:
        for line in self._json_rows():
            try:
                found = self._object_in(line)
            except Error as error:
                yield line.number, {}, error
            else:
                yield line.number, found, None

    @functools.cached_property
    def _json_keys(self) -> list[str]:
        keys: dict[str, None] = {}
        for _, found, _ in self._json_objects():
            keys |= dict.fromkeys(found)
            if len(keys) > MOST_CELLS:
                raise ConfigError(f"the rows of {self.path} have over {MOST_CELLS} different keys")
        if self.template:
            find_header([Candidate(list(keys))], Wanted(self.template.columns, True))
        return list(keys)

    def _json_records(self) -> Iterator[Record]:
        for number, found, error in self._json_objects():
            yield Record(number, [found.get(key) for key in self._json_keys], error)

    def _read_json(self, row: Row, given: dict[str, Any]) -> None:
        custom_id = given.pop("custom_id", row.position)
        if type(custom_id) is float and custom_id.is_integer():
            custom_id = int(custom_id)
        if type(custom_id) not in (str, int) or custom_id == "" or _NO_TEXT.search(str(custom_id)):
            raise InvalidRequest("should be a text or a whole number", field="custom_id")
        row.custom_id = str(custom_id)

        has_prompt = any(name in given for name in ("prompt", "messages", "input", "documents"))
        is_wrapped = not has_prompt and ("url" in given or "body" in given)
        row.task = task_of(str(given.get("url"))) if is_wrapped else _task_for(given)
        if self.task is EMBED and row.task is not EMBED:
            raise InvalidRequest("--task embed needs it", field="input", hint="or give --template")
        for key in [key for key in given if is_own_key(key, row.task)]:
            if not (is_wrapped and key in _WRAPPING):
                row.columns[key] = given.pop(key)
        row.fields = given
        if is_wrapped:
            url = given.get("url")
            row.url = url if isinstance(url, str) and url else "none"
            check_wrapping(given, ENDPOINTS)
            row.fields = given["body"]
        row.fields = with_numbers_mended(row.fields, Budget.for_parsing(self.limits))


@dataclass
class _Made:
    """A file that is no table, seen as one."""

    names: list[str]
    records: Iterator[Record]

    def __iter__(self) -> Iterator[Record]:
        return self.records


def with_tables_extra(module: str) -> Any:
    """One of this package's modules that needs openpyxl or pyarrow."""
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except ModuleNotFoundError as error:
        hint = 'pip install "lmworker[tables]"'
        raise ConfigError(f"XLSX and Parquet need {error.name}", hint=hint) from None


def _task_for(given: dict[str, Any]) -> Task[Reply]:
    if "prompt" in given or "messages" in given:
        return GENERATE
    return RERANK if "documents" in given else EMBED if "input" in given else GENERATE


@contextmanager
def _noting_faults(row: Row) -> Iterator[None]:
    try:
        yield
    except Error as error:
        row.error = error
