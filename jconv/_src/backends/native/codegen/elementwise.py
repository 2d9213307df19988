"""An epilogue's operations, on vectors. A NaN stays a NaN in each."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly

from jconv._src.backends.native.codegen.ir import Value

TRANSCENDENTAL = ("tanh", "sigmoid", "logistic", "silu", "erf", "erfc")


def on_vectors(op: Any, *values: Value) -> Value:
    """For a term of a `spelled` formula."""
    return _FUNCTIONS[op](*values)


def _extreme(is_max: bool, a: Value, b: Value) -> Value:
    """As lax has it, -0.0 is less than 0.0."""
    f, (y, other) = a.f, (b, a) if a.is_literal else (a, b)
    choose = f.maximum if is_max else f.minimum
    if other.is_literal:
        if (other.name == f.literal(y.type, 0.0).name) != is_max:
            return choose(other, y)  # `y` wins a tie, and as a NaN.
        return f.where(y <= other if is_max else y >= other, other, y)
    bits = [value.view(f"i{y.type.bits}") for value in (y, other)]
    tie = (operator.and_ if is_max else operator.or_)(*bits).view(y.type.element)
    return f.where(y.equals(other), tie, f.where(y.equals(y), choose(y, other), y))


def _tanh(y: Value) -> Value:
    power, rest = _exponential(y.apply("fabs") * -2)
    less_one = power.apply("fma", rest, power - 1)
    return (less_one / (less_one + 2)).apply("copysign", y)


def _fitted(function: Callable[[float], float], x: Value, low: float, high: float) -> Value:
    """The polynomial that interpolates a smooth function, as closely as the type can tell."""
    series = Chebyshev.interpolate(np.vectorize(function), 30, (low, high))
    kept = series.trim(max(np.finfo(f"float{x.type.bits}").eps / 16, 2e-15))
    shift, scale = kept.mapparms()
    *rest, last = cheb2poly(kept.coef)
    x, total = x.apply("fma", scale, shift), x.f.literal(x.type, last)
    for coefficient in reversed(rest):
        total = total.apply("fma", x, coefficient)
    return total


def _erfc(y: Value) -> Value:
    """For z >= 0 it is t * exp(-z^2) times a smooth function of t = 2 / (2 + z)."""

    def smooth(t: float) -> float:
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z) / t

    z = y.apply("fabs")
    t, (power, rest) = 2 / (z + 2), _exponential(-z * z)
    tail = t * _fitted(smooth, t, 2 / (2 + _ERFC_UNDERFLOWS), 1) * power.apply("fma", rest, power)
    return y.f.where(y < 0, 2 - tail, y.f.where(y.equals(0), 1, tail))


def _erf(y: Value) -> Value:
    near_zero = y * _fitted(lambda square: math.erf(square**0.5) / square**0.5, y * y, 0, 1)
    return y.f.where(y * y < 1, near_zero, 1 - _erfc(y))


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
_ERFC_UNDERFLOWS = 26
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "gt", "ge", "lt", "le")
    },
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "at_least": lambda y, bound: y.f.maximum(bound, y),
    "at_most": lambda y, bound: y.f.minimum(bound, y),
    "select_n": lambda which, *cases: which.f.where(which, *cases[::-1]),
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "eq": Value.equals,
    "abs": lambda y: y.apply("fabs"),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "logistic": _sigmoid,
    "silu": lambda y: y * _sigmoid(y),
    "erf": _erf,
    "erfc": _erfc,
}
