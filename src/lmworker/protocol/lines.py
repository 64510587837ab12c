"""A file's lines, in constant memory."""

import codecs
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import webencodings

from lmworker.errors import ConfigError

_BLOCK = 2**16


class Line(NamedTuple):
    """A line without its line end. Bytes that could not be decoded are lone surrogates in it."""

    number: int
    text: str


def read_lines(path: Path, encoding: str, longest: int) -> Iterator[Line]:
    """`split_lines` for a file on disk, with any failure as a `ConfigError`."""
    return _lines_in(read_blocks(path, encoding), longest)


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """A file's text in pieces of any size, with every line end as a line feed."""
    try:
        with path.open("rb") as file:
            yield from _decoded(iter(functools.partial(file.read, _BLOCK), b""), encoding)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not {error.encoding} text", hint="save it as UTF-8") from None
    except LookupError:
        raise ConfigError(
            f"{encoding!r} is unknown", field="encoding", hint="try windows-1252"
        ) from None


def split_lines(blocks: Iterator[bytes], encoding: str, longest: int) -> Iterator[Line]:
    """Yield a file's lines, each cut to `longest + 1` characters so that a long one shows.

    A byte-order mark overrides `encoding`.
    """
    return _lines_in(_decoded(blocks, encoding), longest)


def _lines_in(blocks: Iterator[str], longest: int) -> Iterator[Line]:
    number = 0
    size = 0
    held: list[str] = []  # the start of a line that goes on in the next block
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            number += 1
            # Files that were joined have a mark at each seam.
            yield Line(number, "".join([*held, end])[: longest + 1].removeprefix("\ufeff"))
            size = 0
            held = []
        if size <= longest:
            size += len(rest)
            held.append(rest)
    if last := "".join(held).removesuffix("\x1a"):  # DOS's end of file
        yield Line(number + 1, last[: longest + 1].removeprefix("\ufeff"))


def _decoded(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    "".encode(encoding)  # refuses such codecs as base64
    known = webencodings.Encoding(encoding, codecs.lookup(encoding))
    texts, _ = webencodings.iter_decode(blocks, known, "surrogateescape")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, texts)
    yield newlines.decode("", final=True)
