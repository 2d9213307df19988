"""max_unpool."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.arguments.entry import public_op
from jconv._src.arguments.operands import as_array, read_image
from jconv._src.arguments.windows import Padding, PerAxis, any_below, per_axis, read_padding
from jconv._src.core.geometry import Ints, covered_size
from jconv._src.errors import BadTypeError, BadValueError, check_size
from jconv._src.ops.pooling import check_indexable, with_rank
from jconv._src.primitives.sampling import UnpoolCall, unpool


@public_op("x", "indices")
def max_unpool(
    x: ArrayLike,
    indices: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Put each maximum back where `max_pool` found it, among zeros, as in PyTorch.

    >>> import jconv, numpy as np
    >>> y, indices = jconv.max_pool(np.float32([[[1, 3, 5, 2]]]), 2, return_indices=True)
    >>> jconv.max_unpool(y, indices, 2).tolist()
    [[[0.0, 3.0, 5.0, 0.0]]]

    Args:
        x: `(N, C, *spatial)`.
        indices: Of `x`'s shape, flat over the result's spatial axes. One out of range is ignored.
        kernel_size: As given to `max_pool`.
        stride: As given to `max_pool`.
        padding: As given to `max_pool`, in numbers.
        output_size: The size of what was pooled, spatial or whole. By default the windows fill it.
        channels_last: Whether the arrays are `(N, *spatial, C)`.

    Returns:
        `(N, C, *output_size)`.
    """
    data, counts = read_image(x, channels_last)
    rank, first = len(counts), 1 if channels_last else 2
    kernel = per_axis("kernel_size", kernel_size, rank)
    steps = kernel if stride in (None, ()) else per_axis("stride", stride, rank)
    if isinstance(pairs := read_padding(padding, rank), str):
        if pairs != "valid" and output_size is None:
            raise BadValueError(f"padding={padding!r} leaves the size open. Give output_size.")
        pairs = ((0, 0),) * rank
    size = tuple(
        n - sum(p) for n, p in zip(map(covered_size, counts, kernel, steps), pairs, strict=True)
    )
    if isinstance(output_size, tuple) and len(output_size) > rank:
        output_size = output_size[-rank - 1 : -1] if channels_last else output_size[-rank:]
    size = size if output_size is None else per_axis("output_size", output_size, rank)
    if any_below(size, 1):
        raise BadValueError(f"padding={padding} would leave a result of size {size}. Pad less.")
    flat = unpooled(data, indices, range(first, first + rank), size)
    return flat.reshape(*data.shape[:first], *size, *data.shape[first + rank :])


def unpooled(x: Array, indices: Any, axes: range, size: Ints) -> Array:
    """With these axes of x flattened, and of `size` in the result."""
    places = as_array("indices", indices)
    if not jnp.issubdtype(places.dtype, jnp.integer):
        raise BadTypeError(f"indices must be integers, not {places.dtype}.")
    if places.shape != x.shape:
        raise BadValueError(f"indices {places.shape} must have the shape of x, {x.shape}.")
    check_size((*x.shape[: axes.start], *size, *x.shape[axes.stop :]))
    check_indexable(size)
    # An index that does not fit int32 must not wrap into the range.
    places = jnp.where(
        places.astype(np.int32).astype(places.dtype) == places, places.astype(np.int32), -1
    )
    call = UnpoolCall(
        dtype=x.dtype,
        name="max_unpool",
        options=options.current.value,
        cells=prod(size),
        channels_last=axes.start == 1,
    )
    return unpool(call, *(lax.collapse(array, axes.start, axes.stop) for array in (x, places)))


max_unpool1d = with_rank(max_unpool, 1, "indices")
"""`max_unpool` in 1-D, with any number of batch axes."""
max_unpool2d = with_rank(max_unpool, 2, "indices")
"""`max_unpool` in 2-D, with any number of batch axes."""
max_unpool3d = with_rank(max_unpool, 3, "indices")
"""`max_unpool` in 3-D, with any number of batch axes."""
