"""Max and average pooling, with fixed and with adaptive windows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.arguments.entry import as_operand, public_op
from jconv._src.arguments.operands import as_array, flatten_batch, read_image, spatial_size
from jconv._src.arguments.windows import (
    Int,
    Padding,
    PerAxis,
    any_below,
    is_int,
    per_axis,
    read_flag,
    read_window,
    with_image,
)
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.compat import larger, smaller, surely
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Geometry, Ints, ceil_div, window_count
from jconv._src.core.pooling import Pooling, PoolOp, Reduction, Span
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
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Any:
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
        return_indices: Whether to return each maximum's index too: int32, and flat over the spatial
            axes of `x`.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *out_spatial)`; or with `return_indices`, two arrays of that shape.
    """
    data, size = read_image(x, channels_last)
    g = geometry(size, kernel_size, stride, padding, dilation, ceil_mode, channels_last)
    return maxima(g, data, return_indices)


def maxima(g: Geometry, x: Array, return_indices: Any) -> Any:
    values = pool_windows("max_pool", "max", g, x, counts_padding=False)
    if not read_flag("return_indices", return_indices):
        return values
    check_indexable(g.size)
    cells = pool_windows("max_pool", "max", g, x, counts_padding=False, op="find")
    if not any_below([amount for pair in g.padding for amount in pair], 0):
        return values, cells
    kept = [n + min(a, 0) + min(b, 0) for n, (a, b) in zip(g.size, g.padding, strict=True)]
    places = zip(jnp.unravel_index(cells, kept), g.padding, strict=True)
    moved = tuple(place - min(before, 0) for place, (before, _) in places)
    return values, jnp.ravel_multi_index(moved, g.size, mode="clip").astype(cells.dtype)


def check_indexable(size: Ints) -> None:
    if surely(lambda: prod(size) >= 2**31):
        raise BadValueError(f"size {size} has too many cells for indices of 32 bits.")


