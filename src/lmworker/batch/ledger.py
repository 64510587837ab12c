"""The output file, which is also the record of what is done."""

import fcntl
import json
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lmworker.batch.rows import Row
from lmworker.errors import ConfigError, Conflict, InvalidRequest
from lmworker.protocol.lines import read_lines

FORMAT = 1
_OPENING = '{"v": '
_OTHER_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Request(NamedTuple):
    """What a row asks for. JSON that is whole is the same answer under any higher `max_tokens`."""

    hash: str
    any_length_hash: str | None = None
    """Without `max_tokens`, if it has a schema."""
    max_tokens: Any = None

    def is_answered_by(self, its_hash: str, tokens: int | None) -> bool:
        """Whether an earlier result serves. `tokens` is None if that has only its exact hash."""
        if tokens is None:
            return its_hash == self.hash
        is_too_long = isinstance(self.max_tokens, int) and tokens > self.max_tokens
        return its_hash == self.any_length_hash and not is_too_long


class Ledger(ExitStack):
    """A batch's output file. Opening it keeps the results, and drops errors and cut-off JSON."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path.resolve()
        # With no name, SQLite keeps a few megabytes in memory and the rest in a temporary file.
        self._index = self.enter_context(closing(sqlite3.connect("")))
        self._index.execute("CREATE TABLE done (id TEXT PRIMARY KEY, request TEXT, tokens INTEGER)")
        self._index.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, line INTEGER)")
        try:
            with self._explaining():
                self._open()
        except BaseException:
            self.close()
            raise

    def id_for(self, row: Row, request: Request) -> str | None:
        """The id under which a row's result is kept."""
        return row.custom_id

    def has(self, custom_id: str, request: Request, line: int) -> bool:
        """Whether a row has its result. Raises if another row or request has its id."""
        ask = self._index.execute
        if earlier := ask("SELECT line FROM seen WHERE id = ?", [custom_id]).fetchone():
            raise InvalidRequest(
                f"{custom_id[:64]!r} is on line {earlier[0]} too", field="custom_id"
            )
        ask("INSERT INTO seen VALUES (?, ?)", [custom_id, line])
        done = ask("SELECT request, tokens FROM done WHERE id = ?", [custom_id]).fetchone()
        if done and not request.is_answered_by(*done):
            raise Conflict(
                f"the output has a result for {custom_id[:64]!r} from another request",
                field="custom_id",
                hint="delete that line, or give another --output",
            )
        return bool(done)

    def write(self, entry: dict[str, Any]) -> None:
        """Add a line, at once."""
        text = json.dumps({"v": FORMAT, **entry}, ensure_ascii=False)
        with self._explaining():
            self._file.write(text.translate(_OTHER_BREAKS) + "\n")
            self._file.flush()

    def _open(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise ConfigError(f"{self.path} should be a plain file", field="--output")
        self._file = self._locked(self.path)
        if not self.path.stat().st_size:
            return
        draft = self.path.with_name(f".{self.path.name}.draft")
        try:
            draft.unlink(missing_ok=True)
            self._file = self._locked(draft)
            shutil.copymode(self.path, draft)
            self._file.writelines(self._results())
            self._file.flush()
            os.fsync(self._file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _results(self) -> Iterator[str]:
        for number, text in read_lines(self.path, "utf-8", sys.maxsize - 1):
            try:
                entry = json.loads(text)
            except ValueError:
                if text.startswith(_OPENING) or _OPENING.startswith(text.strip()):
                    continue  # a kill cut it short
                entry = None
            match entry:
                case {"v": int(version)} if version > FORMAT:
                    raise ConfigError(
                        f"{self.path} is from a later release of lmworker", field="--output"
                    )
                case {"v": int(), "custom_id": key, "request_hash": request, "error": error}:
                    if not (error or entry.get("is_cut_off")):
                        tokens = None
                        if "any_length_hash" in entry:
                            request = entry["any_length_hash"]
                            tokens = entry["result"]["generation_tokens"]
                        values = [key, request, tokens]
                        self._index.execute("REPLACE INTO done VALUES (?, ?, ?)", values)
                        yield text + "\n"
                case _:
                    raise ConfigError(
                        f"line {number} of {self.path} is not one of lmworker's results, so the "
                        "file is left as it is",
                        field="--output",
                    )

    def _locked(self, path: Path) -> TextIO:
        file = self.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise ConfigError(f"another run is writing to {self.path}", field="--output") from None
        except OSError as error:
            raise ConfigError(
                f"cannot write {self.path}: {error.strerror}", field="--output"
            ) from None
