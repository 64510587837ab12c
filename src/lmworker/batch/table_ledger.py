"""The record of what is done, for an output that is a table and so is written only at the end."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmworker.batch.ledger import Ledger, Request
from lmworker.batch.rows import Row
from lmworker.errors import ConfigError, Conflict


class TableLedger(Ledger):
    """A JSON Lines file beside the table.

    A result goes by its request, and not by its row's id or place. So rows can be added, moved and
    changed between runs, and only the new requests are sent.
    """

    def __init__(self, table: Path) -> None:
        self.table = table.resolve()
        path = self.table.with_name(f"{self.table.name}.jsonl")
        if not path.exists():
            self._check_table(is_ours=lambda _: False)
        super().__init__(path)
        self._index.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT)")
        self._index.execute("CREATE TABLE repeats (request TEXT PRIMARY KEY, count INTEGER)")
        self._index.execute("CREATE TABLE entries (id TEXT PRIMARY KEY, start INTEGER)")
        try:
            self._check_table(self._has_written)
        except ConfigError:
            self.close()
            raise

    def id_for(self, row: Row, request: Request) -> str:
        """Rows with the same request are numbered, since each gets an answer of its own."""
        ask = self._index.execute
        key = request.any_length_hash or request.hash
        [count] = ask("SELECT count FROM repeats WHERE request = ?", [key]).fetchone() or [0]
        ask("REPLACE INTO repeats VALUES (?, ?)", [key, count + 1])
        its_id = f"{key}-{count}"
        ask("INSERT INTO rows VALUES (?, ?)", [row.position, its_id])
        return its_id

    def has(self, custom_id: str, request: Request, line: int) -> bool:
        """An answer that is longer than `max_tokens` now allows is asked for again."""
        try:
            return super().has(custom_id, request, line)
        except Conflict:
            return False

    def entry_at(self, position: int) -> dict[str, Any]:
        """A row's line. Call this only from the function that `write_table` is given."""
        query = "SELECT start FROM rows JOIN entries USING (id) WHERE position = ?"
        found = self._index.execute(query, [position]).fetchone()
        if found is None:
            raise ConfigError("the input has changed during the run", hint="run it again")
        self._lines.seek(found[0])
        entry: dict[str, Any] = json.loads(self._lines.readline())
        return entry

    def write_table(self, write: Callable[[Path], None]) -> None:
        """Have `write` make the table under another name, and then put that in its place."""
        draft = self.table.with_name(f".{self.table.name}.draft")
        with self._explaining(), self.path.open("rb") as self._lines:
            start = 0
            for line in self._lines:
                its_id = json.loads(line)["custom_id"]
                self._index.execute("REPLACE INTO entries VALUES (?, ?)", [its_id, start])
                start += len(line)
            try:
                write(draft)
                self._check_table(self._has_written)
                self.write({"custom_id": _mark_of(draft), "request_hash": "", "error": None})
                if self.table.exists():
                    shutil.copymode(self.table, draft)
                with draft.open("rb") as written:
                    os.fsync(written.fileno())
                draft.replace(self.table)
            finally:
                draft.unlink(missing_ok=True)

    def _has_written(self, mark: str) -> bool:
        return bool(self._index.execute("SELECT 1 FROM done WHERE id = ?", [mark]).fetchone())

    def _check_table(self, is_ours: Callable[[str], bool]) -> None:
        if self.table.exists() and not self.table.is_file():
            raise ConfigError(f"{self.table} should be a plain file", field="--output")
        if self.table.exists() and self.table.stat().st_size and not is_ours(_mark_of(self.table)):
            raise ConfigError(
                f"{self.table} is not as a run of this command left it, so it is left as it is",
                field="--output",
                hint="move it away, or give another name",
            )


def _mark_of(table: Path) -> str:
    with table.open("rb") as file:
        return f"table-{hashlib.file_digest(file, 'sha256').hexdigest()}"
