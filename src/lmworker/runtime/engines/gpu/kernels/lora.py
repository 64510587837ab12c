"""Every adapter's two thin products for one matrix, in one launch that a graph can hold.

A **block** is up to `ROWS` rows of one span. It has the address of its adapter's table, so adapters
can come and go under a recorded graph. `adapters/weights.py` has the layout of their matrices.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.adapters.weights import CHUNK

ROWS = 16
ADDRESS_BITS = 31
"""A block is four int32: its first row, its length, and its address in two parts of this size."""
_COLUMNS_IN_A_PROGRAM = 2048
"""Each program finds the first product for itself, so there should be few for each block."""


def add_products(out: Tensor, x: Tensor, targets: Sequence[Target], blocks: Tensor) -> None:
    """Add to `out` [rows, the targets' outputs]. `x` is [rows, inputs], or ids for a table."""
    x = x.contiguous()
    widest = max(target.outputs for target in targets)
    _add_products[len(blocks), len(targets), triton.cdiv(widest, _COLUMNS_IN_A_PROGRAM)](
        *(out, x, _described(tuple(targets), out.device), blocks),
        OUT_STRIDE=out.stride(0),
        INPUTS=targets[0].inputs,
        IS_TABLE=targets[0].is_embedding,
        ROWS=ROWS,
        CHUNK=CHUNK,
        ADDRESS_BITS=ADDRESS_BITS,
        DEPTH=256,
        COLUMNS=256,
        OWN_COLUMNS=_COLUMNS_IN_A_PROGRAM,
        num_stages=2,
    )


@functools.cache
def _described(targets: tuple[Target, ...], device: torch.device) -> Tensor:
    """Each target's number, first column and outputs. A graph's warm-up has made this already."""
    rows = []
    first = 0
    for target in targets:
        rows.append([target.number, first, target.outputs])
        first += target.outputs
    return torch.tensor(rows, dtype=torch.int32, device=device)


@triton.jit
def _add_products(
    out: tl.tensor,
    x: tl.tensor,
    targets: tl.tensor,
    blocks: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_TABLE: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    ADDRESS_BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OWN_COLUMNS: tl.constexpr,
) -> None:
    block = blocks + 4 * tl.program_id(0)
    target = targets + 3 * tl.program_id(1)
    length = tl.load(block + 1)
    outputs = tl.load(target + 2)
    own_start = tl.program_id(2) * OWN_COLUMNS
    if (length == 0) | (own_start >= outputs):
        return
    address = (tl.load(block + 2).to(tl.int64) << ADDRESS_BITS) + tl.load(block + 3)
    entry = address.to(tl.pointer_type(tl.int64)) + 3 * tl.load(target)
    kind: tl.constexpr = out.dtype.element_ty
    down = tl.multiple_of(tl.load(entry).to(tl.pointer_type(kind)), 16)
    up = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(kind)), 16)
    chunks = tl.load(entry + 2)

    row = (tl.load(block) + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    exists = (tl.arange(0, ROWS) < length)[:, None]
    rank = tl.arange(0, CHUNK)
    own_out = out + row * OUT_STRIDE + tl.load(target + 1)
    padded_outputs = (outputs + (CHUNK - 1)) // CHUNK * CHUNK
    for chunk in range(chunks):
        own_down = down + chunk * INPUTS * CHUNK + rank[None, :]
        if IS_TABLE:
            low = tl.load(own_down + tl.load(x + row, exists, 0) * CHUNK, exists, 0.0)
        else:
            sums = tl.zeros([ROWS, CHUNK], tl.float32)
            for at in range(0, INPUTS, DEPTH):
                depth = at + tl.arange(0, DEPTH)
                in_x = exists & (depth[None, :] < INPUTS)
                left = tl.load(x + row * INPUTS + depth[None, :], in_x, 0.0).to(kind)
                right = tl.load(own_down + depth[:, None] * CHUNK, depth[:, None] < INPUTS, 0.0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            low = sums.to(kind)
        own_up = up + chunk * padded_outputs * CHUNK + rank[:, None] * CHUNK
        for start in range(own_start, tl.minimum(outputs, own_start + OWN_COLUMNS), COLUMNS):
            column = (start + tl.arange(0, COLUMNS))[None, :]
            places = column // CHUNK * (CHUNK * CHUNK) + column % CHUNK
            wide = tl.load(own_up + places, column < padded_outputs, 0.0)
            in_out = exists & (column < outputs)
            before = tl.load(own_out + column, in_out, 0.0).to(tl.float32)
            tl.store(own_out + column, tl.dot(low, wide, before, input_precision="ieee"), in_out)
        tl.debug_barrier()  # the next chunk reads what this one has written
