"""Checks a batch's input file as a whole. What is wrong inside a body fails only that row."""

import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from lmworker.dialects.batches.rows import check_wrapping
from lmworker.dialects.fields import Json
from lmworker.errors import Error, InvalidRequest, TooLarge
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.lines import Line, split_lines
from lmworker.settings import GatewaySettings

_MOST_ERRORS = 100
_LONGEST_ID = 512
_MOST_MODELS = 64
_LONGEST_MODEL = 1024
_DEEPEST = 200
"""A worker must be able to parse a row, even to say that it is past `max_nesting`."""


class InputFile:
    """Read `rows` to their end, and then see whether there are `errors`."""

    def __init__(self, blocks: Iterator[bytes], endpoint: str, limits: GatewaySettings) -> None:
        self.errors: list[Json] = []
        self.rows_by_model = Counter[str]()
        self.model: str | None = None
        """The one that every row names, if they all name the same."""
        self._lines = split_lines(blocks, "utf-8", limits.max_request_bytes)
        self._endpoint = endpoint
        self._limits = limits
        self._count = 0

    def rows(self) -> Iterator[str]:
        """Yield the text of each row, until the first fault."""
        # With no name, SQLite keeps a few megabytes in memory and the rest in a temporary file.
        with closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER)")
            for line in self._filled_lines():
                try:
                    self._check(line, seen)
                except Error as error:
                    self._note(error.code, error.message, line.number, error.field)
                if len(self.errors) >= _MOST_ERRORS:
                    return
                if not self.errors:
                    yield line.text.strip()
        if not (self._count or self.errors):
            self._note("empty_file", "the file has no rows")

    def _filled_lines(self) -> Iterator[Line]:
        most = self._limits.max_batch_rows
        try:
            for line in self._lines:
                if line.text.strip():
                    self._count += 1
                    if self._count > most:
                        self._note("too_large", f"more than {most} rows (max_batch_rows)")
                        return
                    yield line
        except UnicodeDecodeError as error:
            self._note("invalid_request", f"the file is not {error.encoding}; save it as UTF-8")

    def _check(self, line: Line, seen: sqlite3.Connection) -> None:
        row = self._parse(line.text)
        custom_id = row.get("custom_id")
        if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= _LONGEST_ID:
            raise InvalidRequest(
                f"should be a text of 1 to {_LONGEST_ID} characters", field="custom_id"
            )
        key = ascii(str(custom_id))
        if earlier := seen.execute("SELECT line FROM ids WHERE id = ?", [key]).fetchone():
            raise InvalidRequest(f"{key[:66]} is on line {earlier[0]} too", field="custom_id")
        seen.execute("INSERT INTO ids VALUES (?, ?)", [key, line.number])
        check_wrapping(row, (self._endpoint,))

        model = row["body"].get("model")
        is_name = isinstance(model, str) and model.isprintable() and len(model) <= _LONGEST_MODEL
        self.model = model if is_name and (self._count == 1 or model == self.model) else None
        if is_name and (model in self.rows_by_model or len(self.rows_by_model) < _MOST_MODELS):
            self.rows_by_model[model] += 1

    def _parse(self, text: str) -> Json:
        limits = self._limits
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InvalidRequest("not UTF-8 text", hint="save the file as UTF-8") from None
        if size > limits.max_request_bytes:
            raise TooLarge(f"longer than {limits.max_request_bytes} bytes (max_request_bytes)")
        hint = "each line should be one whole JSON object, in UTF-8"
        try:
            row = bounded_json.loads(text.strip(), Budget.for_parsing(limits))
            if text.count("[") + text.count("{") > _DEEPEST:
                bounded_json.count(row, Budget(sys.maxsize, sys.maxsize, _DEEPEST))
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"not JSON: {getattr(error, 'msg', error)}", hint=hint) from None
        if not isinstance(row, dict):
            raise InvalidRequest("not a JSON object", hint=hint)
        return row

    def _note(
        self, code: str, message: str, line: int | None = None, param: str | None = None
    ) -> None:
        self.errors.append({"code": code, "line": line, "message": message, "param": param})
