"""Exact arithmetic in 32 bits, so that nothing needs `jax_enable_x64`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

INT32_MIN, INT32_MAX = np.int32(-(2**31)), np.int32(2**31 - 1)


def divide(numerator: Array, denominator: Array) -> Array:
    """A true division. Left alone, XLA would multiply by the reciprocal, which rounds twice."""
    operands = lax.optimization_barrier(jnp.broadcast_arrays(numerator, denominator))
    return lax.optimization_barrier(lax.div(*operands))


def significand_and_exponent(value: Array) -> tuple[Array, Array]:
    """The integers with value = significand * 2**(exponent - 23), for a positive float32."""
    bits = lax.bitcast_convert_type(value, np.int32)
    return (bits & (2**23 - 1)) | 2**23, (bits >> 23) - 127


def wide_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The high int32 and low uint32 words of the product of two int32 arrays."""
    ua, ub = a.astype(np.uint32), b.astype(np.uint32)
    a_high, a_low, b_high, b_low = ua >> 16, ua & 0xFFFF, ub >> 16, ub & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    high = (a_high * b_high + (first >> 16) + (second >> 16)).astype(np.int32)
    return high - jnp.where(a < 0, b, 0) - jnp.where(b < 0, a, 0), ua * ub


def multiply_and_shift(value: Array, multiplier: Array, shift: Array) -> Array:
    """(value*multiplier + 2**shift // 2) >> shift without overflow, saturated to int32."""
    high, low = wide_product(value, multiplier)
    # Shift by one bit less; the bit that is then lowest says whether to round up.
    early = jnp.maximum(shift - 1, 0)
    high, low = _shift_right(high, low, early)
    rounds_up = jnp.where(shift > 0, low & 1, 0)
    high, low = _shift_right(high, low, shift - early)
    low = low + rounds_up
    high = high + (low < rounds_up).astype(np.int32)
    result = low.astype(np.int32)
    return jnp.where(high == result >> 31, result, jnp.where(high < 0, INT32_MIN, INT32_MAX))


def _shift_right(high: Array, low: Array, count: Array) -> tuple[Array, Array]:
    within = jnp.minimum(count, 31)
    bits = within.astype(np.uint32)
    joined = (low >> bits) | (high.astype(np.uint32) << 1 << (31 - bits))
    from_high = (high >> jnp.clip(count - 32, 0, 31)).astype(np.uint32)
    return high >> within, jnp.where(count < 32, joined, from_high)


def shift_left(value: Array, count: Array) -> Array:
    """value * 2**count, saturated to int32."""
    count = jnp.minimum(count, 31)
    shifted = value << count
    return jnp.where(shifted >> count == value, shifted, jnp.where(value < 0, INT32_MIN, INT32_MAX))


def saturate(wrapped: Array, estimate: Array) -> Array:
    """Where its float32 `estimate` shows that an int32 sum has wrapped, take the nearest bound."""
    overflowed = jnp.abs(estimate - wrapped.astype(np.float32)) > 2.0**31
    return jnp.where(overflowed, jnp.where(estimate < 0, INT32_MIN, INT32_MAX), wrapped)


def round_to_int32(value: Array) -> Array:
    """Round half to even. XLA's conversion saturates, and makes NaN 0."""
    return jnp.rint(value).astype(np.int32)


def add_zero_point(value: Array, zero_point: Array) -> Array:
    """Add without wrapping."""
    low, high = INT32_MIN - jnp.minimum(zero_point, 0), INT32_MAX - jnp.maximum(zero_point, 0)
    return jnp.clip(value, low, high) + zero_point


def clamp_to(value: Array, dtype: np.dtype) -> Array:
    return jnp.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
