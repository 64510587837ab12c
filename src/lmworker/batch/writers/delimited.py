"""CSV, in UTF-8."""

import codecs
import csv
import re
from pathlib import Path
from typing import Any

from lmworker.batch.answers import Answered
from lmworker.batch.cells import text_of

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-][0-9 .,()/%-]*(?:[eE][+-]?[0-9]+)?")
"""Or a telephone number. It can call no function."""
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def write(path: Path, table: Answered, is_tabbed: bool = False) -> None:
    """It has the input's delimiter, and a byte-order mark if the input seems to be Excel's."""
    source = table.source
    with source.path.open("rb") as file:
        has_mark = file.read(3).startswith(_MARKS)
    is_for_excel = has_mark or source.kind == "xlsx" or source.encoding != "utf-8"
    delimiter = "\t" if is_tabbed else table.delimiter if table.delimiter in (";", "|") else ","
    encoding = "utf-8-sig" if is_for_excel else "utf-8"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as out:
        writer = csv.writer(out, delimiter=delimiter)
        writer.writerow(map(_as_text, table.names))
        writer.writerows(map(_as_text, cells) for cells in table)


def _as_text(cell: Any) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless it starts with an apostrophe."""
    text = text_of(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
