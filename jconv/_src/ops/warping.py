"""grid_sample and affine_grid."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.arguments.entry import public_op
from jconv._src.arguments.operands import as_array, read_image
from jconv._src.arguments.windows import PerAxis, per_axis, read_flag, read_name
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints
from jconv._src.core.warping import Warp
from jconv._src.errors import BadTypeError, BadValueError, check_size
from jconv._src.ops.pooling import check_indexable
from jconv._src.ops.resampling import in_floats, rounded
from jconv._src.primitives.warping import WarpCall, warp

_MODES = ("nearest", "linear", "cubic", "bilinear", "trilinear", "bicubic")
CUBIC_MARGIN = 2  # The cells beyond an edge that a point's taps can read.


@public_op("x", "grid")
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Read `x` at the points of `grid`, as PyTorch's `grid_sample` does.

    >>> import jconv, numpy as np
    >>> x, points = np.float32([[[[0, 4], [8, 12]]]]), np.float32([[[[0, -1], [0, 0]]]])
    >>> jconv.grid_sample(x, points, align_corners=True).tolist()
    [[[[2.0, 6.0]]]]

    Args:
        x: `(N, C, *spatial)`.
        grid: `(N, *out_spatial, rank)`. A point lists the last spatial axis first, and runs from -1
            to 1 over `x`. A NaN lies far outside it.
        mode: "nearest", "bilinear" (or "linear") or "bicubic" (or "cubic"), at any rank.
        padding_mode: What lies outside `x`: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer cells, and not their edges.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *out_spatial)`, in `x`'s dtype.
    """
    (image, size), points = read_image(x, channels_last), as_array("grid", grid)
    kind = read_name("mode", mode, _MODES).removeprefix("bi").removeprefix("tri")
    border = read_name("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligns = align_corners is not None and read_flag("align_corners", align_corners)
    _check_grid(image, points, len(size))
    check_indexable(size)
    batch, *counts, rank = points.shape
    first, channels = (1, image.shape[-1]) if channels_last else (2, image.shape[1])
    check_size((batch, channels, *counts))
    with in_floats(image.dtype) as dtype:
        data, real = image.astype(dtype), jnp.finfo(accumulation_dtype(dtype)).dtype
        places = _places(
            points.reshape(batch, prod(counts), rank), real, size, kind, border, aligns
        )
        if kind == "cubic" and border != "zeros":
            margins = [(CUBIC_MARGIN * (first <= a < first + rank),) * 2 for a in range(image.ndim)]
            how = "edge" if border == "border" else "reflect" if aligns else "symmetric"
            data, size = jnp.pad(data, margins, how), tuple(n + 2 * CUBIC_MARGIN for n in size)
            places += CUBIC_MARGIN
        description = Warp(kind, size[::-1], (0,) * rank, bool(channels_last))
        call = WarpCall(
            dtype=dtype, name="grid_sample", options=options.current.value, warp=description
        )
        values = warp(call, lax.collapse(data, first, first + rank), places)
        shape = (batch, *counts, channels) if channels_last else (batch, channels, *counts)
        return rounded(values, image.dtype).reshape(shape)


def _check_grid(x: Array, grid: Array, rank: int) -> None:
    if grid.ndim != x.ndim or grid.shape[-1] != rank or grid.shape[0] != x.shape[0]:
        raise BadValueError(
            f"grid has shape {grid.shape}, but for x {x.shape} it needs the same batch, {rank} "
            f"spatial axes, and a last axis of {rank}."
        )
    if jnp.iscomplexobj(grid):
        raise BadTypeError(f"grid is {grid.dtype}, but its points must be real.")


def _places(points: Array, real: Any, size: Ints, kind: str, border: str, aligns: bool) -> Array:
    """In cells, and brought back from outside the image."""
    sizes = jnp.stack([jnp.asarray(n) for n in size[::-1]]).astype(real)[None, None]
    points, last = points.astype(real), sizes - 1
    places = (points + 1) / 2 * last if aligns else ((points + 1) * sizes - 1) / 2
    if border == "reflection":
        edge, span = (0, last) if aligns else (-0.5, sizes)
        is_usable = jnp.isfinite(places) & (span > 0)
        span, way = jnp.maximum(span, 1), jnp.where(is_usable, places - edge, 0)
        way = jnp.where(way < 0, -way, way)
        way -= lax.stop_gradient(way - lax.rem(way, jnp.broadcast_to(2 * span, way.shape)))
        places = jnp.where(way < span, way, 2 * span - way) + edge
    if border != "zeros":
        # At a bound the gradient is 0, as in PyTorch.
        low, high = (-1, sizes) if kind == "cubic" else (0, last)
        places = jnp.where(places > low, jnp.where(places < high, places, high), low)
    return lax.stop_gradient(jnp.round(places)) if kind == "nearest" else places


@public_op("theta")
def affine_grid(theta: ArrayLike, size: PerAxis, align_corners: bool | None = False) -> Array:
    """The grid of an affine map, for `grid_sample`, as in PyTorch.

    >>> import jconv, numpy as np
    >>> jconv.affine_grid(np.float32([[[1, 0, 0.25], [0, 1, 0]]]), (1, 1, 1, 2)).tolist()
    [[[[-0.25, 0.0], [0.75, 0.0]]]]

    Args:
        theta: `(N, rank, rank + 1)`: a matrix and a shift, with the last spatial axis first.
        size: That of `grid_sample`'s result, as `(N, C, *spatial)`; or only its spatial size.
        align_corners: As for `grid_sample`.

    Returns:
        `(N, *spatial, rank)`.
    """
    maps = as_array("theta", theta)
    if maps.ndim != 3 or maps.shape[2] != maps.shape[1] + 1 or maps.shape[1] < 1:
        raise BadValueError(f"theta has shape {maps.shape}, but it must be (N, 2, 3) or (N, 3, 4).")
    batch, rank, _ = maps.shape
    if isinstance(size, tuple) and len(size) == rank + 2:
        if size[0] != batch:
            raise BadValueError(f"size={size} must begin with theta's batch, {batch}.")
        size = size[2:]
    counts = per_axis("size", size, rank)
    check_size((batch, *counts, rank))
    aligns = align_corners is not None and read_flag("align_corners", align_corners)
    dtype = np.dtype(jnp.result_type(maps, float))
    columns = maps.astype(accumulation_dtype(dtype)).reshape(batch, *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, count in enumerate(counts):
        shape = [count if other == axis + 1 else 1 for other in range(rank + 2)]
        cells, length = lax.broadcasted_iota(grid.dtype, shape, axis + 1), jnp.asarray(count)
        line = (2 * cells + 1 - length) / (jnp.maximum(length - 1, 1) if aligns else length)
        grid += columns[..., rank - 1 - axis] * line
    return grid.astype(dtype)
