"""A CSV file as spreadsheets save it."""

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lmworker.batch.readers.table import HEADER_LINES, Candidate, Record, Wanted, find_header
from lmworker.errors import InvalidRequest, TooLarge
from lmworker.protocol.lines import Line

MOST_CELLS = 20_000
"""In one record. A spreadsheet has at most 16,384 columns."""
MOST_LINES = 200_000
"""In one record."""
_ONE_COLUMN = "\x1f"
"""A spreadsheet that would part cells with semicolons leaves a lone column's commas bare."""


class Delimited:
    """A CSV file's records. The header is the first line that names the wanted columns."""

    def __init__(self, lines: Iterator[Line], wanted: Wanted, longest: int) -> None:
        csv.field_size_limit(longest)
        self._lines = lines
        self._again = deque(itertools.islice(lines, HEADER_LINES))
        names, number, delimiter = find_header(self._candidates(), wanted)
        self.header_line = number
        while self._again and self._again[0].number <= number:
            self._again.popleft()
        self.delimiter = delimiter if len(names) > 1 else _ONE_COLUMN
        self.names = _trimmed(names)
        # Files that were joined repeat their header. A lone word is likelier to be a row.
        self._skips_headers = len(self.names) > 1 or not wanted.are_for_a_template

    def __iter__(self) -> Iterator[Record]:
        """A record that cannot be parsed has its first line as its one cell."""
        while True:
            taken: list[Line] = []
            options: dict[str, Any] = {"skipinitialspace": True, "strict": True}
            try:
                cells = next(csv.reader(self._feed(taken), delimiter=self.delimiter, **options))
            except StopIteration:
                return
            except TooLarge as error:
                self._again.extendleft(reversed(taken[1:]))
                yield Record(taken[0].number, [taken[0].text], error)
                continue
            except csv.Error as error:
                self._again.extendleft(reversed(taken[1:]))  # those may be sound rows
                cause = f"a quote is not closed, or not doubled ({error})"
                if len(taken) > 1:
                    cause += "; the lines after it count as rows"
                yield Record(taken[0].number, [taken[0].text], InvalidRequest(cause))
                continue
            cells = _trimmed(cells)
            if len(cells) > len(self.names):
                cause = f"{len(cells)} cells under {len(self.names)} columns"
                fault = InvalidRequest(cause, hint=f"quote a cell that has {self.delimiter!r}")
                yield Record(taken[0].number, cells, fault)
            elif cells and not (self._skips_headers and list(map(str.strip, cells)) == self.names):
                yield Record(taken[0].number, list(cells))

    def _candidates(self) -> Iterator[Candidate]:
        for line, delimiter in itertools.product(list(self._again), ",;\t|"):
            if line.text.count(delimiter) <= MOST_CELLS:
                with suppress(csv.Error):
                    reader = csv.reader([line.text], delimiter=delimiter, skipinitialspace=True)
                    yield Candidate(next(reader), line.number, delimiter)

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        """The reader would build any number of cells in one call, so they are counted first."""
        cells = 0
        while line := (self._again.popleft() if self._again else next(self._lines, None)):
            taken.append(line)
            if len(taken) > MOST_LINES:
                raise csv.Error(f"the row has more than {MOST_LINES} lines")
            if self.delimiter in line.text:
                cells += self._count_delimiters(line.text, in_quotes=len(taken) > 1)
            if cells > MOST_CELLS:
                raise TooLarge(f"the row has more than {MOST_CELLS} cells")
            yield line.text + "\n"

    def _count_delimiters(self, text: str, in_quotes: bool) -> int:
        """Count a line's delimiters outside quotes, stopping just past `MOST_CELLS`."""
        if in_quotes:
            if '"' not in text:
                return 0
            text = '"' + text
        cell = _cell_pattern(self.delimiter)
        count = position = 0
        while count <= MOST_CELLS and (found := cell.match(text, position)):
            count += 1
            position = found.end()
        return count


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """One cell, quoted or not, and the delimiter after it."""
    mark = re.escape(delimiter)
    return re.compile(rf' *+(?:"[^"]*+(?:""[^"]*+)*+"|(?!")[^{mark}]*+){mark}')


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
