"""What adapters add to a product. `adapters/weights.py` has the layout of their matrices."""

from typing import Any, NamedTuple

from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from lmworker.runtime.adapters.weights import CHUNK, CHUNKS, DOWN, UP
from lmworker.runtime.engines.native import thread_pool
from lmworker.runtime.engines.native.build import operation
from lmworker.runtime.engines.native.simd import (
    LANES,
    Array,
    Vector,
    kernel,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
)
from lmworker.runtime.engines.native.step import ADDRESS, OTHER_ROW, ROW, Step
from lmworker.runtime.engines.native.thread_pool import Thread

NUMBER, FIRST_COLUMN, INPUTS, OUTPUTS = range(4)
"""The columns of `Adapt.targets`."""
_AHEAD = 2048
assert CHUNK == LANES


class Adapt(NamedTuple):
    """out = each row's adapter's product, for the rows that have one."""

    out: Array  # float32, with a vector to spare at the end of each row unless it is a table's
    inputs: Array
    targets: Array  # [targets, 4]
    is_head: bool
    like_weights: Array  # empty, with the dtype of the adapters' matrices
    widened: Array  # [threads, 2, inputs]
    low: Array  # [threads, 2 * CHUNK]


@operation
def adapt(thread: Thread, step: Step, op: Adapt) -> None:
    """An item is two rows with one adapter, which then share each read of its weights."""
    pairs = step.output_pairs if op.is_head else step.token_pairs
    x = op.widened[thread_pool.number(thread)]
    low = op.low[thread_pool.number(thread)]
    while thread_pool.take(thread, len(pairs)):
        if not thread_pool.claim(thread):
            continue
        pair = pairs[thread_pool.taken(thread)]
        row, other = op.out[pair[ROW]], op.out[pair[OTHER_ROW]]
        for at in range(0, len(row), LANES):
            store(row, at, splat(0.0))
            store(other, at, splat(0.0))
        for at in range(0, x.shape[1], LANES):
            store(x[0], at, load(op.inputs[pair[ROW]], at))
            store(x[1], at, load(op.inputs[pair[OTHER_ROW]], at))
        for target in op.targets:
            entry = _array_at(pair[ADDRESS], pairs)[3 * target[NUMBER] :]
            down = _array_at(entry[DOWN], op.like_weights)
            up = _array_at(entry[UP], op.like_weights)
            width = (target[OUTPUTS] + LANES - 1) // LANES * LANES
            first = target[FIRST_COLUMN]
            for chunk in range(entry[CHUNKS]):
                own, others = _times(
                    x[0], x[1], down[chunk * target[INPUTS] * CHUNK :], target[INPUTS]
                )
                store(low, 0, own)
                store(low, CHUNK, others)
                _expand(row[first:], other[first:], low, up[chunk * width * CHUNK :], width)


class AdaptTable(NamedTuple):
    """out += each row's adapter's row for its id, times `scale`"""

    out: Array
    number: int
    ids: int
    scale: float
    like_weights: Array
    low: Array


@operation
def adapt_table(thread: Thread, step: Step, op: AdaptTable) -> None:
    """The same for an embedding table."""
    pairs = step.token_pairs
    low = op.low[thread_pool.number(thread)]
    width = op.out.shape[1]
    while thread_pool.take(thread, len(pairs)):
        if not thread_pool.claim(thread):
            continue
        pair = pairs[thread_pool.taken(thread)]
        entry = _array_at(pair[ADDRESS], pairs)[3 * op.number :]
        down = _array_at(entry[DOWN], op.like_weights)
        up = _array_at(entry[UP], op.like_weights)
        for chunk in range(entry[CHUNKS]):
            for side in range(2):
                at = (chunk * op.ids + step.ids[pair[ROW + side]]) * CHUNK
                store(low, side * CHUNK, load(down, at) * splat(op.scale))
            row, other = op.out[pair[ROW]], op.out[pair[OTHER_ROW]]
            _expand(row, other, low, up[chunk * width * CHUNK :], width)


@kernel
def _expand(row: Array, other: Array, low: Array, up: Array, width: int) -> None:
    """The two rows may be the same one, so both are read before either is written."""
    for at in range(0, width, LANES):
        own, others = _times(low, low[CHUNK:], up[at * CHUNK :], CHUNK)
        own = own + load(row, at)
        others = others + load(other, at)
        store(row, at, own)
        store(other, at, others)


@kernel
def _times(a: Array, b: Array, matrix: Array, count: int) -> tuple[Vector, Vector]:
    """Two rows of `count` numbers times a matrix [count, LANES]. Each has four sums going."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
    whole = count // 4 * 4
    for k in range(0, whole, 4):
        prefetch(matrix, k * LANES + _AHEAD)
        prefetch(matrix, (k + 2) * LANES + _AHEAD)
        a0, b0 = _added(a0, b0, a, b, matrix, k)
        a1, b1 = _added(a1, b1, a, b, matrix, k + 1)
        a2, b2 = _added(a2, b2, a, b, matrix, k + 2)
        a3, b3 = _added(a3, b3, a, b, matrix, k + 3)
    for k in range(whole, count):
        a0, b0 = _added(a0, b0, a, b, matrix, k)
    return (a0 + a1) + (a2 + a3), (b0 + b1) + (b2 + b3)


@kernel
def _added(
    of_a: Vector, of_b: Vector, a: Array, b: Array, matrix: Array, k: int
) -> tuple[Vector, Vector]:
    weights = load(matrix, k * LANES)
    at = types.uint64(k)  # or Numba would test each index for being negative
    return multiply_add(splat(a[at]), weights, of_a), multiply_add(splat(b[at]), weights, of_b)


def _typed_array_at(_: Any, address: Any, like: Any) -> Any:
    """The memory at an address, as a flat array of another's dtype and of no known end."""
    kind = types.Array(like.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        itemsize = cgutils.intp_t(like.dtype.bitwidth // 8)
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [cgutils.intp_t(2**48)], [itemsize], itemsize, meminfo=None)
        return array._getvalue()

    return kind(address, like), generate


_array_at: Any = intrinsic(_typed_array_at)
