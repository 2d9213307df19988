"""ONNX's pooling operators in jconv's terms."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src.adapters.onnx_attributes import Window, flag, integers
from jconv._src.arguments.entry import public_op
from jconv._src.arguments.operands import as_array, read_image
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Geometry, covered_size, extent
from jconv._src.errors import BadValueError
from jconv._src.ops import pooling
from jconv._src.ops.unpooling import unpooled

_Ints = Sequence[int] | None


def _window(
    x: Array, kernel_shape: Any, auto_pad: Any, dilations: Any, pads: Any, strides: Any
) -> Window:
    if not kernel_shape:
        raise BadValueError("kernel_shape is required.")
    return Window.of(
        integers("kernel_shape", kernel_shape, x.ndim - 2, 1), auto_pad, dilations, pads, strides
    )


def _geometry(x: Array, window: Window, ceil_mode: Any) -> Geometry:
    rounds_up = flag("ceil_mode", ceil_mode) and window.auto_pad == "notset"
    size, padding = read_image(x, False)[1], window.conv_options()["padding"]
    return pooling.geometry(
        size, window.kernel, window.stride, padding, window.dilation, rounds_up, False
    )


@public_op("X")
def max_pool(
    X: ArrayLike,
    *,
    auto_pad: str | bytes = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Ints = None,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    storage_order: int = 0,
    strides: _Ints = None,
    return_indices: bool = False,
) -> Any:
    """MaxPool.

    >>> import jconv, numpy as np
    >>> jconv.onnx.max_pool(np.float32([[[1, 3, 2]]]), kernel_shape=[2]).tolist()
    [[[3.0, 3.0]]]

    Args:
        X: `(N, C, *spatial)`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        ceil_mode: Whether a last window may reach past the padding.
        dilations: One per spatial axis; by default 1.
        kernel_shape: One per spatial axis.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        storage_order: With 1, the indices count the first spatial axis fastest.
        strides: One per spatial axis; by default 1.
        return_indices: Whether the node has its second output.

    Returns:
        `Y`; or with `return_indices` also `Indices`, which are flat over all of `X`.
    """
    x = as_array("X", X)
    g = _geometry(x, _window(x, kernel_shape, auto_pad, dilations, pads, strides), ceil_mode)
    is_reversed, y = flag("storage_order", storage_order), pooling.maxima(g, x, return_indices)
    if not return_indices:
        return y
    y, cells = y[0], y[1].astype(int)
    pooling.check_indexable(x.shape if cells.dtype == np.int32 else ())
    if is_reversed:
        places = jnp.unravel_index(cells, g.size)
        cells = jnp.ravel_multi_index(places[::-1], g.size[::-1], mode="clip")
    planes = jnp.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * g.rank)
    return y, cells + planes * prod(g.size)


@public_op("X")
def average_pool(
    X: ArrayLike,
    *,
    auto_pad: str | bytes = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Ints = None,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """AveragePool.

    >>> import jconv, numpy as np
    >>> jconv.onnx.average_pool(np.float32([[[1, 3, 2]]]), kernel_shape=[2], pads=[1, 0]).tolist()
    [[[1.0, 2.0, 2.5]]]

    Args:
        X: `(N, C, *spatial)`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        ceil_mode: Whether a last window may reach past the padding.
        count_include_pad: Whether the padding counts as zeros in the mean.
        dilations: One per spatial axis; by default 1.
        kernel_shape: One per spatial axis.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C, *out_spatial)`.
    """
    x, counts_padding = as_array("X", X), flag("count_include_pad", count_include_pad)
    g = _geometry(x, _window(x, kernel_shape, auto_pad, dilations, pads, strides), ceil_mode)
    if max(g.dilation) == 1:
        return pooling.pool_windows("avg_pool", "mean", g, x, counts_padding)
    means = pooling.pool_windows("avg_pool", "sum", g, x.astype(accumulation_dtype(x.dtype)), False)
    for axis, (size, (before, _)) in enumerate(zip(g.size, g.padding, strict=True)):
        taps = np.arange(0, extent(g.kernel[axis], g.dilation[axis]), g.dilation[axis])
        cells = np.add.outer(np.arange(g.grid[axis]) * g.stride[axis] - before, taps)
        # ONNX's node tests count a dilated window's taps beyond the padding too.
        counts = ((cells >= 0) & (cells < size) | counts_padding).sum(1).clip(1).astype(means.dtype)
        means /= lax.broadcast_in_dim(counts, means.shape, [2 + axis])
    return means.astype(x.dtype)


@public_op("X", "I")
def max_unpool(
    X: ArrayLike,
    I: ArrayLike,  # noqa: E741
    output_shape: _Ints = None,
    *,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """MaxUnpool.

    >>> import jconv, numpy as np
    >>> jconv.onnx.max_unpool(np.float32([[[7]]]), [[[1]]], kernel_shape=[2]).tolist()
    [[[0.0, 7.0]]]

    Args:
        X: `(N, C, *spatial)`.
        I: Of `X`'s shape, flat over all of the result. One out of range is ignored.
        output_shape: The result's whole shape, in place of `pads`.
        kernel_shape: One per spatial axis.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C, *out_spatial)`.
    """
    (x, counts), indices = read_image(X, False), as_array("I", I)
    window = _window(x, kernel_shape, "", None, pads, strides)
    covered = map(covered_size, counts, window.kernel, window.stride)
    shape = (*x.shape[:2], *(n - sum(pair) for n, pair in zip(covered, window.pads, strict=True)))
    shape = integers("output_shape", output_shape or shape, x.ndim, 0)
    return unpooled(x[None, None], indices[None, None], range(2, x.ndim + 2), shape).reshape(shape)
