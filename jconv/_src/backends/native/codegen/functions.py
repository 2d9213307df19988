"""Transcendental functions of vectors, named as in lax. Like XLA's, they flush subnormals."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jconv._src.backends.native.codegen.ir import Value, Variable

# The logarithm of 2, in a part whose products with exponents are exact, and a remainder.
_LN2_HEAD, _LN2_REST = 355 / 512, -2.1219444005469058e-4
_PI_DIGITS = 0x3243F6A8885A308D313198A2E03707344A4093822299F31D008  # Times 2 ** 200.
_REDUCIBLE_ANGLE = 2.0**20
_ERFC_UNDERFLOWS = {32: 9.3, 64: 26.5}


def _info(y: Value) -> np.finfo:
    return np.finfo(f"float{y.type.bits}")


def _bits(y: Value) -> Value:
    return y.view(f"i{y.type.bits}")


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.f.literal(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fma", x, coefficient)
    return total


@cache
def _economized(taylor: tuple[float, ...], low: float, high: float, error: float) -> list[float]:
    """A polynomial of lower degree that stays within this error on the interval."""
    series = Polynomial(taylor).convert(domain=(low, high), kind=Chebyshev)
    dropped = series - series.trim(error)  # Converting only this keeps the last digits.
    kept = Polynomial(taylor) - dropped.convert(kind=Polynomial)
    return kept.coef[: len(series.trim(error))].tolist()


def _series(x: Value, term: Callable[[int], float], low: float, high: float, ulps: float) -> Value:
    taylor = tuple(map(term, range(20)))
    return _horner(x, _economized(taylor, low, high, ulps * float(_info(x).eps)))


def _fitted(function: Callable[[float], float], x: Value, low: float, high: float) -> Value:
    """The polynomial that interpolates a smooth function, as closely as the type can tell."""
    exact = np.vectorize(function)
    series = Chebyshev.interpolate(exact, 25, (low, high))
    series += Chebyshev.interpolate(lambda t: exact(t) - series(t), 25, (low, high))  # Rounding.
    kept = series.trim(_info(x).eps / 16)
    shift, scale = kept.mapparms()
    powers = Chebyshev(kept.coef).convert(kind=Polynomial)
    return _horner(x.apply("fma", scale, shift), list(map(float, powers.coef.real)))


def _rounder(y: Value) -> float:
    """Adding this rounds to an integer, which the lowest bits then hold with an exponent's bias."""
    return 1.5 * 2 ** _info(y).nmant + _info(y).maxexp - 1


def _power(biased: Value) -> Value:
    """Of two. The least is 0, and the greatest infinite."""
    return (_bits(biased) << _info(biased).nmant).view(biased.type.element)


def _exponential(y: Value, may_be_positive: bool = True) -> tuple[Value, Value]:
    """An exponent plus the rounder, and a small rest, such that exp(y) = power * (1 + rest)."""
    f, info = y.f, _info(y)
    y = f.maximum((info.minexp - 1) * math.log(2), y)
    y = f.minimum((info.maxexp + 0.25) * math.log(2), y) if may_be_positive else y
    biased = y.apply("fma", 1 / math.log(2), _rounder(y))
    exponent = biased - _rounder(y)
    reduced = exponent.apply("fma", -_LN2_REST, exponent.apply("fma", -_LN2_HEAD, y))
    series = _series(reduced, lambda n: 1 / math.factorial(n + 2), -0.347, 0.347, 1)
    return biased, series.apply("fma", reduced * reduced, reduced)


def _exp_minus(y: Value, amount: float) -> Value:
    """The greatest finite results have an infinite power, which is taken as two factors."""
    biased, rest = _exponential(y)
    finite = y.f.minimum(_rounder(y) + _info(y).maxexp - 1, biased)
    power = _power(finite)
    return power.apply("fma", rest, power - amount if amount else power) * (biased - finite + 1)


def exp(y: Value) -> Value:
    return _exp_minus(y, 0)


def expm1(y: Value) -> Value:
    return _exp_minus(y, 1).apply("copysign", y)


def tanh(y: Value) -> Value:
    biased, rest = _exponential(y.apply("fabs") * -2, False)
    less_one = _power(biased).apply("fma", rest, _power(biased) - 1)
    return (less_one / (less_one + 2)).apply("copysign", y)


def logistic(y: Value) -> Value:
    biased, rest = _exponential(-y)
    return 1 / _power(biased).apply("fma", rest + 1, 1)


