"""Read an image's windows cell by cell along some axes, and the adjoint of that.

It is slow, but touches only what is read, and takes symbolic sizes.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.backends.xla.overlap import interleave_axes
from jconv._src.compat import larger
from jconv._src.core.geometry import Geometry, interleaved, with_item
from jconv._src.core.layouts import permute

AxisModes = dict[int, str]  # The padding mode of each such axis.


def side_by_side(g: Geometry, axes: Sequence[int] | AxisModes) -> Geometry:
    """The same windows on what `gather` makes."""
    for axis in axes:
        taps = g.kernel[axis]
        g = g.with_axis(axis, size=g.grid[axis] * taps, stride=taps, dilation=1, padding=(0, 0))
    return g


def _cells(g: Geometry, axis: int, mode: str) -> tuple[Any, Any]:
    """The cell of each tap of each window, and whether it is one and not a zero."""
    xp: Any = jnp if g.is_symbolic else np
    before, after = g.padding[axis]
    first = larger(-before, 0)
    count = g.size[axis] - larger(-after, 0) - first
    starts = xp.arange(g.grid[axis])[:, None] * g.stride[axis] - (before + first)
    cells = (starts + xp.arange(g.kernel[axis])[None] * g.dilation[axis]).ravel()
    exists = (cells >= 0) & (cells < xp.asarray(count)) | (mode != "zeros")
    if mode == "circular":
        cells %= xp.asarray(count)
    elif mode in ("reflect", "symmetric"):
        period = xp.asarray(larger(2 * count - 2 * (mode == "reflect"), 1))
        cells = xp.minimum(cells % period, (-cells - (mode == "symmetric")) % period)
    cells = xp.clip(
        xp.clip(cells, 0, xp.asarray(count - 1)) + first, 0, xp.asarray(g.size[axis] - 1)
    )
    return cells, exists.reshape(g.shape(1, 1, with_item((1,) * g.rank, axis, exists.size)))


def gather(g: Geometry, x: Array, modes: AxisModes, fill: Any = 0) -> Array:
    for axis, mode in modes.items():
        cells, exists = _cells(g, axis, mode)
        taken = jnp.take(x, cells, g.first_spatial_axis + axis, mode="clip")
        x = jnp.where(exists, taken, jnp.asarray(fill).astype(x.dtype))
    return x


def scatter(g: Geometry, y: Array, modes: AxisModes) -> Array:
    for axis, mode in modes.items():
        (cells, exists), along = _cells(g, axis, mode), g.first_spatial_axis + axis
        image = jnp.zeros(with_item(y.shape, along, g.size[axis]), y.dtype)
        y = image.at[*[slice(None)] * along, cells].add(
            jnp.where(exists, y, jnp.zeros((), y.dtype))
        )
    return y


def windows_by_index(g: Geometry, x: Array, layout: str) -> Array:
    x, first = gather(g, x, dict.fromkeys(range(g.rank), "zeros")), g.first_spatial_axis
    x = x.reshape(*x.shape[:first], *interleaved(g.grid, g.kernel), *x.shape[first + g.rank :])
    grid, taps = (range(start, first + 2 * g.rank, 2) for start in (first, first + 1))
    x = x.transpose(*range(first), *grid, *taps, *range(first + 2 * g.rank, x.ndim))
    return permute(x, g.layout.replace("S", "SK"), layout)


def overlap_add_by_index(g: Geometry, columns: Array, layout: str) -> Array:
    axes, first = dict.fromkeys(range(g.rank), "zeros"), g.first_spatial_axis
    y = interleave_axes(permute(columns, layout, g.layout.replace("S", "SK")), first, g.rank)
    size = side_by_side(g, axes).size
    return scatter(g, y.reshape(*y.shape[:first], *size, *y.shape[first + 2 * g.rank :]), axes)
