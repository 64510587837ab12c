"""Matrices: how they are stored, and their products with what follows those fused in.

A matrix is stored as panels of 32 outputs, each [words, 32], in the order that they are read.
`quantized/` has the panels of 8 and 4 bits. No other file knows either.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types
from numba.extending import overload
from torch import Tensor
from torch.nn.functional import pad

from lmworker.runtime.engines.native import thread_pool
from lmworker.runtime.engines.native.activations import activate, gelu, soft_cap
from lmworker.runtime.engines.native.build import operation
from lmworker.runtime.engines.native.operands import aligned
from lmworker.runtime.engines.native.quantized import layout, product, quantizer
from lmworker.runtime.engines.native.quantized.inputs import quantize_row
from lmworker.runtime.engines.native.rows import take_rows, taken_rows
from lmworker.runtime.engines.native.simd import LANES, Array, kernel, load, prefetch, splat, store
from lmworker.runtime.engines.native.step import Step
from lmworker.runtime.engines.native.thread_pool import Thread
from lmworker.runtime.engines.native.tiles import (
    COLUMNS,
    ROWS,
    Sums,
    accumulate,
    for_any_rows,
    per_word,
    spill,
    width,
)

NOT_GATED = -1
PLAIN_GELU = -2
"""Not gated either, but each output goes through GELU."""
EXPERT, FIRST_ROW, END_ROW = range(3)
"""The columns of `Product.groups`."""


class Matrix(NamedTuple):
    """One matrix, or one for each expert. Zeros pad it to whole panels and vectors."""

    panels: Array  # [matrices, panels, inputs * 32], or bytes if it is quantized
    bias: Array  # [matrices, panels * 32]
    inputs: int  # with the padding
    outputs: int  # without it
    outliers: Array  # [matrices, 16 if it is quantized and else 0]: see `quantized.layout`

    @property
    def is_quantized(self) -> bool:
        """Whether it has 8 or 4 bits."""
        return self.outliers.size > 0


def new_matrix(
    count: int,
    outputs: int,
    inputs: int,
    dtype: torch.dtype,
    bits: int | None = None,
    zeros: Callable[..., Array] = aligned,
) -> Matrix:
    """Room for `count` matrices, for `pack` to fill. Without `bits`, they keep their dtype."""
    inputs += -inputs % layout.BLOCK
    panel_count = -(-outputs // COLUMNS)
    if bits:
        size = 2 * layout.strip_bytes(bits, inputs // layout.BLOCK)
        panels = zeros((count, panel_count, size), layout.DTYPES[bits])
    else:
        panels = zeros((count, panel_count, inputs * COLUMNS), numpy_dtype(dtype))
    bias = zeros((count, panel_count * COLUMNS), np.float32)
    outliers = np.zeros((count, layout.OUTLIERS if bits else 0), np.int64)
    return Matrix(panels, bias, inputs, outputs, outliers)


def pack(matrix: Matrix, index: int, weight: Tensor, bias: Tensor | None) -> None:
    """Fill one matrix from `weight` [outputs, inputs]."""
    if bias is not None:
        matrix.bias[index, : len(bias)] = bias.float().numpy()
    if matrix.is_quantized:
        matrix.outliers[index] = quantizer.quantize(matrix.panels[index], weight)
        return
    count = matrix.panels.shape[1]
    lacking = (0, matrix.inputs - weight.shape[1], 0, count * COLUMNS - len(weight))
    padded = pad(weight, lacking) if any(lacking) else weight.contiguous()
    words = padded.view(torch.int32).view(count, COLUMNS, -1)
    panels = torch.from_numpy(matrix.panels[index].view(np.int32))
    panels.view(count, -1, COLUMNS).copy_(words.mT)


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """The rows of a gated product: a panel has 16 of the gate's, and then 16 of the other's."""
    # The next matrix takes whole blocks of inputs, if it is quantized.
    lacking = (0, 0) * (gate.ndim - 1) + (0, -len(gate) % layout.BLOCK)
    halves = [pad(half, lacking) if any(lacking) else half for half in (gate, up)]
    runs = [half.unflatten(0, (-1, LANES)) for half in halves]
    return torch.stack(runs, 1).flatten(0, 2)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    """NumPy has no bfloat16, so its bits are held as uint16."""
    return np.dtype(np.uint16 if dtype == torch.bfloat16 else np.float32)


class QuantizeInputs(NamedTuple):
    """out = the rows as a quantized matrix multiplies them. The rest is as in `Product`."""

    out: Array
    inputs: Array
    matrix: Matrix
    rows_per_token: int
    groups: Array
    scratch: Array  # [threads, inputs], float32


@operation
def quantize_inputs(thread: Thread, step: Step, op: QuantizeInputs) -> None:
    """Each expert has its own outliers."""
    rows = _row_count(step, op.rows_per_token)
    scratch = op.scratch[thread_pool.number(thread)]
    while take_rows(thread, rows):
        for row in taken_rows(thread, rows):
            expert = 0
            for group in range(len(op.groups)):
                if row < op.groups[group, END_ROW]:
                    expert = op.groups[group, EXPERT]
                    break
            outliers = op.matrix.outliers[expert]
            quantize_row(op.out[row], op.inputs[row], outliers, op.matrix.panels, scratch)


@kernel
def _row_count(step: Step, rows_per_token: int) -> int:
    return len(step.ids) * rows_per_token if rows_per_token else len(step.wanted)


class Product(NamedTuple):
    """out = matrix @ inputs + bias, with an activation or a cap on the way out."""

    out: Array
    inputs: Array  # from `quantize_inputs`, if the matrix is quantized
    matrix: Matrix
    tiles: Array  # [threads, rows, 32]: each thread's sums, until it has claimed them
    rows_per_token: int  # or 0, if there is a row for each of the step's outputs
    groups: Array  # [experts, 3]: the rows of each expert that has any. Empty for one matrix.
    activation: int  # or NOT_GATED, or PLAIN_GELU
    softcap: float  # or 0
    changes: Array = np.zeros((0, 0), np.float32)  # from `lora.adapt`; a gate's columns come first


@operation
def project(thread: Thread, step: Step, op: Product) -> None:
    """An item is one panel, for all the rows of one group."""
    rows = _row_count(step, op.rows_per_token)
    panels = op.matrix.panels
    _, panel_count, size = panels.shape
    # A late thread may read a later layer's groups, so the number of items cannot go by those.
    items = min(rows, max(1, len(op.groups))) * panel_count
    tile = op.tiles[thread_pool.number(thread)]
    while thread_pool.take(thread, items):
        expert, panel, first, end = _item(op, thread_pool.taken(thread), rows)
        ahead = 0
        if thread_pool.upcoming(thread) < items:
            next_expert, next_panel, _, _ = _item(op, thread_pool.upcoming(thread), rows)
            ahead = ((next_expert - expert) * panel_count + next_panel - panel) * size
        _multiply_panel(tile, op.inputs[first:end], panels[expert, panel], ahead)
        if thread_pool.claim(thread):
            _finish(op, step, op.out[first:end], tile, expert, panel)


@kernel
def _item(op: Product, item: int, rows: int) -> tuple[int, int, int, int]:
    """An item's expert, panel and range of rows."""
    if len(op.groups) == 0:
        return 0, item, 0, rows
    index, panel = divmod(item, op.matrix.panels.shape[1])
    group = op.groups[index]
    return group[EXPERT], panel, group[FIRST_ROW], group[END_ROW]


