"""From floats to integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import concrete, public_op
from jconv._src.arguments.operands import as_array, read_dtype
from jconv._src.arguments.qarray import (
    QArray,
    along,
    check_scale,
    check_zero_point,
    read_axis,
    read_parameter,
)
from jconv._src.arguments.windows import read_flag
from jconv._src.core.dtypes import common_dtype
from jconv._src.errors import BadTypeError, BadValueError, names_errors
from jconv._src.ops.quant.arithmetic import add_zero_point, clamp_to, divide, round_to_int32


@names_errors
def quantize(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike = np.int8,
    axis: int | None = None,
    symmetric: bool = False,
) -> QArray:
    """Round `x / scale` half to even, add the zero point, and clamp to `dtype`.

    >>> import jconv, numpy as np
    >>> jconv.quant.quantize(np.float32([-1, 0.25, 99]), 0.5, 0).values.tolist()
    [-2, 0, 127]

    Args:
        x: Real numbers.
        scale: A number, or one per channel. None spreads the range of `x`, widened to hold 0, over
            the dtype.
        zero_point: The same. None puts the low end of that range at the dtype's minimum.
        dtype: int8 or uint8; with a given scale also int32, whose zero point is by default 0.
        axis: The channel axis, if the parameters are per channel.
        symmetric: Put the zero point in the middle of the dtype, and max|x| 127 steps from it.

    Returns:
        A `QArray` with the shape of `x`.
    """
    quantized, _ = _quantize(x, scale, zero_point, dtype, axis, symmetric)
    if (known := concrete("scale", quantized.scale)) is not None and not np.isfinite(known).all():
        raise BadValueError("x holds an inf or a NaN, so its range gives no scale. Pass scale.")
    return quantized


@names_errors
def fake_quantize(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike = np.int8,
    axis: int | None = None,
    symmetric: bool = False,
) -> Array:
    """`quantize(x, ...).dequantize()` in the dtype of `x`, with a straight-through gradient.

    >>> import jconv, numpy as np
    >>> jconv.quant.fake_quantize(np.float32([-1, 0.3, 99]), 0.5, 0).tolist()
    [-1.0, 0.5, 63.5]

    The gradient is 1, or 0 where the clamp acts, as in PyTorch. None flows to the scale.

    Args:
        x: Real numbers.
        scale: A number, one per channel, or None for one from the range of `x`.
        zero_point: The same.
        dtype: The integer type whose range clamps the values.
        axis: The channel axis, if the parameters are per channel.
        symmetric: Put the zero point in the middle of the dtype.

    Returns:
        An array with the shape of `x`.
    """
    return _quantize(x, scale, zero_point, dtype, axis, symmetric, fake=True)[1]


def _read_dtype(dtype: Any) -> np.dtype:
    if (dtype := read_dtype("dtype", dtype)) not in (np.int8, np.uint8, np.int32):
        raise BadTypeError(f"dtype must be int8, uint8 or int32, not {dtype}.")
    return dtype


def _check_values(given: dict[str, Any]) -> None:
    check_scale("scale", given["scale"])
    if given["zero_point"] is not None:
        check_zero_point("zero_point", given["zero_point"], _read_dtype(given["dtype"]))


@public_op("x", "scale", "zero_point", check=_check_values)
def _quantize(
    x: Any, scale: Any, zero_point: Any, dtype: Any, axis: Any, symmetric: Any, fake: bool = False
) -> tuple[QArray, Any]:
    x, dtype = as_array("x", x), _read_dtype(dtype)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise BadTypeError(f"x must be real, not {x.dtype}.")
    axis, wide = read_axis(axis, x.shape), common_dtype(x.dtype, np.float32)
    real = lax.stop_gradient(x).astype(wide)
    if scale is not None:
        scale = read_parameter("scale", lax.stop_gradient(scale), np.float32, x.shape, axis)
    if zero_point is not None:
        zero_point = read_parameter("zero_point", zero_point, np.int32, x.shape, axis)
    scale, zero_point = _complete(
        real, scale, zero_point, dtype, axis, read_flag("symmetric", symmetric)
    )
    steps = round_to_int32(divide(real, along(scale, axis, x.ndim).astype(wide)))
    unclamped = add_zero_point(steps, along(zero_point, axis, x.ndim))
    quantized = QArray(clamp_to(unclamped, dtype), scale, zero_point, axis)
    if not fake:
        return quantized, None
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else real
    # x - x is 0 with gradient 1. A NaN passes through it, as through any float op.
    through = jnp.where(quantized.values.astype(np.int32) == unclamped, x - lax.stop_gradient(x), 0)
    return quantized, quantized.dequantize(x.dtype) + through


def _complete(
    x: Array,
    scale: Array | None,
    zero_point: Array | None,
    dtype: np.dtype,
    axis: int | None,
    symmetric: bool,
) -> tuple[Array, Array]:
    """Take what the caller left out from the range of x."""
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    if scale is None and dtype == np.int32:
        raise BadValueError("dtype=int32 is for a bias, and needs its scale.")
    others = [a for a in range(x.ndim) if axis is None or a != axis % x.ndim]
    has_nan = jnp.isnan(x).any(others)  # XLA's minimum and maximum may drop it.
    low, high = (
        jnp.where(has_nan, np.nan, end(others, initial=0).astype(np.float32))
        for end in (x.min, x.max)
    )
    if zero_point is None and (symmetric or dtype == np.int32):
        zero_point = jnp.int32((lowest + highest + 1) // 2)
    if scale is None:
        if symmetric:
            scale = divide(jnp.maximum(high, -low), jnp.float32(127))
        elif zero_point is None:
            scale = divide(high - low, jnp.float32(255))
        else:
            below, above = (
                jnp.maximum(n, 1).astype(np.float32)
                for n in (zero_point - lowest, highest - zero_point)
            )
            scale = jnp.maximum(divide(-low, below), divide(high, above))
        scale = jnp.where(scale < np.finfo(np.float32).tiny, 1, scale)
    if zero_point is None:
        zero_point = jnp.clip(round_to_int32(lowest - divide(low, scale)), lowest, highest)
    return scale, zero_point
