"""XLSX, a row at a time."""

import math
import re
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from lmworker.batch.answers import Answered
from lmworker.batch.cells import Formatted, text_of

MOST_ROWS = 2**20 - 1
"""Under the header."""
_LONGEST_CELL = 32_767
_LARGEST_EXACT = 10**15
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CUT = f"a cell was cut to Excel's {_LONGEST_CELL:,} characters; Parquet and CSV keep it whole"


def write(path: Path, table: Answered) -> None:
    """A text is always a text cell, so one that starts with = is no formula."""
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    sheet.append([_cell(sheet, name) for name in table.names])
    for values in table:
        cells = [_cell(sheet, value) for value in values]
        if any(
            len(cell.value) >= _LONGEST_CELL for cell in cells if cell and cell.data_type == "s"
        ):
            cells[-1] = _cell(sheet, "; ".join(filter(None, [values[-1], _CUT])))
        sheet.append(cells)
    book.save(path)


def _cell(sheet: Any, value: Any) -> Any:
    if value is None or value == "":
        return None
    if isinstance(value, Formatted):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
    elif _fits_a_typed_cell(value):
        cell = WriteOnlyCell(sheet, value)
    else:
        text = text_of(value).encode(errors="backslashreplace").decode()
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        cell.data_type = "s"
        if text.startswith(("=", "+", "-", "@")):
            cell.quotePrefix = True  # it stays text even if someone edits it
    return cell


def _fits_a_typed_cell(value: Any) -> bool:
    """Excel has 15 digits, no time zones, and no date before 1900."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return abs(value) < _LARGEST_EXACT
    if isinstance(value, datetime | time) and value.tzinfo:
        return False
    return value.year >= 1900 if isinstance(value, date) else isinstance(value, time | timedelta)
