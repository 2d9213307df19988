"""The activations, on vectors. A NaN stays a NaN in each."""

import math

import numpy as np

from jconv._src.backends.native.codegen.ir import Value
from jconv._src.core.activations import Clip, LeakyRelu


def activate(activation: str | Clip | LeakyRelu | None, y: Value) -> Value:
    f = y.f
    match activation:
        case "relu":
            return f.maximum(0, y)
        case "relu6":
            return f.clamp(y, 0, 6)
        case Clip(low, high):
            return f.clamp(y, low, high)
        case LeakyRelu(alpha):
            return f.where(y > 0, y, y * alpha)
        case "tanh":
            power, rest = _exponential(y.apply("fabs") * -2)
            less_one = power.apply("fma", rest, power - 1)
            return (less_one / (less_one + 2)).apply("copysign", y)
        case "sigmoid":
            return _sigmoid(y)
        case "silu":
            return y * _sigmoid(y)
    assert activation is None, activation
    return y


def _sigmoid(y: Value) -> Value:
    power, rest = _exponential(-y.apply("fabs"))
    small = power.apply("fma", rest, power)
    return y.f.where(y < 0, small, 1) / (small + 1)


def _exponential(y: Value) -> tuple[Value, Value]:
    """For y <= 0, a power of two and a small rest such that exp(y) = power * (1 + rest)."""
    f, info = y.f, np.finfo(f"float{y.type.bits}")
    least = info.minexp - 1  # This exponent has the bits of 0.
    y = f.maximum(least * math.log(2), y)
    # Adding this rounds to an integer, which the lowest bits then hold with the exponent's bias.
    rounder = 1.5 * 2**info.nmant - least
    biased = y.apply("fma", 1 / math.log(2), rounder)
    exponent = biased - rounder
    # The logarithm of 2, in a part whose products are exact and a remainder.
    reduced = exponent.apply("fma", -_LN2_REST, exponent.apply("fma", -_LN2_HEAD, y))
    degree = 7 if y.type.bits == 32 else 13
    series = f.literal(y.type, 1 / math.factorial(degree))
    for n in range(degree - 1, 0, -1):
        series = series.apply("fma", reduced, 1 / math.factorial(n))
    power = (biased.view(f"i{y.type.bits}") << info.nmant).view(y.type.element)
    return power, series * reduced


_LN2_HEAD, _LN2_REST = 355 / 512, -2.1219444005469058e-4
