"""unfold and fold: an image as its windows, and back."""

from dataclasses import replace
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src.arguments.entry import public_op
from jconv._src.arguments.operands import as_array, channel_count, flatten_batch, spatial_size
from jconv._src.arguments.windows import (
    Mode,
    Padding,
    PerAxis,
    per_axis,
    read_flag,
    read_modes,
    read_name,
    sliding,
)
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Geometry
from jconv._src.errors import BadValueError
from jconv._src.ops.borders import Border
from jconv._src.primitives import copies
from jconv._src.primitives.copies import CopyCall


@public_op("x")
def unfold(
    x: ArrayLike,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: Mode = "zeros",
    keep_grid: bool = False,
    channels_last: bool = False,
) -> Array:
    """Copy out the sliding windows of `x`, bit for bit and in any dtype, as PyTorch orders them.

    >>> import jconv, numpy as np
    >>> jconv.unfold(np.array([[1, 2, 3, 4]]), (2,)).tolist()
    [[1, 2, 3], [2, 3, 4]]

    Args:
        x: `(..., C, *spatial)`, with any number of batch axes.
        kernel_size: The taps on each axis. Its length is the rank, and a plain int means 2-D.
        dilation: The step between taps; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        stride: The step between windows; an int, or one per axis.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        keep_grid: Keep the spatial axes of the windows in place of `blocks`.
        channels_last: Whether the channel axis of the data and of the result comes last.

    Returns:
        `(..., C*K, blocks)` for K taps, where tap k of channel c has index `c*K + k`.
    """
    x, modes = as_array("x", x), read_modes(padding_mode)
    rank = _rank("kernel_size", kernel_size)
    if not isinstance(kernel_size, tuple) and x.ndim not in (3, 4):
        raise BadValueError(
            f"a plain kernel_size={kernel_size} means 2-D, so x must be (C, H, W) or (N, C, H, W), "
            f"not {x.shape}. Give one size per spatial axis, such as ({kernel_size},) for 1-D."
        )
    x, restore_batch = flatten_batch("x", x, rank)
    place = sliding(stride, padding, dilation, channels_last)
    g = place(spatial_size(x, channels_last), per_axis("kernel_size", kernel_size, rank))
    border = Border.read(g, modes)
    call = CopyCall(geometry=border.inside, dtype=x.dtype, name="unfold")
    columns = copies.unfold(call, border.apply(x))
    if not read_flag("keep_grid", keep_grid):
        columns = lax.collapse(columns, g.first_spatial_axis, g.first_spatial_axis + rank)
    return restore_batch(columns)


@public_op("columns", sums=1)
def fold(
    columns: ArrayLike,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: Mode = "zeros",
    reduce: str = "sum",
    channels_last: bool = False,
) -> Array:
    """Add windows up into an image of `output_size`: the adjoint of `unfold`.

    >>> import jconv, numpy as np
    >>> columns = np.float32([[1, 2, 3], [2, 3, 4]])
    >>> jconv.fold(columns, (4,), (2,)).tolist()
    [[1.0, 4.0, 6.0, 4.0]]
    >>> jconv.fold(columns, (4,), (2,), reduce="mean").tolist()
    [[1.0, 2.0, 3.0, 4.0]]

    Args:
        columns: A result of `unfold`: `(C*K, blocks)`, `(N, C*K, blocks)` or `(N, C*K, *grid)`.
        output_size: The image's spatial size. Its length is the rank, and a plain int means 2-D.
        kernel_size: The number of taps; an int, or one per axis.
        dilation: The step between taps; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        stride: The step between windows; an int, or one per axis.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        reduce: "sum", or "mean", which inverts `unfold` and makes integers floats.
        channels_last: Whether the channel axis of the data and of the result comes last.

    Returns:
        `(N, C, *output_size)`, without N if `columns` has none. Cells that no window covers are 0.
    """
    columns, modes = as_array("columns", columns), read_modes(padding_mode)
    rank = _rank("output_size", output_size)
    g = sliding(stride, padding, dilation, channels_last)(
        per_axis("output_size", output_size, rank), per_axis("kernel_size", kernel_size, rank)
    )
    border = Border.read(g, modes)
    grid = _as_grid(g, columns)
    averaged = read_name("reduce", reduce, ("sum", "mean")) == "mean"
    inexact = jnp.issubdtype(grid.dtype, jnp.inexact)
    dtype = np.dtype(jnp.result_type(float)) if averaged and not inexact else grid.dtype
    wide = accumulation_dtype(dtype)
    call = CopyCall(geometry=border.inside, dtype=wide, name="fold")
    image = border.undo(copies.fold(call, grid.astype(wide)))
    if averaged:
        ones = jnp.ones(g.shape(1, g.taps, g.grid), wide)
        counts = border.undo(copies.fold(replace(call, name=None), ones))
        image = image / jnp.where(counts == 0, 1, counts)
    return (image[0] if columns.ndim == 2 else image).astype(dtype)


def _rank(name: str, sizes: Any) -> int:
    rank = len(sizes) if isinstance(sizes, tuple) else 2
    if not 1 <= rank <= 3:
        raise BadValueError(f"{name}={sizes} must list 1 to 3 spatial axes, and only those.")
    return rank


def _as_grid(g: Geometry, columns: Array) -> Array:
    """Check either form of columns against the Geometry, and return the grid form."""
    shape = columns.shape
    if columns.ndim not in (2, 3, g.rank + 2):
        raise BadValueError(
            f"columns has shape {shape}, but a {g.rank}-D fold takes (C*K, blocks), "
            "(N, C*K, blocks) or (N, C*K, *grid), or these with C*K last under channels_last."
        )
    columns = columns[None] if columns.ndim == 2 else columns
    channels = channel_count(columns, g.channels_last)
    blocks = spatial_size(columns, g.channels_last)
    if channels % g.taps:
        raise BadValueError(
            f"columns {shape} has {channels} channels, but kernel_size {g.kernel} needs a "
            f"multiple of {g.taps}. Check kernel_size and channels_last."
        )
    if blocks not in (g.grid, (prod(g.grid),)):
        raise BadValueError(
            f"columns {shape} has {' x '.join(map(str, blocks))} blocks, but output_size {g.size} "
            f"has {prod(g.grid)}, in a grid of {g.grid}, with kernel {g.kernel}, dilation "
            f"{g.dilation}, padding {g.padding} and stride {g.stride}. Pass unfold's options."
        )
    return columns.reshape(g.shape(columns.shape[0], channels, g.grid))
