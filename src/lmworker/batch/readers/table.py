"""What every kind of table gives, and how its header is found."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from lmworker.batch.cells import plain
from lmworker.errors import ConfigError, Error

HEADER_LINES = 20
"""Title lines may come before the header, which must be within this many."""
_NAMES_SHOWN = 12


class Record(NamedTuple):
    """One row. It may have fewer cells than the table has names."""

    line: int
    cells: list[Any]
    error: Error | None = None


class Table(Protocol):
    """It can be iterated once."""

    names: list[str]
    """Each column's. A name can be blank."""

    def __iter__(self) -> Iterator[Record]: ...


class Wanted(NamedTuple):
    """The columns that a table must have."""

    names: Sequence[str]
    are_for_a_template: bool = False
    """A template's names are common words, which a title or a cell can be too."""


class Candidate(NamedTuple):
    """A line that may be the header."""

    names: list[str]
    line: int = 0
    reading: Any = None
    """Its sheet, or the delimiter that it was split at."""

    @property
    def width(self) -> int:
        """How many cells it has filled."""
        return sum(bool(name.strip()) for name in self.names)


def find_header(candidates: Iterable[Candidate], columns: Wanted) -> Candidate:
    """The first candidate that names all the columns, with its names stripped."""
    wanted = columns.names
    seen: list[Candidate] = []
    matches: list[Candidate] = []
    for candidate in candidates:
        if columns.are_for_a_template and _is_under_a_header(candidate, seen):
            continue
        seen.append(candidate)
        if not _missing(wanted, candidate.names):
            matches.append(candidate)
            if candidate.width > 1 or not columns.are_for_a_template:
                break
    if matches:
        # A lone word above a wider header that has it too is a title.
        first, last = matches[0], matches[-1]
        is_a_title = last.width > 1 and (last.reading == first.reading or type(last.reading) is str)
        header = last if is_a_title else first
        _check_repeats(header.names, columns)
        return header._replace(names=[name.strip() for name in header.names])
    best = max(
        (each.names for each in seen), key=lambda names: _likeness(wanted, names), default=[]
    )
    missing = _missing(wanted, best)[0]
    named = [name.strip()[:40] for name in best if name.strip()]
    if close := _close_to(missing, named):
        hint = f"did you mean {close[0]!r}?"
    else:
        listed = ", ".join(map(repr, named[:_NAMES_SHOWN])) or "none"
        hint = f"there is {listed}; name one in --template or --prompt-column"
    raise ConfigError(f"no column is named {missing[:64]!r}", hint=hint)


def _is_under_a_header(candidate: Candidate, earlier: list[Candidate]) -> bool:
    """Title lines are narrower than the header."""
    alike = [each.width for each in earlier if each.reading == candidate.reading]
    return max(alike, default=0) >= max(2, candidate.width)


def _check_repeats(names: list[str], wanted: Wanted) -> None:
    used = set(map(plain, wanted.names if wanted.are_for_a_template else names))
    for name, count in Counter(map(plain, names)).items():
        if name and count > 1 and name in used:
            raise ConfigError(f"two columns are named {name!r}")


def _missing(wanted: Sequence[str], names: list[str]) -> list[str]:
    present = set(map(plain, names))
    return [name for name in wanted if plain(name) not in present]


def _close_to(wanted: str, names: list[str]) -> list[str]:
    spellings = {plain(name[:100]): name for name in names}
    return [spellings[name] for name in difflib.get_close_matches(plain(wanted), spellings, n=1)]


def _likeness(wanted: Sequence[str], names: list[str]) -> tuple[int, int, int]:
    """How much a line looks like the header that was meant."""
    missing = _missing(wanted, names)
    near_misses = sum(bool(_close_to(name, names)) for name in missing)
    return -len(missing), near_misses, Candidate(names).width
