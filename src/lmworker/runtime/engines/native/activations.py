"""The nonlinear functions, on vectors."""

import math

from lmworker.runtime.engines.families.ops import Activation
from lmworker.runtime.engines.native.simd import Vector, exp, kernel, larger, multiply_add, splat

_GELU_TANH = int(Activation.GELU_TANH)
_SIGMOID = int(Activation.SIGMOID)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_LOG_OF_THE_PEAK = -math.log(2 * math.pi) / 2  # of the normal density


@kernel
def silu(x: Vector) -> Vector:
    """x * sigmoid(x)"""
    return x / (splat(1.0) + exp(splat(0.0) - x))


@kernel
def sigmoid(x: Vector) -> Vector:
    """1 / (1 + e^-x)"""
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@kernel
def activate(x: Vector, activation: int) -> Vector:
    """Any `Activation`. GELU's (1 + tanh(y)) / 2 is sigmoid(2y)."""
    inner = x
    if activation == _GELU_TANH:
        inner = x * (splat(_GELU_SCALE) + splat(_GELU_SCALE * 0.044715) * x * x)
    factor = splat(1.0) if activation == _SIGMOID else x
    return factor / (splat(1.0) + exp(splat(0.0) - inner))


@kernel
def gelu(x: Vector) -> Vector:
    """The exact GELU, by Abramowitz and Stegun's 26.2.17, whose error is below 1e-7."""
    zero = splat(0.0)
    size = larger(x, zero - x)
    t = splat(1.0) / multiply_add(size, splat(0.2316419), splat(1.0))
    series = multiply_add(t, splat(1.330274429), splat(-1.821255978))
    series = multiply_add(series, t, splat(1.781477937))
    series = multiply_add(series, t, splat(-0.356563782))
    series = multiply_add(series, t, splat(0.319381530))
    density = exp(multiply_add(x * x, splat(-0.5), splat(_LOG_OF_THE_PEAK)))
    return larger(x, zero) - size * density * series * t


@kernel
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return splat(cap) - splat(2 * cap) / (splat(1.0) + exp(x * splat(2 / cap)))
