"""Max, average and adaptive average pooling."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.arguments.entry import as_operand, public_op
from jconv._src.arguments.operands import as_array, flatten_batch, spatial_size
from jconv._src.arguments.windows import (
    Int,
    Padding,
    PerAxis,
    any_below,
    per_axis,
    read_flag,
    read_window,
    with_image,
)
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.compat import larger, smaller
from jconv._src.core.geometry import Geometry, Ints, ceil_div, window_count
from jconv._src.core.pooling import Pooling, Reduction, Span
from jconv._src.errors import BadTypeError, BadValueError, names_errors
from jconv._src.primitives.pooling import PoolCall, pool


@public_op("x")
def max_pool(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """The maximum of each window, as in PyTorch.

    >>> import jconv, numpy as np
    >>> jconv.max_pool(np.float32([[[1, 3, 2, 0, 5]]]), 2, ceil_mode=True).tolist()
    [[[3.0, 2.0, 5.0]]]

    A NaN wins, and of equal maxima the first gets the gradient.

    Args:
        x: `(N, C, *spatial)`, of any ordered dtype.
        kernel_size: The number of taps; an int, or one per axis.
        stride: The step between windows; by default `kernel_size`.
        padding: In any form that `conv` takes, and shorter than a window. It never wins.
        dilation: The step between taps; an int, or one per axis.
        ceil_mode: Whether a last window may reach past the padding.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *out_spatial)`.
    """
    data, size = _image(x, channels_last)
    if jnp.issubdtype(data.dtype, jnp.complexfloating):
        raise BadTypeError(f"x is {data.dtype}, which has no order. Pool its absolute value.")
    g = _geometry(size, kernel_size, stride, padding, dilation, ceil_mode, channels_last)
    return _pool_windows("max_pool", "max", g, data, counts_padding=False)


@public_op("x")
def avg_pool(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    channels_last: bool = False,
) -> Array:
    """The mean of each window, as in PyTorch.

    >>> import jconv, numpy as np
    >>> jconv.avg_pool(np.float32([[[2, 4, 6]]]), 2, padding=1, count_include_pad=False).tolist()
    [[[2.0, 5.0]]]

    Args:
        x: `(N, C, *spatial)`.
        kernel_size: The number of taps; an int, or one per axis.
        stride: The step between windows; by default `kernel_size`.
        padding: In any form that `conv` takes, and shorter than a window.
        ceil_mode: Whether a last window may reach past the padding. What lies there never counts.
        count_include_pad: Whether the padding counts as zeros in the mean.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *out_spatial)`.
    """
    data, size = _image(x, channels_last)
    g = _geometry(size, kernel_size, stride, padding, 1, ceil_mode, channels_last)
    counts_padding = read_flag("count_include_pad", count_include_pad)
    return _pool_windows("avg_pool", "mean", g, data, counts_padding)


@public_op("x")
def adaptive_avg_pool(
    x: ArrayLike, output_size: PerAxis | Sequence[Int | None], *, channels_last: bool = False
) -> Array:
    """Means over windows that cover each axis evenly, as in PyTorch.

    >>> import jconv, numpy as np
    >>> jconv.adaptive_avg_pool(np.float32([[[1, 3, 8]]]), 2).tolist()
    [[[2.0, 5.5]]]

    Args:
        x: `(N, C, *spatial)`.
        output_size: An int, or one per axis. None keeps an axis as it is.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *output_size)`.
    """
    data, size = _image(x, channels_last)
    wanted: Any = output_size
    if isinstance(wanted, tuple) and len(wanted) == len(size):
        wanted = tuple(n if count is None else count for n, count in zip(size, wanted, strict=True))
    spans = tuple(map(Span.adaptive, size, per_axis("output_size", wanted, len(size))))
    return _pool("adaptive_avg_pool", Pooling("mean", 1 if channels_last else 2, spans), data)


def _image(x: Any, channels_last: Any) -> tuple[Array, Ints]:
    data = as_array("x", x)
    size = spatial_size(data, read_flag("channels_last", channels_last))
    if data.ndim < 3 or 0 in size:
        raise BadValueError(
            f"x has shape {data.shape}, but it needs one batch axis, a channel axis, and spatial "
            "axes that are not empty. The functions with a rank in their name take any batch axes."
        )
    return data, size


def _geometry(
    size: Ints,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    last: Any,
) -> Geometry:
    kernel = per_axis("kernel_size", kernel_size, len(size))
    g = with_image(
        read_window(kernel, kernel if stride in (None, ()) else stride, dilation, last),
        size,
        padding,
    )
    rounds_up, grid = read_flag("ceil_mode", ceil_mode), []
    for length, span, step, (before, after) in zip(
        g.padded_size, g.window, g.stride, g.padding, strict=True
    ):
        if any_below([span - 1 - before, span - 1 - after], 0):
            raise BadValueError(
                f"padding {g.padding} would make a window of nothing but padding. Keep it below "
                f"the window's size, {g.window}."
            )
        count = window_count(length + rounds_up * (step - 1), span, step)
        # The last window must not start in the padding.
        grid.append(
            smaller(count, ceil_div(length - larger(after, 0), step)) if rounds_up else count
        )
    kept = [n + smaller(a, 0) + smaller(b, 0) for n, (a, b) in zip(size, g.padding, strict=True)]
    if any_below([*grid, *kept], 1):
        raise BadValueError(
            f"kernel_size={kernel} spans {g.window}, which does not fit size {size} with padding "
            f"{g.padding}. Add padding, use a smaller kernel, or check channels_last."
        )
    return replace(g, grid=tuple(grid))


def _pool_windows(
    name: str, reduction: Reduction, g: Geometry, x: Array, counts_padding: bool
) -> Array:
    x = zero_pad(x, g.first_spatial_axis, [(smaller(a, 0), smaller(b, 0)) for a, b in g.padding])
    spans = []
    for axis, size in enumerate(spatial_size(x, g.channels_last)):
        before, after = (larger(amount, 0) for amount in g.padding[axis])
        window = g.grid[axis], g.kernel[axis], g.stride[axis], g.dilation[axis], before
        spans.append(
            Span.regular(
                size, *window, counted=(-before, size + after) if counts_padding else (0, size)
            )
        )
    return _pool(name, Pooling(reduction, g.first_spatial_axis, tuple(spans)), x)


def _pool(name: str, pooling: Pooling, x: Array) -> Array:
    if not pooling.is_max and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise BadTypeError(
            f"x is {x.dtype}, but a mean takes floats. Convert with .astype('float32')."
        )
    return pool(
        PoolCall(dtype=x.dtype, name=name, pooling=pooling, options=options.current.value), x
    )


def _with_rank(op: Callable[..., Array], rank: int) -> Callable[..., Array]:
    @functools.wraps(op)
    def on_any_batch(x: Any, *args: Any, **kwargs: Any) -> Array:
        x = as_array("x", jax.tree.map(jnp.asarray, as_operand("x", x)))
        if x.ndim == rank + 2:
            return op(x, *args, **kwargs)
        data, restore_batch = flatten_batch("x", x, rank)
        return restore_batch(op(data, *args, **kwargs))

    on_any_batch.__name__ = on_any_batch.__qualname__ = f"{op.__name__}{rank}d"
    on_any_batch.__doc__ = f"`{op.__name__}` in {rank}-D, with any number of batch axes."
    return names_errors(on_any_batch)


max_pool1d = _with_rank(max_pool, 1)
"""`max_pool` in 1-D, with any number of batch axes."""
max_pool2d = _with_rank(max_pool, 2)
"""`max_pool` in 2-D, with any number of batch axes."""
max_pool3d = _with_rank(max_pool, 3)
"""`max_pool` in 3-D, with any number of batch axes."""
avg_pool1d = _with_rank(avg_pool, 1)
"""`avg_pool` in 1-D, with any number of batch axes."""
avg_pool2d = _with_rank(avg_pool, 2)
"""`avg_pool` in 2-D, with any number of batch axes."""
avg_pool3d = _with_rank(avg_pool, 3)
"""`avg_pool` in 3-D, with any number of batch axes."""
adaptive_avg_pool1d = _with_rank(adaptive_avg_pool, 1)
"""`adaptive_avg_pool` in 1-D, with any number of batch axes."""
adaptive_avg_pool2d = _with_rank(adaptive_avg_pool, 2)
"""`adaptive_avg_pool` in 2-D, with any number of batch axes."""
adaptive_avg_pool3d = _with_rank(adaptive_avg_pool, 3)
"""`adaptive_avg_pool` in 3-D, with any number of batch axes."""
