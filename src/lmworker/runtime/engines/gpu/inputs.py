"""A step as integers on the device, in one buffer, so that one copy sends it."""

import itertools
import struct
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from lmworker.runtime.engines.batched.layout import NEVER, CacheLayout, PoolSize
from lmworker.runtime.engines.batched.pages import PAGE
from lmworker.runtime.engines.batched.sequence import EMPTY_STATE, SPARE_STATE, Span
from lmworker.runtime.engines.gpu.kernels import lora
from lmworker.runtime.engines.gpu.kernels.attention import Blocks, block_tokens
from lmworker.runtime.engines.gpu.kernels.prepare import prepare
from lmworker.runtime.engines.gpu.page_lists import UNUSED_ENTRY, PageLists

LONGEST_NARROW = 32
_TOKEN_FIELDS = 5
_TABLE_FIELDS = 4
_ALIGNMENT = 4
"""Each part starts at a multiple of 16 bytes, or Triton would compile its kernels again."""


class Shape(NamedTuple):
    """All that decides which kernels a step launches, and where in the buffer they read."""

    tokens: int
    outputs: int
    narrow_blocks: int
    wide_blocks: int
    narrow_tokens: int
    span_groups: tuple[tuple[int, int], ...]
    """If the model is recurrent: each length of span, shortest first, and how many have it."""
    adapter_blocks: tuple[int, int] = (0, 0)
    """Of the tokens, and of the outputs."""

    @property
    def narrow_spans(self) -> int:
        """How many of those spans are short."""
        return sum(count for length, count in self.span_groups if length <= LONGEST_NARROW)


class TritonBatch(NamedTuple):
    """Views of the buffer. The tokens of narrow blocks come first."""

    shape: Shape
    lists: PageLists
    ids: Tensor
    sources: Tensor  # as `Span.source`, for each token
    positions: Tensor
    slots: Tensor
    entries: Tensor  # where in the lists each token's page belongs
    rope_positions: Tensor
    window_slots: Tensor  # empty without window pages
    is_long: Tensor  # empty without LongRoPE
    wanted: Tensor  # the rows that need logits
    narrow: Blocks  # for short spans, whose contexts are split
    wide: Blocks  # for long spans
    spans: Tensor
    """[spans, 4], shortest first: its first row, its length, and the slots of its state before
    and after. It is empty unless the model is recurrent."""
    adapter_blocks: tuple[Tensor, Tensor]
    """Of the tokens, and of the outputs: see `kernels/lora.py`."""

    def prepare(self, sampled: Tensor) -> None:
        """Complete it on the device, given the tokens of the step before."""
        for slots, pages in (
            (self.slots, self.lists.entries),
            (self.window_slots, self.lists.window_entries),
        ):
            if len(slots):
                prepare(self.ids, self.sources, sampled, slots, self.entries, pages)