@public_op("x")
def avg_pool(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Int | None = None,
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
        divisor_override: What each window's sum is divided by, in place of its count of cells.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *out_spatial)`.
    """
    data, size = read_image(x, channels_last)
    g = geometry(size, kernel_size, stride, padding, 1, ceil_mode, channels_last)
    counts_padding = read_flag("count_include_pad", count_include_pad)
    if divisor_override is None:
        return pool_windows("avg_pool", "mean", g, data, counts_padding)
    if not is_int(divisor_override) or divisor_override == 0:
        raise BadValueError(f"divisor_override={divisor_override} must be an integer other than 0.")
    sums = pool_windows("avg_pool", "sum", g, data.astype(accumulation_dtype(data.dtype)), False)
    return (sums / float(divisor_override)).astype(data.dtype)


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
    data, size = read_image(x, channels_last)
    return _pool("adaptive_avg_pool", _adaptive("mean", size, output_size, channels_last), data)


@public_op("x")
def adaptive_max_pool(
    x: ArrayLike,
    output_size: PerAxis | Sequence[Int | None],
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Any:
    """Maxima over windows that cover each axis evenly, as in PyTorch.

    >>> import jconv, numpy as np
    >>> jconv.adaptive_max_pool(np.float32([[[1, 3, 8]]]), 2).tolist()
    [[[3.0, 8.0]]]

    Args:
        x: `(N, C, *spatial)`, of any ordered dtype.
        output_size: An int, or one per axis. None keeps an axis as it is.
        return_indices: As for `max_pool`.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *output_size)`; or with `return_indices`, two arrays of that shape.
    """
    data, size = read_image(x, channels_last)
    run = functools.partial(
        _pool, "adaptive_max_pool", _adaptive("max", size, output_size, channels_last), data
    )
    if not read_flag("return_indices", return_indices):
        return run()
    check_indexable(size)
    return run(), run("find")


def _adaptive(reduction: Reduction, size: Ints, wanted: Any, channels_last: Any) -> Pooling:
    if isinstance(wanted, tuple) and len(wanted) == len(size):
        wanted = tuple(n if count is None else count for n, count in zip(size, wanted, strict=True))
    spans = tuple(map(Span.adaptive, size, per_axis("output_size", wanted, len(size))))
    return Pooling(reduction, 1 if channels_last else 2, spans)


def geometry(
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


def pool_windows(
    name: str,
    reduction: Reduction,
    g: Geometry,
    x: Array,
    counts_padding: bool,
    op: PoolOp = "pool",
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
    return _pool(name, Pooling(reduction, g.first_spatial_axis, tuple(spans)), x, op)


def _pool(name: str, pooling: Pooling, x: Array, op: PoolOp = "pool") -> Array:
    if pooling.is_max and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise BadTypeError(f"x is {x.dtype}, which has no order. Pool its absolute value.")
    if not pooling.is_max and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise BadTypeError(
            f"x is {x.dtype}, but a mean takes floats. Convert with .astype('float32')."
        )
    return pool(
        PoolCall(dtype=x.dtype, name=name, pooling=pooling, options=options.current.value, op=op), x
    )


def with_rank(op: Callable[..., Any], rank: int, *others: str) -> Callable[..., Any]:
    """`others` are the arrays that follow x, and have its batch axes."""
    names = "x", *others

    @functools.wraps(op)
    def on_any_batch(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | {n: kwargs[n] for n in names if n in kwargs}
        arrays = {
            n: as_array(n, jax.tree.map(jnp.asarray, as_operand(n, a))) for n, a in given.items()
        }
        if "x" not in arrays or arrays["x"].ndim == rank + 2:
            return op(*args, **kwargs)
        flat = {name: flatten_batch(name, array, rank) for name, array in arrays.items()}
        args = (*(flat[name][0] for name in names[: len(args)]), *args[len(names) :])
        kwargs = {name: flat[name][0] if name in flat else value for name, value in kwargs.items()}
        return jax.tree.map(flat["x"][1], op(*args, **kwargs))

    on_any_batch.__name__ = on_any_batch.__qualname__ = f"{op.__name__}{rank}d"
    on_any_batch.__doc__ = f"`{op.__name__}` in {rank}-D, with any number of batch axes."
    return names_errors(on_any_batch)


max_pool1d = with_rank(max_pool, 1)
"""`max_pool` in 1-D, with any number of batch axes."""
max_pool2d = with_rank(max_pool, 2)
"""`max_pool` in 2-D, with any number of batch axes."""
max_pool3d = with_rank(max_pool, 3)
"""`max_pool` in 3-D, with any number of batch axes."""
avg_pool1d = with_rank(avg_pool, 1)
"""`avg_pool` in 1-D, with any number of batch axes."""
avg_pool2d = with_rank(avg_pool, 2)
"""`avg_pool` in 2-D, with any number of batch axes."""
avg_pool3d = with_rank(avg_pool, 3)
"""`avg_pool` in 3-D, with any number of batch axes."""
adaptive_avg_pool1d = with_rank(adaptive_avg_pool, 1)
"""`adaptive_avg_pool` in 1-D, with any number of batch axes."""
adaptive_avg_pool2d = with_rank(adaptive_avg_pool, 2)
"""`adaptive_avg_pool` in 2-D, with any number of batch axes."""
adaptive_avg_pool3d = with_rank(adaptive_avg_pool, 3)
"""`adaptive_avg_pool` in 3-D, with any number of batch axes."""
adaptive_max_pool1d = with_rank(adaptive_max_pool, 1)
"""`adaptive_max_pool` in 1-D, with any number of batch axes."""
adaptive_max_pool2d = with_rank(adaptive_max_pool, 2)
"""`adaptive_max_pool` in 2-D, with any number of batch axes."""
adaptive_max_pool3d = with_rank(adaptive_max_pool, 3)
"""`adaptive_max_pool` in 3-D, with any number of batch axes."""
