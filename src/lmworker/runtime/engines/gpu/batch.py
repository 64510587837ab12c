"""A step as integers on the device, in one buffer, so that one copy sends it."""

import itertools
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from lmworker.runtime.engines.batched.pages import PAGE, pages_for
from lmworker.runtime.engines.batched.sequence import Span
from lmworker.runtime.engines.gpu.kernels.attention import block_tokens

_LONGEST_NARROW = 32
_BLOCK_FIELDS = 4
_ALIGNMENT = 4
"""Each part starts at a multiple of 16 bytes, or Triton would compile its kernels again."""


class Batch(NamedTuple):
    """Views of the buffer. The tokens of narrow blocks come first."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    wanted: Tensor  # the rows that need logits
    narrow: Tensor  # [blocks, 4], for short spans, whose contexts are split
    wide: Tensor  # [blocks, 4], for long spans
    pages: Tensor
    narrow_tokens: int


class Shape(NamedTuple):
    """All that decides which kernels a step launches, and where in the buffer they read."""

    tokens: int
    outputs: int
    narrow_blocks: int
    wide_blocks: int
    narrow_tokens: int

    @property
    def sizes(self) -> list[int]:
        """The length of each part before the pages, which take the rest."""
        blocks = self.narrow_blocks * _BLOCK_FIELDS, self.wide_blocks * _BLOCK_FIELDS
        return [self.tokens, self.tokens, self.tokens, self.outputs, *blocks]

    def view(self, buffer: Tensor) -> Batch:
        """The batch that `pack` has written, or will write, to a buffer."""
        starts = [0, *itertools.accumulate(map(_aligned, self.sizes))]
        ids, positions, slots, wanted, *blocks = (
            buffer[start : start + size] for start, size in zip(starts, self.sizes, strict=False)
        )
        narrow, wide = (part.unflatten(0, (-1, _BLOCK_FIELDS)) for part in blocks)
        pages = buffer[starts[-1] :]
        return Batch(ids, positions, slots, wanted, narrow, wide, pages, self.narrow_tokens)


def bucket_shape(tokens: int) -> Shape:
    """A shape that holds any step of at most this many tokens."""
    return Shape(tokens, tokens, tokens, 0, tokens)


class Packer:
    """Lays steps out for one model and one pool."""

    def __init__(self, group: int, vocab_size: int, pages: int) -> None:
        self._block_tokens = {wide: block_tokens(group, wide) for wide in (False, True)}
        self._vocab_size, self._pages = vocab_size, pages

    def pack(
        self, spans: list[Span], bucket: int | None = None, inlaid: int = 0
    ) -> tuple[Shape, Tensor]:
        """The step on the host, padded to any `bucket`.

        Padding is in no block, and stores its keys and values in the page after the pool's last.
        """
        ids, positions, slots, wanted, narrow, wide, pages = (array("i") for _ in range(7))
        is_wide = [not bucket and len(span.ids) > _LONGEST_NARROW for span in spans]
        ends, narrow_tokens = [0] * len(spans), 0
        for index in sorted(range(len(spans)), key=is_wide.__getitem__):
            sequence, start, tokens, _ = spans[index]
            own, places = sequence.pages, range(start, start + len(tokens))
            blocks, most = wide if is_wide[index] else narrow, self._block_tokens[is_wide[index]]
            for at in range(0, len(tokens), most):
                blocks.extend((len(ids) + at, min(most, len(tokens) - at), start + at, len(pages)))
            ids.fromlist(tokens)
            positions.extend(places)
            slots.fromlist([own[at // PAGE] * PAGE + at % PAGE for at in places])
            pages.fromlist(own[: pages_for(places.stop)])
            ends[index] = len(ids)
            narrow_tokens = narrow_tokens if is_wide[index] else len(ids)
        for span, end in zip(spans, ends, strict=True):
            wanted.extend(range(end - span.outputs, end))
        # On a GPU, a stray index is no error of one job: it ends the process's use of the device.
        if min(ids) < -inlaid or max(ids) >= self._vocab_size:
            raise IndexError("a token id is outside the vocabulary")
        if max(slots) >= self._pages * PAGE:
            raise IndexError("a page is outside the pool")

        counts = len(narrow) // _BLOCK_FIELDS, len(wide) // _BLOCK_FIELDS
        shape = Shape(len(ids), max(1, len(wanted)), *counts, narrow_tokens)
        shape = bucket_shape(bucket) if bucket else shape
        packed, parts = array("i"), (ids, positions, slots, wanted, narrow, wide)
        for part, size in zip(parts, shape.sizes, strict=True):
            filler = array("i", [self._pages * PAGE if part is slots else 0])
            packed += part + filler * (_aligned(size) - len(part))
        return shape, torch.frombuffer(packed + pages, dtype=torch.int32)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
