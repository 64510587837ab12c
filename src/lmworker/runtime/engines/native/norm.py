"""RMSNorm."""

import math

from lmworker.runtime.engines.native.simd import LANES, Array, kernel, load, splat, store, total


@kernel
def normalise(out: Array, row: Array, weight: Array, epsilon: float) -> None:
    """out = row / sqrt(mean(row^2) + epsilon) * weight, over the length of `weight`"""
    squares = splat(0.0)
    for at in range(0, len(weight), LANES):
        squares = squares + load(row, at) * load(row, at)
    scale = splat(1 / math.sqrt(total(squares) / len(weight) + epsilon))
    for at in range(0, len(weight), LANES):
        store(out, at, load(row, at) * scale * load(weight, at))
