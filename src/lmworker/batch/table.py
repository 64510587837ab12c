"""A CSV file as spreadsheets save it: which cells it has, and what they mean."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from lmworker.errors import ConfigError, Error, InvalidRequest, TooLarge
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.lines import Line
from lmworker.protocol.requests import GenerateFields

_OWN_DATA = {"tenant", "webhook_url"}
"""Such a column is the user's own data. It does not say who pays for a row, or whom to call."""
FIELDS = GenerateFields.__annotations__.keys() - {"prompt", "messages", "metadata", *_OWN_DATA}
_HEADER_LINES = 20
MOST_CELLS = 20_000
"""In one record. A spreadsheet has at most 16,384 columns."""
MOST_LINES = 200_000
"""In one record."""
_ONE_COLUMN = "\x1f"
"""A spreadsheet that would part cells with semicolons leaves a lone column's commas bare."""
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def plain(name: str) -> str:
    """A column's name as a field is spelt: `Max Tokens` gives `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class Table:
    """A CSV file's records. The header is the first line that names the prompt's column."""

    def __init__(self, lines: Iterator[Line], prompt_column: str, longest: int) -> None:
        csv.field_size_limit(longest)
        self._lines = lines
        self._again = deque[Line]()
        for line, delimiter in itertools.product(self._opening(), ",;\t|"):
            if line.text.count(delimiter) > MOST_CELLS:
                continue
            with suppress(csv.Error):
                names = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
                if plain(prompt_column) in map(plain, names):
                    break
        else:
            raise ConfigError(
                f"no column is named {prompt_column!r} in the first {_HEADER_LINES} lines",
                hint="add a header, or give --prompt-column",
            )
        while self._again and self._again[0].number <= line.number:
            self._again.popleft()
        self._delimiter = delimiter if len(names) > 1 else _ONE_COLUMN
        self.names = _trimmed([name.strip() for name in names])
        for name, count in Counter(map(plain, self.names)).items():
            if name and count > 1:
                raise ConfigError(f"line {line.number}: two columns are named {name!r}")

    def __iter__(self) -> Iterator[tuple[Line, dict[str, str] | Error]]:
        """Each record as it was written, and its cells by their columns' names."""
        while True:
            taken: list[Line] = []
            options: dict[str, Any] = {"skipinitialspace": True, "strict": True}
            try:
                cells = next(csv.reader(self._feed(taken), delimiter=self._delimiter, **options))
            except StopIteration:
                return
            except TooLarge as error:
                self._again.extendleft(reversed(taken[1:]))
                yield taken[0], error
                continue
            except csv.Error as error:
                self._again.extendleft(reversed(taken[1:]))  # those may be sound rows
                cause = f"a quote is not closed, or not doubled ({error})"
                if len(taken) > 1:
                    cause += "; the lines after it count as rows"
                yield taken[0], InvalidRequest(cause)
                continue
            record = Line(taken[0].number, "\n".join(t for _, t in taken))
            cells = _trimmed(cells)
            if len(cells) > len(self.names):
                cause = f"{len(cells)} cells under {len(self.names)} columns"
                yield (
                    record,
                    InvalidRequest(cause, hint=f"quote a cell that has {self._delimiter!r}"),
                )
            elif cells and [cell.strip() for cell in cells] != self.names:
                yield record, {n: cell for n, cell in zip(self.names, cells, strict=False) if n}

    def _opening(self) -> list[Line]:
        self._again += itertools.islice(self._lines, _HEADER_LINES)
        return list(self._again)

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        """The reader would build any number of cells in one call, so they are counted first."""
        cells = 0
        while line := (self._again.popleft() if self._again else next(self._lines, None)):
            taken.append(line)
            if len(taken) > MOST_LINES:
                raise csv.Error(f"the row has more than {MOST_LINES} lines")
            if self._delimiter in line.text:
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
        cell = _cell_pattern(self._delimiter)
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


def value_of(field: str, cell: str, budget: Budget) -> Any:
    """What a cell means in the column of a request's field."""
    kinds = _kinds(field)
    word = cell.strip()
    if "string" in kinds and not (len(kinds) > 1 and word.startswith(('["', '{"'))):
        return cell
    if "boolean" in kinds:
        return _TRUTHS.get(word.lower(), word)
    if kinds & {"integer", "number"}:
        marks = "[.,]" if "integer" in kinds else ","
        if re.fullmatch(rf"-?[1-9][0-9]{{0,2}}{marks}[0-9]{{3}}", word):
            raise InvalidRequest(
                f"{word} may be thousands or a fraction", field=field, hint="write it plainly"
            )
        with suppress(ValueError):
            return int(word)
        with suppress(ValueError):
            number = float(word.replace(",", "."))
            return int(number) if number.is_integer() and abs(number) < 1e6 else number
    try:
        return bounded_json.loads(word, budget)
    except (ValueError, RecursionError):
        expected = "a number" if kinds & {"integer", "number"} else "JSON"
        raise InvalidRequest(f"{word[:64]!a} is not {expected}", field=field) from None


@functools.cache
def _kinds(field: str) -> set[str]:
    schema = TypeAdapter(GenerateFields).json_schema()["properties"][field]
    return {shape.get("type") for shape in schema.get("anyOf") or schema.get("oneOf") or [schema]}


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