def _multiply_panel(out: Array, inputs: Array, panel: Array, ahead: int) -> None:
    """Fill `out` [rows, 32]. Meanwhile fetch the panel that lies `ahead`, evenly over all the rows.

    Memory is then never idle. This is only a name for kernels to call: the panel's dtype picks
    what is compiled for it.
    """
    raise NotImplementedError


@overload(_multiply_panel, jit_options={"_nrt": False}, strict=False)  # type: ignore[typeddict-unknown-key]
def _by_format(out: Any, inputs: Any, panel: Any, ahead: Any) -> Any:
    is_quantized = panel.dtype in (types.int8, types.uint8)
    return product.multiply_panel if is_quantized else _multiply_floats


def _multiply_floats(out: Array, inputs: Array, panel: Array, ahead: int) -> None:
    passes = max(1, (len(inputs) + ROWS - 1) // ROWS)
    pace = -(-per_word(panel) * COLUMNS // passes)
    for row in range(0, len(inputs), ROWS):
        _multiply(min(ROWS, len(inputs) - row), out[row:], inputs[row:], panel, ahead, pace)
        ahead += len(panel) // passes


@for_any_rows
def _multiply(zeros: Sums, out: Array, inputs: Array, panel: Array, ahead: int, pace: int) -> None:
    """Meanwhile fetch what lies `ahead` of the panel, `pace` elements for each word."""
    step = per_word(panel)
    for column in range(0, COLUMNS, width(zeros)):
        sums = zeros
        for word in range(inputs.shape[1] // step):
            for _ in range(width(zeros) // LANES):
                prefetch(panel, ahead)
                ahead += (pace + 1) >> 1
            at = (word * COLUMNS + column) * step
            sums = accumulate(sums, inputs, word * step, panel, at, at + step * LANES)
        spill(sums, out, column)


@kernel
def _finish(op: Product, step: Step, out: Array, tile: Array, expert: int, panel: int) -> None:
    at = panel * COLUMNS
    bias = op.matrix.bias[expert]
    for row in range(len(out)):
        left = load(tile[row], 0) + load(bias, at)
        right = load(tile[row], LANES) + load(bias, at + LANES)
        if len(op.changes) and step.is_adapted[0 if op.rows_per_token else 1, row]:
            is_gated = op.activation >= 0
            column = panel * LANES if is_gated else at
            left = left + load(op.changes[row], column)
            right = right + load(
                op.changes[row], column + (op.matrix.outputs // 2 if is_gated else LANES)
            )
        if op.activation == PLAIN_GELU:
            left = gelu(left)
            right = gelu(right)
        elif op.activation != NOT_GATED:
            store(out[row], panel * LANES, activate(left, op.activation) * right)
            continue
        if op.softcap:
            left = soft_cap(left, op.softcap)
            right = soft_cap(right, op.softcap)
        store(out[row], at, left)
        store(out[row], at + LANES, right)


class TiedEmbedding(NamedTuple):
    """out = the head's row for each id, times `scale`"""

    out: Array
    matrix: Matrix
    scale: float
    narrow_rows: Array  # [threads, inputs], in the matrix's dtype, or float32 if it is quantized


@operation
def gather_from_panels(thread: Thread, step: Step, op: TiedEmbedding) -> None:
    """Read rows back out of a matrix, so that a tied embedding needs no copy of its own."""
    row = op.narrow_rows[thread_pool.number(thread)]
    size = per_word(row)
    while take_rows(thread, len(step.ids)):
        for token in taken_rows(thread, len(step.ids)):
            index, column = divmod(step.ids[token], COLUMNS)
            panel = op.matrix.panels[0, index]
            for word in range(len(row) // size):
                for part in range(size):
                    row[word * size + part] = panel[(word * COLUMNS + column) * size + part]
            for at in range(0, len(row), LANES):
                store(op.out[token], at, load(row, at) * splat(op.scale))


@operation
def gather_quantized(thread: Thread, step: Step, op: TiedEmbedding) -> None:
    """The same for a quantized matrix."""
    row = op.narrow_rows[thread_pool.number(thread)]
    while take_rows(thread, len(step.ids)):
        for token in taken_rows(thread, len(step.ids)):
            quantizer.read_row(row, op.matrix.panels[0], op.matrix.outliers[0], step.ids[token])
            for at in range(0, len(row), LANES):
                store(op.out[token], at, load(row, at) * splat(op.scale))