def _tail(z: Value) -> Value:
    """erfc(z) for z >= 0: t * exp(-z^2) times a smooth function of t = 2 / (2 + z)."""

    def smooth(t: float) -> float:
        z = 2 / t - 2
        lost = float(Fraction(z) ** 2 - Fraction(z * z))
        return math.erfc(z) * math.exp(z * z) * (1 + lost) / t

    highest = _ERFC_UNDERFLOWS[z.type.bits]
    z = z.f.minimum(highest + 1, z)
    t, exponent = 2 / (z + 2), z * -z
    biased, rest = _exponential(exponent, False)
    # What the square and the quotient lost. The result changes by about as much as each.
    lost = z.apply("fma", z, exponent) + t.apply("fma", z, t.apply("fma", 2, -2))
    rest = lost.apply("fma", -1 - rest, rest)
    factor = t * _fitted(smooth, t, 2 / (2 + highest), 1)
    return factor.apply("fma", rest, factor) * _power(biased)


def erfc(y: Value) -> Value:
    tail = _tail(y.apply("fabs"))
    return y.f.where(y < 0, 2 - tail, y.f.where(y.equals(0), 1, tail))


def erf(y: Value) -> Value:
    def term(n: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1)

    far = (1 - _tail(y.apply("fabs"))).apply("copysign", y)
    return y.f.where(y * y < 1, y * _series(y * y, term, 0, 1, 0.1), far)


def _logarithm(y: Value, correction: Value | None = None) -> Value:
    """With y = 2^e * (1 + m) and s = m / (2 + m), it is e * log(2) + 2 * atanh(s)."""
    f, info, element = y.f, _info(y), y.type.element
    least = int(np.array(0.5**0.5, info.dtype).view(f"i{info.bits // 8}"))
    shift = (_bits(y) - least) >> info.nmant
    m = (_bits(y) - (shift << info.nmant)).view(element) - 1
    exponent, s = shift.cast("trunc", "i32").cast("sitofp", element), m / (m + 2)
    series = _series(s * s, lambda n: 2 / (2 * n + 3), 0, 0.0295, 2)
    small = s * series.apply("fma", s * s, -m)  # For 2s = m - sm.
    small = small if correction is None else small + correction
    result = exponent.apply("fma", _LN2_HEAD, exponent.apply("fma", _LN2_REST, small) + m)
    at_an_end = f.where(y < 0, math.nan, f.where(y < 1, -math.inf, y))
    return f.where((y >= float(info.tiny)) & (y < math.inf), result, at_an_end)


def log(y: Value) -> Value:
    return _logarithm(y)


def log1p(y: Value) -> Value:
    near = y + 1
    return _logarithm(near, (y - (near - 1)) / near).apply("copysign", y)


@cache
def _parts_of_a_right_angle(dtype: np.dtype) -> list[float]:
    parts, rest = [], _PI_DIGITS
    for _ in range(3):
        parts.append(float(dtype.type(rest / 2**201)))
        rest -= int(parts[-1] * 2**201)
    return parts


def _wave(name: str, y: Value) -> Value:
    """The sine or the cosine of what is left beyond the nearest multiple of a right angle."""
    f, info, size = y.f, _info(y), y.apply("fabs")
    rounder = 1.5 * 2**info.nmant + (name == "cos")
    biased, angle = size.apply("fma", 2 / math.pi, rounder), size
    for part in _parts_of_a_right_angle(info.dtype):
        angle = (biased - rounder).apply("fma", -part, angle)
    square, quarters = angle * angle, _bits(biased)

    def series(first: int) -> Value:
        return _series(square, lambda n: -((-1) ** n) / math.factorial(2 * n + first), 0, 0.8, 0.2)

    sine, cosine = series(3).apply("fma", square * angle, angle), series(2).apply("fma", square, 1)
    sign = (quarters >> 1) << (info.bits - 1)
    sign = sign if name == "cos" else sign ^ _bits(y) ^ _bits(size)
    unsigned = f.where((quarters & 1).equals(0), sine, cosine)
    result = Variable((_bits(unsigned) ^ sign).view(y.type.element))
    is_huge = size > _REDUCIBLE_ANGLE
    with f.when(is_huge.reduce("or")):  # The C library takes them lane by lane.
        result.set(f.where(is_huge, y.apply(name), result.get()))
    return result.get()


sin, cos = partial(_wave, "sin"), partial(_wave, "cos")
