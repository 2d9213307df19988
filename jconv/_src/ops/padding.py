"""pad and its gradient."""

from dataclasses import replace
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src.arguments.entry import concrete, public_op
from jconv._src.arguments.narrowing import X64_ADVICE
from jconv._src.arguments.operands import as_array, flatten_batch, spatial_size
from jconv._src.arguments.windows import (
    Mode,
    Padding,
    any_below,
    is_int,
    read_flag,
    read_modes,
    read_padding,
)
from jconv._src.core.geometry import Geometry, Ints, Pairs
from jconv._src.errors import BadTypeError, BadValueError
from jconv._src.ops.borders import Border
from jconv._src.primitives import copies
from jconv._src.primitives.copies import CopyCall


def _check_value(given: dict[str, Any]) -> None:
    """Convert a known `value` before jit would narrow it, and drop one that changes nothing."""
    value, x = concrete("value", given.get("value")), given.get("x")
    if value is None or x is None or not hasattr(x, "dtype"):
        return
    dtype = jnp.result_type(x)
    with np.errstate(invalid="ignore"):
        converted = value.astype(dtype) if np.isrealobj(value) or dtype.kind == "c" else None
    if converted is None or (dtype.kind in "biu" and not np.array_equal(converted, value)):
        advice = f" {X64_ADVICE}" * (dtype.kind in "iu" and dtype != x.dtype)
        raise BadValueError(f"value={value} does not fit x's dtype, {dtype}.{advice}")
    given["value"] = converted if value.shape or any(converted.tobytes()) else None


@public_op("x", "value", check=_check_value)
def pad(
    x: ArrayLike,
    padding: Padding,
    mode: Mode = "zeros",
    value: ArrayLike = 0,
    *,
    channels_last: bool = False,
) -> Array:
    """Pad the spatial axes of `x`, of any dtype, by any amount.

    >>> import jconv, numpy as np
    >>> jconv.pad(np.array([[1, 2, 3]]), (4, 2), "reflect").tolist()
    [[1, 2, 3, 2, 1, 2, 3, 2, 1]]

    Args:
        x: `(..., C, *spatial)`, or `(..., *spatial, C)` with `channels_last`.
        padding: One `(before, after)` pair per spatial axis, in axis order. A single flat pair pads
            the last spatial axis. Negative amounts crop, and do so first, as in ONNX.
        mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        value: The scalar that fills the border in mode "zeros".
        channels_last: Whether the channel axis of the data and of the result comes last.

    Returns:
        `(..., C, *padded_spatial)`.
    """
    pairs, modes = _read_pairs(padding), read_modes(mode, "mode")
    x, restore_batch = flatten_batch("x", as_array("x", x), len(pairs))
    g = _geometry(spatial_size(x, channels_last), pairs, channels_last)
    border = Border.read(g, modes, "mode")
    g, modes = border.geometry, border.modes
    y = copies.pad(CopyCall(geometry=g, dtype=x.dtype, name="pad", modes=modes), x)
    if isinstance(value, Array):
        if "zeros" not in modes or value.size != 1:
            raise BadValueError(
                f"value must be one number, and goes only with mode 'zeros'; got shape "
                f"{value.shape} and mode {mode!r}."
            )
        ones = jnp.ones(g.shape(1, 1, g.size), bool)
        inside = copies.pad(CopyCall(geometry=g, dtype=ones.dtype, name=None, modes=modes), ones)
        y = jnp.where(inside, y, value.reshape(()).astype(x.dtype))
    return restore_batch(y)


@public_op("dy", sums=1)
def pad_grad(
    dy: ArrayLike, padding: Padding, mode: Mode = "zeros", *, channels_last: bool = False
) -> Array:
    """The gradient of `pad` in `x`: each border cell is added to the cell that it repeats.

    >>> import jconv, numpy as np
    >>> jconv.pad_grad(np.array([[1, 10, 100, 1000]]), (1, 1), "replicate").tolist()
    [[11, 1100]]

    Args:
        dy: `(..., C, *padded_spatial)`.
        padding: As given to `pad`.
        mode: As given to `pad`.
        channels_last: Whether the channel axis of the data and of the result comes last.

    Returns:
        `(..., C, *spatial)`.
    """
    pairs, modes = _read_pairs(padding), read_modes(mode, "mode")
    dy, restore_batch = flatten_batch("dy", as_array("dy", dy), len(pairs))
    padded = spatial_size(dy, channels_last)
    size = tuple(length - sum(pair) for length, pair in zip(padded, pairs, strict=True))
    if any_below(size, 0):
        raise BadValueError(
            f"dy has spatial size {padded}, which is less than its padding {pairs}."
        )
    border = Border.read(_geometry(size, pairs, channels_last), modes, "mode")
    call = CopyCall(geometry=border.geometry, dtype=dy.dtype, name="pad_grad", modes=border.modes)
    return restore_batch(copies.pad_grad(call, dy))


def _read_pairs(padding: Any) -> Pairs:
    expected = "Give one (before, after) pair per spatial axis, in axis order"
    if is_int(padding):
        raise BadValueError(
            f"padding={padding} does not say how many axes to pad. {expected}: "
            f"{[(padding, padding)] * 2} in 2-D."
        )
    if not isinstance(padding, tuple):
        raise BadTypeError(f"padding={padding!r} is not a sequence. {expected}.")
    if all(map(is_int, padding)) and len(padding) % 2 == 0:
        pairs = tuple(zip(padding[::2], padding[1::2], strict=True))[::-1]
        if len(pairs) > 1:
            raise BadValueError(
                f"padding={padding} is flat, which PyTorch reads last axis first. {expected}: "
                f"for PyTorch's meaning, {list(pairs)}."
            )
        padding = pairs
    paired = all(isinstance(p, tuple) and len(p) == 2 and all(map(is_int, p)) for p in padding)
    if not paired or not 1 <= len(padding) <= 3:
        raise BadValueError(f"padding={padding} is not 1 to 3 pairs of integers. {expected}.")
    return cast(Pairs, read_padding(padding, len(padding)))


def _geometry(size: Ints, pairs: Pairs, channels_last: Any) -> Geometry:
    """Padding is a window of one tap."""
    ones, last = (1,) * len(size), read_flag("channels_last", channels_last)
    g = Geometry(size, (), ones, ones, ones, pairs, channels_last=last)
    if any_below(g.padded_size, 1):
        raise BadValueError(
            f"padding {pairs} would crop spatial size {size} to {g.padded_size}. Crop less."
        )
    return replace(g, grid=g.padded_size)
