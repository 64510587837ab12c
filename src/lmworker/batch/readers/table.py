"""What every kind of table gives, and how its header is found."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from lmworker.batch.cells import plain
from lmworker.errors import ConfigError, Error

HEADER_LINES = 20
"""Title lines may come before the header, which must be within this many."""
_NAMES_SHOWN = 12
_Place = TypeVar("_Place")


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


def find_header(
    candidates: Iterable[tuple[_Place, list[str]]], wanted: Sequence[str]
) -> tuple[_Place, list[str]]:
    """The first candidate that names all the `wanted` columns."""
    best: list[str] = []
    for place, names in candidates:
        if not _missing(wanted, names):
            for name, count in Counter(map(plain, names)).items():
                if name and count > 1:
                    raise ConfigError(f"two columns are named {name!r}")
            return place, [name.strip() for name in names]
        if _likeness(wanted, names) > _likeness(wanted, best):
            best = names
    missing = _missing(wanted, best)[0]
    named = [name.strip()[:40] for name in best if name.strip()]
    if close := _close_to(missing, named):
        hint = f"did you mean {close[0]!r}?"
    else:
        listed = ", ".join(map(repr, named[:_NAMES_SHOWN])) or "none"
        hint = f"there is {listed}; name one in --template or --prompt-column"
    raise ConfigError(f"no column is named {missing[:64]!r}", hint=hint)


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
    return -len(missing), near_misses, sum(bool(name.strip()) for name in names)
