"""Pooling by `lax.reduce_window`."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import total, zero_pad
from jconv._src.compat import is_symbolic, larger, smaller
from jconv._src.core.activations import maximum
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.pooling import Pooling, PoolProblem, Span
from jconv._src.core.target import Target


def pool(p: PoolProblem, target: Target, first: Array, *image: Array) -> Array:
    if 0 in p.image_shape or 0 in p.windows_shape:
        return jnp.zeros(p.result_shape, p.result_dtype)
    if p.op == "find":
        return _find(p.pooling, first)
    if p.op == "pool" and p.pooling.is_max:
        combine = lax.max if p.pooling.reduction == "lax_max" else maximum
        return _reduce(p.pooling, first, _least(p.dtype), combine)
    dtype = accumulation_dtype(p.dtype)
    linear = partial(_pick if p.pooling.is_max else _sum, p.pooling, *image)
    if p.op != "spread":
        return linear(first.astype(dtype)).astype(p.dtype)
    _, pullback = jax.vjp(linear, jnp.zeros(p.image_shape, dtype))
    return pullback(first.astype(dtype))[0].astype(p.dtype)


def repeat(p: PoolProblem, target: Target, cotangent: Array) -> Array:
    """The gradient of sums that tile the image. It is a broadcast, which XLA fuses."""
    pooling, dtype = p.pooling, accumulation_dtype(p.dtype)
    shares = _divided(pooling, cotangent.astype(dtype)).astype(p.dtype)
    for axis, span in zip(pooling.axes, pooling.spans, strict=True):
        shares = jnp.repeat(shares, span.stride, axis)
    cropping = [(-before, -after) for before, after in (span.padding for span in pooling.spans)]
    return zero_pad(shares, pooling.first_axis, cropping)


def _least(dtype: np.dtype) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    return np.array(dtype.kind != "b" and -np.inf, dtype)


def _reduce(pooling: Pooling, operand: Any, start: Any, combine: Any) -> Any:
    spans, ndim = pooling.spans, jax.tree.leaves(operand)[0].ndim
    if not all(span.is_regular for span in spans):
        for axis, span in zip(pooling.axes, spans, strict=True):
            take = partial(jnp.take, indices=_uneven_windows(span)[0], axis=axis, mode="clip")
            operand = lax.reduce(jax.tree.map(take, operand), start, combine, [axis + 1])
        return operand

    def on_all_axes(name: str, neutral: Any) -> tuple[Any, ...]:
        values = [getattr(span, name) for span in spans]
        return *[neutral] * pooling.first_axis, *values, *[neutral] * (ndim - pooling.axes.stop)

    kernel, stride, dilation = (on_all_axes(name, 1) for name in ("kernel", "stride", "dilation"))
    pairs = on_all_axes("padding", (0, 0))
    # lax cannot differentiate a maximum with negative padding.
    cropping, padding = (
        [(limit(a, 0), limit(b, 0)) for a, b in pairs] for limit in (smaller, larger)
    )
    operand = jax.tree.map(lambda array: zero_pad(array, 0, cropping), operand)
    return lax.reduce_window(operand, start, combine, kernel, stride, padding, None, dilation)


def _sum(pooling: Pooling, x: Array) -> Array:
    """XLA adds the cells of a window one by one, but sums a whole axis in blocks."""
    spans = pooling.spans
    is_dilated = any(span.dilation > 1 for span in spans)  # Only lax's own sums are.
    if is_dilated or (all(span.is_regular for span in spans) and not pooling.is_long_sum):
        return _divided(pooling, _reduce(pooling, x, np.zeros((), x.dtype), lax.add))
    for axis, span in zip(pooling.axes, spans, strict=True):
        if axis > pooling.first_axis and pooling.is_long_sum:
            x = lax.optimization_barrier(x)  # Merged, two sums would have blocks of 32 x 32 cells.
        x = (_sum_regular_windows if span.is_regular else _sum_uneven_windows)(x, axis, span)
    return _divided(pooling, x)


def _sum_regular_windows(x: Array, axis: int, span: Span) -> Array:
    """A window is some whole strides, and the start of one more."""
    whole, rest = divmod(span.kernel, span.stride)
    count = span.count + whole - (rest == 0)
    x = zero_pad(x, axis, [(span.before, count * span.stride - span.size - span.before)])
    strides = x.reshape(*x.shape[:axis], count, span.stride, *x.shape[axis + 1 :])
    parts = list(_runs(strides.sum(axis + 1), axis, whole, span.count))
    if rest:
        last = lax.slice_in_dim(strides, whole, count, axis=axis)
        parts.append(lax.slice_in_dim(last, 0, rest, axis=axis + 1).sum(axis + 1))
    return total(parts)


def _runs(x: Array, axis: int, length: int, count: int) -> Iterator[Array]:
    """The sums of `length` neighbours, in one part for each of its bits."""
    part = partial(lax.slice_in_dim, axis=axis)
    for width in (1 << bit for bit in range(length.bit_length())):
        if width > 1:
            x = part(x, 0, -width // 2) + part(x, width // 2, None)
        if length & width:
            yield part(x, length % width, length % width + count)


def _divided(pooling: Pooling, sums: Array) -> Array:
    if pooling.reduction == "sum":
        return sums
    counts = []
    for axis, span in zip(pooling.axes, pooling.spans, strict=True):
        xp: Any = jnp if is_symbolic(span.size) else np
        windows, bounds = xp.arange(span.count), list(map(xp.asarray, span.counted))
        start, stop = (xp.clip(end(windows), *bounds) for end in (span.start, span.stop))
        counts.append(_along(xp.maximum(stop - start, 1).astype(sums.dtype), axis, sums.ndim))
    return sums / prod(counts)


def _along(values: Any, axis: int, ndim: int) -> Array:
    return jnp.asarray(values).reshape(*[1] * axis, *values.shape, *[1] * (ndim - axis - 1))


def _uneven_windows(span: Span) -> tuple[Any, Any]:
    """The cells of each, of which a short one repeats its last; and whether each is no repeat."""
    xp: Any = jnp if is_symbolic(span.size) else np
    windows = xp.arange(span.count)[:, None]
    cells, last = span.start(windows) + xp.arange(span.kernel)[None], span.stop(windows) - 1
    return xp.minimum(cells, last), cells <= last


def _sum_uneven_windows(x: Array, axis: int, span: Span) -> Array:
    cells, inside = _uneven_windows(span)
    windows = jnp.take(x, cells, axis, mode="clip")
    return jnp.where(_along(inside, axis, x.ndim), windows, 0).sum(axis + 1)


def _find(pooling: Pooling, x: Array) -> Array:
    first, end = pooling.axes.start, pooling.axes.stop
    cells = lax.broadcasted_iota(np.int32, lax.collapse(x, first, end).shape, first)
    nowhere = np.int32(np.iinfo(np.int32).max)
    return _reduce(pooling, (x, cells.reshape(x.shape)), (_least(x.dtype), nowhere), _winner)[1]


def _pick(pooling: Pooling, x: Array, tangent: Array) -> Array:
    x = x.astype(tangent.dtype)
    if pooling.reduction == "lax_max":
        largest = partial(_reduce, pooling, start=_least(x.dtype), combine=lax.max)
        return jax.jvp(largest, (x,), (tangent,))[1]
    first, end = pooling.axes.start, pooling.axes.stop
    flat, winners = lax.collapse(tangent, first, end), _find(pooling, x)
    picked = jnp.take_along_axis(flat, lax.collapse(winners, first, end), first, "fill", 0)
    return picked.reshape(winners.shape)


def _winner(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, ...]:
    """The last NaN, or else the first of the largest, in whatever order they are compared."""
    (x, i), (y, j) = a, b
    # Under a symbolic shape, this must call no jitted function, such as those of jax.numpy.
    is_larger = lax.select(lax.eq(x, y), lax.lt(i, j), lax.gt(x, y))
    wins = lax.select(lax.eq(x, x), is_larger, lax.bitwise_or(lax.eq(y, y), lax.gt(i, j)))
    return lax.select(wins, x, y), lax.select(wins, i, j)
