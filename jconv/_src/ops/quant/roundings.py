"""How each runtime scales int32 sums and rounds an activation's bounds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.fence import fenced
from jconv._src.core.target import UNKNOWN_TARGET
from jconv._src.ops.quant.arithmetic import (
    add_zero_point,
    divide,
    multiply_and_shift,
    round_to_int32,
    shift_left,
    significand_and_exponent,
    wide_product,
)
from jconv._src.ops.quant.fixed_point import FixedPoint

Factors = Sequence[Array]  # Of int32.


class Rounding(NamedTuple):
    factors: Callable[[Array, Array, Array], Factors]  # s_x, s_w, s_y
    leak_factors: Callable[[float], Factors]  # alpha
    scale: Callable[..., Array]  # values, *factors
    bound: Callable[[Array, Array], Array]  # a real bound over s_y, z_y


def _onnx_factors(factor: Array) -> Factors:
    """The bits of a float32. An infinite one would make a NaN of 0."""
    largest = np.finfo(np.float32).max
    return [lax.bitcast_convert_type(jnp.clip(factor, -largest, largest), np.int32)]


def _onnx_scale(values: Array, factor: Array) -> Array:
    return round_to_int32(values.astype(np.float32) * lax.bitcast_convert_type(factor, np.float32))


def glow_parameters(m: Array) -> FixedPoint:
    return FixedPoint(*fenced(UNKNOWN_TARGET, lambda: jnp.stack(FixedPoint.from_scale(m))))


def _tflite_factors(*scales: Array) -> Factors:
    return list(
        fenced(UNKNOWN_TARGET, _tflite_parameters, jnp.stack(jnp.broadcast_arrays(*scales)))
    )


def _tflite_parameters(scales: Array) -> Array:
    """TFLite's 31-bit multiplier and exponent of the float64 s_x*s_w/s_y, by long division."""
    (x, w, divisor), (x_exponent, w_exponent, y_exponent) = significand_and_exponent(scales)
    high, low = wide_product(x, w)
    divisor, remainder = divisor.astype(np.uint32), high.astype(np.uint32)
    quotient = jnp.zeros_like(low)
    for position in (24, 16, 8, 0):
        digit, remainder = jnp.divmod(remainder << 8 | (low >> position) & 255, divisor)
        quotient = quotient << 8 | digit
    missing = lax.clz(quotient) - 1  # From 6 to 8 bits.
    digit, remainder = jnp.divmod(remainder << missing, divisor)
    # float64 has rounded first, which lifts a fraction within 2**-23 of a half onto it.
    rounds_up = 2 * remainder + (divisor >> 22) >= divisor
    multiplier = (quotient << missing | digit) + rounds_up.astype(np.uint32)
    carry = multiplier >> 31
    exponent = x_exponent + w_exponent - y_exponent + 8 - missing.astype(np.int32)
    return jnp.stack([(multiplier >> carry).astype(np.int32), exponent + carry.astype(np.int32)])


def _tflite_leak_factors(alpha: float) -> Factors:
    fraction, exponent = math.frexp(alpha)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    carry = multiplier >> 31
    return jnp.int32(multiplier >> carry), jnp.int32(exponent + carry)


def _round_twice(values: Array, multiplier: Array, exponent: Array) -> Array:
    high = multiply_and_shift(
        shift_left(values, jnp.maximum(exponent, 0)), multiplier, jnp.int32(31)
    )
    # `high` is never -2**31, so its magnitude fits.
    magnitude = multiply_and_shift(jnp.abs(high), jnp.int32(1), jnp.maximum(-exponent, 0))
    return jnp.sign(high) * magnitude


ROUNDINGS = {
    "onnx": Rounding(
        factors=lambda x, weight, out: _onnx_factors(divide(x * weight, out)),
        leak_factors=lambda alpha: _onnx_factors(jnp.float32(alpha)),
        scale=_onnx_scale,
        bound=lambda steps, zero: add_zero_point(round_to_int32(steps), zero),
    ),
    "glow": Rounding(
        factors=lambda x, weight, out: glow_parameters(divide(x * weight, out)),
        leak_factors=lambda alpha: glow_parameters(jnp.float32(alpha)),
        scale=lambda values, *factors: FixedPoint(*factors).apply(values),
        bound=lambda steps, zero: round_to_int32(steps + zero.astype(np.float32)),
    ),
    "tflite": Rounding(
        factors=_tflite_factors,
        leak_factors=_tflite_leak_factors,
        scale=_round_twice,
        bound=lambda steps, zero: add_zero_point(lax.round(steps).astype(np.int32), zero),
    ),
}
