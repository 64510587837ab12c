"""One sheet of an XLSX workbook, a row at a time."""

import itertools
import re
import sqlite3
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from lmworker.batch.cells import Formatted, text_of
from lmworker.batch.readers.table import HEADER_LINES, Candidate, Record, Wanted, find_header
from lmworker.errors import ConfigError, Error

_IN = f"{{{SHEET_MAIN_NS}}}"
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


class Sheet(ExitStack):
    """With no `name`, it is the first visible sheet that has the wanted columns."""

    def __init__(self, path: Path, wanted: Wanted, name: str | None) -> None:
        super().__init__()
        self._path = path
        with ExitStack() as opened, self._explaining():
            strings = opened.enter_context(closing(_SharedStrings()))
            file = opened.enter_context(path.open("rb"))  # openpyxl would go by its extension
            self._book = _Reader(file, strings).book()
            sheets = self._sheets(name)
            self.titles = [sheet.title for sheet in sheets]
            """Those of the sheets that it could have been."""
            self.names, self.header_line, self._sheet = find_header(self._tops(sheets), wanted)
            self.title: str = self._sheet.title
            self.push(opened.pop_all())

    def __iter__(self) -> Iterator[Record]:
        with self._explaining():
            merges = self._merges()
            merged: dict[int, tuple[Any, int]] = {}  # by column: a value, and its last line
            for line, cells in self._rows(self._sheet):
                if line <= self.header_line or not any(text_of(cell).strip() for cell in cells):
                    continue
                for column, last_line in merges.get(line, ()):
                    merged[column] = (cells[column] if column < len(cells) else None, last_line)
                for column, (value, last_line) in merged.items():
                    if line <= last_line and value is not None:
                        cells += [None] * (column + 1 - len(cells))
                        cells[column] = value
                yield Record(line, cells)

    def _merges(self) -> dict[int, set[tuple[int, int]]]:
        """The cells that are merged downwards, by their first line: each column and last line.

        They are listed after the rows, and a search is far quicker than parsing those twice.
        """
        found = defaultdict(set)
        with self._sheet._get_source() as source:
            text = b""
            while block := source.read(2**20):
                text = text[-200:] + block
                for merge in _MERGE.finditer(text):
                    column, first, _, last = range_boundaries(merge[1].decode())
                    if last > first:
                        found[first].add((column - 1, last))
        return found

    def _sheets(self, name: str | None) -> list[Any]:
        sheets = self._book.worksheets
        if name is None:
            return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        if named := [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]:
            return named
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise ConfigError(f"there is no {name!r}", field="--sheet", hint=f"there is {titles}")

    def _tops(self, sheets: list[Any]) -> Iterator[Candidate]:
        for sheet in sheets:
            for line, cells in itertools.islice(self._rows(sheet), HEADER_LINES):
                yield Candidate(list(map(text_of, cells)), line, sheet)

    def _rows(self, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
        """openpyxl's own iterator trusts the size that a sheet declares, which is often wrong."""
        book = self._book
        with sheet._get_source() as source:
            parser = _Parser(source, sheet._shared_strings, data_only=True, epoch=book.epoch)
            parser.date_formats = book._date_formats
            parser.timedelta_formats = book._timedelta_formats
            for line, found in parser.parse():
                parser.row_dimensions.clear()
                filled = {each["column"]: each for each in found if each["value"] is not None}
                cells: list[Any] = [None] * max(filled, default=0)
                for column, each in filled.items():
                    cells[column - 1] = _value_of(ReadOnlyCell(sheet, **each))
                yield line, cells

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and charts that it skips
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise ConfigError(
                f"{self._path} cannot be read as XLSX ({error})",
                hint="save it as an Excel workbook, with no password",
            ) from None


def _value_of(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    is_plain = cell.number_format == "General"
    return cell.value if is_plain else Formatted(cell.value, cell.number_format)


class _Parser(WorkSheetParser):  # type: ignore[misc]
    def parse_cell(self, element: Any) -> Any:
        """pandas saves a text that starts with = as a formula, which then has no value."""
        cell = super().parse_cell(element)
        formula = element.findtext(FORMULA_TAG)
        if formula and cell["value"] is None and element.get("t") != "str":
            cell["value"] = f"={formula}"
        return cell


class _SharedStrings:
    """Excel keeps all of a workbook's texts in one list. Here that is in a temporary file."""

    def __init__(self) -> None:
        self._texts = sqlite3.connect("")
        self._texts.execute("CREATE TABLE texts (text TEXT)")

    def fill(self, source: Any) -> None:
        events = iterparse(source, events=("start", "end"))
        _, root = next(events)
        for event, element in events:
            if event == "end" and element.tag == f"{_IN}si":
                runs = [*element.findall(f"{_IN}t"), *element.findall(f"{_IN}r/{_IN}t")]
                text = "".join(run.text or "" for run in runs)
                self._texts.execute("INSERT INTO texts VALUES (?)", [text])
                root.clear()

    def __getitem__(self, index: int) -> str:
        found = self._texts.execute("SELECT text FROM texts WHERE rowid = ?", [index + 1])
        return str(found.fetchone()[0])

    def close(self) -> None:
        self._texts.close()


class _Reader(ExcelReader):  # type: ignore[misc]
    def __init__(self, file: Any, strings: _SharedStrings) -> None:
        super().__init__(file, read_only=True, data_only=True, keep_links=False)
        self.shared_strings = strings

    def book(self) -> Any:
        self.read()
        return self.wb

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                self.shared_strings.fill(source)