class Packer:
    """Lays steps out for one model and one pool. A model pays only for the parts that it reads."""

    def __init__(
        self,
        layout: CacheLayout,
        vocab_size: int,
        size: PoolSize,
        device: torch.device,
        takes_adapters: bool = False,
    ) -> None:
        self._takes_adapters = takes_adapters
        self._narrow_size = _block_size(layout, is_wide=False)
        self._wide_size = _block_size(layout, is_wide=True)
        self._is_recurrent = bool(layout.states)
        self._has_long_rope = layout.rope_switch != NEVER
        self._vocab_size = vocab_size
        self._size = size
        self.lists = PageLists(size, device)

    def bucket(self, tokens: int, has_wide: bool) -> Shape:
        """A shape that holds any step of at most this many tokens, with or without long spans.

        Its `span_groups` give each kind of span its least length, and its greatest number.
        """
        wide_spans = tokens // (LONGEST_NARROW + 1) if has_wide else 0
        # Each long span can end in a block that is not full.
        wide_blocks = tokens // self._wide_size + wide_spans if has_wide else 0
        groups = ((1, tokens), (LONGEST_NARROW + 1, wide_spans))[: 2 if has_wide else 1]
        span_groups = groups if self._is_recurrent else ()
        adapter_blocks = (tokens, tokens) if self._takes_adapters else (0, 0)
        return Shape(tokens, tokens, tokens, wide_blocks, tokens, span_groups, adapter_blocks)

    def length(self, shape: Shape) -> int:
        """How many integers a step takes."""
        return sum(map(_aligned, self._sizes(shape)))

    def view(self, shape: Shape, buffer: Tensor) -> TritonBatch:
        """The batch that `pack` has written, or will write, to a buffer."""
        sizes = self._sizes(shape)
        starts = itertools.accumulate(map(_aligned, sizes), initial=0)
        parts = [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        ids, sources, positions, slots, entries, rope, window_slots, is_long, wanted = parts[:-5]
        tables = [part.unflatten(0, (-1, _TABLE_FIELDS)) for part in parts[-5:]]
        narrow, wide, spans, of_tokens, of_outputs = tables
        return TritonBatch(
            *(shape, self.lists, ids, sources, positions, slots, entries),
            *(rope, window_slots, is_long, wanted),
            narrow=Blocks(narrow, self._narrow_size),
            wide=Blocks(wide, self._wide_size),
            spans=spans,
            adapter_blocks=(of_tokens, of_outputs),
        )

    def pack(
        self, spans: list[Span], bucket: Shape | None = None, picture_rows: int = 0
    ) -> tuple[Shape, Tensor]:
        """The step on the host, padded to any `bucket`.

        Padding is in no block, and stores its keys and values in the page after the pool's last.
        """
        offsets = self.lists.assign_offsets(spans)
        tokens: list[int] = []  # _TOKEN_FIELDS for each
        wanted: list[int] = []
        narrow: list[int] = []
        wide: list[int] = []
        in_rows = [span for span in spans if len(span.ids) <= LONGEST_NARROW]
        wide_spans = [] if len(in_rows) == len(spans) else _wide(spans)
        narrow_tokens = sum([len(span.ids) for span in in_rows])
        in_rows += wide_spans
        wide_tokens: list[int] = []
        row = 0
        wide_row = narrow_tokens
        for span, offset in zip(spans, offsets, strict=True):
            count = len(span.ids)
            if count == 1:  # as the next case, without its loops, since this is most of any step
                entry = span.start // PAGE
                slot = span.sequence.pages[entry] * PAGE + span.start % PAGE
                tokens += (span.ids[0], span.source, span.start, slot, offset + entry)
                narrow += (row, 1, span.start, offset)
                if span.outputs:
                    wanted.append(row)
                row += 1
            elif count <= LONGEST_NARROW:
                tokens += _tokens(span, offset)
                narrow += _blocks(span, row, offset, self._narrow_size)
                row += count
                wanted += range(row - span.outputs, row)
            else:
                wide_tokens += _tokens(span, offset)
                wide += _blocks(span, wide_row, offset, self._wide_size)
                wide_row += count
                wanted += range(wide_row - span.outputs, wide_row)
        tokens += wide_tokens
        of_tokens: list[int] = []
        of_outputs: list[int] = []
        if self._takes_adapters:
            of_tokens = _adapter_blocks(in_rows, [len(span.ids) for span in in_rows])
            of_outputs = _adapter_blocks(spans, [span.outputs for span in spans])

        shape = bucket or Shape(
            tokens=wide_row,
            outputs=max(1, len(wanted)),
            narrow_blocks=len(narrow) // _TABLE_FIELDS,
            wide_blocks=len(wide) // _TABLE_FIELDS,
            narrow_tokens=narrow_tokens,
            span_groups=_span_groups(spans) if self._is_recurrent else (),
            adapter_blocks=(len(of_tokens) // _TABLE_FIELDS, len(of_outputs) // _TABLE_FIELDS),
        )
        parts = [*self._token_parts(tokens, in_rows, picture_rows), wanted, narrow, wide]
        parts.append(_span_table(in_rows, shape) if self._is_recurrent else [])
        return shape, self._fill(shape, [*parts, of_tokens, of_outputs])

    def _token_parts(
        self, tokens: list[int], spans: list[Span], picture_rows: int
    ) -> list[list[int]]:
        """The parts with a number for each token. `spans` are in the order of their rows."""
        parts = [tokens[field::_TOKEN_FIELDS] for field in range(_TOKEN_FIELDS)]
        ids, _, rope_positions, slots, _ = parts
        if [span for span in spans if span.sequence.rope_shifts]:
            rope_positions = [at for span in spans for at in span.rope_positions]
        window_slots = _window_slots(spans) if self._size.window_pages else []
        is_long = []
        if self._has_long_rope:
            is_long = [int(span.sequence.is_long) for span in spans for _ in span.ids]

        # On a GPU, a stray index is no error of one job: it ends the process's use of CUDA.
        if min(ids) < -picture_rows or max(ids) >= self._vocab_size:
            raise IndexError("a token id is outside the vocabulary")
        for used, pages in ((slots, self._size.pages), (window_slots, self._size.window_pages)):
            if used and max(used) >= pages * PAGE:
                raise IndexError("a page is outside the pool")
        return [*parts, rope_positions, window_slots, is_long]

    def _sizes(self, shape: Shape) -> list[int]:
        """The length of each part, in the order of a `TritonBatch`."""
        return [
            *[shape.tokens] * (_TOKEN_FIELDS + 1),
            shape.tokens if self._size.window_pages else 0,
            shape.tokens if self._has_long_rope else 0,
            shape.outputs,
            shape.narrow_blocks * _TABLE_FIELDS,
            shape.wide_blocks * _TABLE_FIELDS,
            sum([count for _, count in shape.span_groups]) * _TABLE_FIELDS,
            *[blocks * _TABLE_FIELDS for blocks in shape.adapter_blocks],
        ]

    def _fill(self, shape: Shape, parts: list[list[int]]) -> Tensor:
        spare_slot = self._size.pages * PAGE
        spare_window_slot = self._size.window_pages * PAGE
        fillers = (0, -1, 0, spare_slot, UNUSED_ENTRY, 0, spare_window_slot, *[0] * 7)
        values: list[int] = []
        for part, filler, size in zip(parts, fillers, self._sizes(shape), strict=True):
            values += part
            values += [filler] * (_aligned(size) - len(part))
        packed = bytearray(struct.pack(f"{len(values)}i", *values))  # twice as fast as NumPy
        return torch.frombuffer(packed, dtype=torch.int32)


def _block_size(layout: CacheLayout, is_wide: bool) -> int:
    sizes = [block_tokens(layer, layout.dtype, is_wide) for layer in layout.attention]
    return max(sizes, default=LONGEST_NARROW)


def _wide(spans: list[Span]) -> list[Span]:
    return [span for span in spans if len(span.ids) > LONGEST_NARROW]


def _tokens(span: Span, offset: int) -> list[int]:
    """The parts of a `TritonBatch` from `ids` to `entries`, token by token."""
    fields: list[int] = []
    for position, token in enumerate(span.ids, span.start):
        entry = position // PAGE
        slot = span.sequence.pages[entry] * PAGE + position % PAGE
        fields += (token, -1, position, slot, offset + entry)
    fields[1] = span.source
    return fields


def _window_slots(spans: list[Span]) -> list[int]:
    return [
        span.sequence.window_pages[position // PAGE] * PAGE + position % PAGE
        for span in spans
        for position in range(span.start, span.start + len(span.ids))
    ]


def _blocks(span: Span, row: int, offset: int, size: int) -> list[int]:
    """A span cut into blocks of at most `size` tokens, as rows of `Blocks.table`."""
    fields: list[int] = []
    for at in range(0, len(span.ids), size):
        fields += (row + at, min(size, len(span.ids) - at), span.start + at, offset)
    return fields


def _adapter_blocks(spans: list[Span], lengths: list[int]) -> list[int]:
    """The blocks of the spans that have adapters, if spans of these lengths lie end to end."""
    fields: list[int] = []
    row = 0
    for span, length in zip(spans, lengths, strict=True):
        if adapter := span.sequence.adapter:
            address = divmod(adapter.address, 2**lora.ADDRESS_BITS)
            for at in range(0, length, lora.ROWS):
                fields += (row + at, min(lora.ROWS, length - at), *address)
        row += length
    return fields


def _span_groups(spans: list[Span]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted(Counter(len(span.ids) for span in spans).items()))


def _span_table(spans: list[Span], shape: Shape) -> list[int]:
    """`TritonBatch.spans`, for spans in the order of their rows."""
    table = []
    row = 0
    for span in spans:
        table.append((row, len(span.ids), span.sequence.state, span.sequence.next_state))
        row += len(span.ids)
    table.sort(key=lambda fields: fields[1])
    # Padding has no length. A stock mixer runs it all the same, so it has a row of its own.
    used = len(table) - len(_wide(spans))
    unused = range(used, shape.narrow_spans)
    table[used:used] = [(row, 0, EMPTY_STATE, SPARE_STATE) for row in unused]
    return list(itertools.chain.from_iterable(table))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
