"""Glow's form of a scale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src.arguments.entry import concrete
from jconv._src.arguments.qarray import check_scale
from jconv._src.errors import BadTypeError, BadValueError, names_errors
from jconv._src.ops.quant.arithmetic import multiply_and_shift, shift_left, significand_and_exponent


class FixedPoint(NamedTuple):
    """Scales an int32 v as `((v >> pre_shift)*multiplier + 2**post_shift // 2) >> post_shift`.

    >>> import jconv, numpy as np
    >>> tenth = jconv.quant.FixedPoint.from_scale(0.1)
    >>> [int(field) for field in tenth], tenth.apply(np.int32([14, 15, -1000])).tolist()
    ([0, 12, 410], [1, 2, -100])

    Each field is an integer, or one per channel.

    Attributes:
        pre_shift: The bits dropped before multiplying.
        post_shift: The bits rounded away afterwards.
        multiplier: The integer factor.
    """

    pre_shift: Any
    post_shift: Any
    multiplier: Any

    @classmethod
    @names_errors
    def from_scale(cls, m: ArrayLike) -> "FixedPoint":
        """The parameters that Glow gives the float32 scale `m`, which may be traced."""
        check_scale("m", m)
        return _from_scale(jnp.asarray(m, np.float32))

    @names_errors
    def apply(self, values: ArrayLike) -> Array:
        """Scale integers. Where Glow's int32 would overflow, the result is exact or saturates."""
        check_fields("FixedPoint", self)
        check_int32("values", values)
        return _apply(*(jnp.asarray(array, np.int32) for array in (values, *self)))


def check_int32(name: str, value: Any) -> None:
    known = concrete(name, value)
    dtype = value.dtype if known is None else known.dtype
    if not jnp.issubdtype(dtype, jnp.integer):
        raise BadTypeError(f"{name} must hold integers, not {dtype}.")
    if known is not None and not np.array_equal(known, known.astype(np.int32)):
        raise BadValueError(f"{name} must fit int32, but it reaches {np.abs(known).max()}.")


def check_fields(name: str, fixed_point: Any) -> None:
    if not isinstance(fixed_point, FixedPoint):
        raise BadTypeError(f"{name} must be a FixedPoint, not {type(fixed_point).__name__}.")
    for field, value in fixed_point._asdict().items():
        check_int32(f"{name}.{field}", value)
        if (
            field != "multiplier"
            and (known := concrete(field, value)) is not None
            and (known < 0).any()
        ):
            raise BadValueError(f"{name}.{field} must not be negative, but it is {known}.")


@jax.jit
def _from_scale(m: Array) -> FixedPoint:
    significand, exponent = significand_and_exponent(m)
    post = jnp.maximum(jnp.maximum(0, -1 - exponent), jnp.minimum(15, 8 - exponent))
    # m * 2**(post + pre) should reach 255, which takes an exponent of 8, or rarely of 7.
    wanted = 8 - (significand >= 255 << 16).astype(np.int32)
    pre = jnp.clip(wanted - exponent - post, 0, post // 2)
    is_power_of_two = significand == 2**23
    pre = jnp.where(is_power_of_two, 0, pre)
    post = jnp.where(is_power_of_two, jnp.maximum(-exponent, 0), post)
    dropped = 23 - (exponent + post + pre)
    rounded = multiply_and_shift(significand, jnp.ones_like(significand), jnp.maximum(dropped, 0))
    return FixedPoint(pre, post, shift_left(rounded, jnp.maximum(-dropped, 0)))


@jax.jit
def _apply(*arrays: Array) -> Array:
    values, pre, post, multiplier = jnp.broadcast_arrays(*arrays)
    return multiply_and_shift(values >> jnp.minimum(pre, 31), multiplier, post)
