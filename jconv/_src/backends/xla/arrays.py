"""Small array helpers that the formulations share."""

import itertools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jconv._src.core.geometry import Ints, Pair, ceil_div
from jconv._src.core.layouts import permute

T = TypeVar("T")

VECTOR_LANES = 8  # float32 values in a 256-bit register.
LONG_ROW = 32  # XLA pads longer rows with masked loads, up to 4x slower than it concatenates.

# From JAX 0.11 on, 2-D convolutions and stacks of small products are up to twice as fast on a CPU.
NEW_XLA = jax.__version_info__ >= (0, 11)
BARRIERS_STOP_FUSION = NEW_XLA  # Before, XLA's CPU back end fuses across optimization barriers.

# True while an op is lowered for one CPU device, and not for export. Only then is the batch a
# known number and unsharded, and may layouts be pinned: constraints neither shard nor export.
on_one_cpu: ContextVar[bool] = ContextVar("on_one_cpu", default=False)


def zero_pad(array: Array, first_axis: int, padding: Iterable[Pair]) -> Array:
    """Pad consecutive axes with zeros. Negative amounts crop, however large they are."""
    config = [(0, 0, 0)] * array.ndim
    for axis, (before, after) in enumerate(padding, first_axis):
        size = array.shape[axis]
        if min(before, after) <= -size:  # Nothing of the array is left.
            before, after = -size, size + before + after
        config[axis] = (before, after, 0)
    if not any(before or after for before, after, _ in config):
        return array
    return lax.pad(array, np.zeros((), array.dtype), config)


def padded_copy(array: Array, first_axis: int, padding: Iterable[Pair]) -> Array:
    """`zero_pad` into memory, once: a pad fused into its readers tests bounds at every tap."""
    pairs = list(padding)
    if max(map(max, pairs)) <= 0:
        return zero_pad(array, first_axis, pairs)
    if first_axis + len(pairs) < array.ndim or array.shape[-1] <= LONG_ROW or min(pairs[-1]) < 0:
        return materialized(lambda: zero_pad(array, first_axis, pairs))

    def concatenated() -> Array:
        before, after = (jnp.zeros((*array.shape[:-1], n), array.dtype) for n in pairs[-1])
        return zero_pad(jnp.concatenate([before, array, after], -1), first_axis, pairs[:-1])

    return materialized(concatenated)


def total(terms: Iterable[Array]) -> Array:
    return reduce(add, terms)


def materialized(compute: Callable[..., Array], *operands: Array) -> Array:
    """Keep the operands and the result in memory, so that XLA fuses nothing across the call.

    On a CPU, fusion can recompute a producer at every tap, and a reshape fused into a loop puts
    integer divisions inside it. Unless its layout is pinned, a transpose only relabels axes, and
    the copy happens later.
    """

    def pinned(*operands: Array) -> Array:
        result = compute(*operands)
        row_major = Layout(tuple(range(result.ndim)))
        return with_layout_constraint(result, row_major) if on_one_cpu.get() else result

    traced = jax.jit(pinned)
    result = traced.eval_shape(*operands)

    def on_cpu(*operands: Array) -> Array:
        if BARRIERS_STOP_FUSION:
            return lax.optimization_barrier(traced(*lax.optimization_barrier(operands)))
        always = lax.optimization_barrier(np.True_)
        return lax.cond(always, traced, lambda *_: lax.full_like(result, 0), *operands)

    return lax.platform_dependent(*operands, cpu=on_cpu, default=traced)


def stored(array: Array) -> Array:
    """End a loop here, in this shape. Unlike `materialized`, it lets the producers fuse."""
    if not on_one_cpu.get():
        return array
    array = with_layout_constraint(array, Layout(tuple(range(array.ndim))))
    if BARRIERS_STOP_FUSION:
        return lax.optimization_barrier(array)
    # A loop's state is in memory, even if the loop never runs.
    never = lax.optimization_barrier(np.False_)
    return lax.while_loop(lambda s: s[0], lambda s: (np.False_, -s[1]), (never, array))[1]


def reordered(array: Array, source: str, target: str, shape: Ints | None = None) -> Array:
    """Permute in a loop of its own, after a reshape to `shape` that would cost a copy outside."""

    def compute() -> Array:
        return permute(array.reshape(shape or array.shape), source, target)

    return materialized(compute) if on_one_cpu.get() else lax.optimization_barrier(compute())


def shifted(array: Array, first_axis: int, starts: Ints, counts: Ints, strides: Ints) -> Array:
    """`counts` cells of consecutive axes, `strides` apart from `starts` on; zeros where outside."""
    begin, end, step = [0] * array.ndim, list(array.shape), [1] * array.ndim
    padding = []
    for axis, start, count, stride in zip(itertools.count(first_axis), starts, counts, strides):
        cells = range(start, start + count * stride, stride)
        first, stop = (max(0, ceil_div(edge - start, stride)) for edge in (0, end[axis]))
        if inside := cells[first:stop]:
            begin[axis], end[axis], step[axis] = inside[0], inside[-1] + 1, stride
            padding.append((first, count - first - len(inside)))
        else:
            end[axis] = 0
            padding.append((0, count))
    return zero_pad(lax.slice(array, begin, end, step), first_axis, padding)


def block_length(count: int, limit: int) -> int:
    """A length near `limit`. One that divides `count` saves compiling a shorter last block."""
    lengths = range(min(limit, count), limit // 2, -1)
    return next((n for n in lengths if count % n == 0), min(limit, count))


def for_each_block(
    count: int, limit: int, step: Callable[[Any, int, T], T], carry: T, unit: int = 1
) -> T:
    """Run `step(start, length, carry)` over `range(count)` in blocks of at most `limit`.

    Each block but the last is a whole number of `unit`s.
    """
    length = unit * block_length(count // unit, limit // unit)
    whole, rest = divmod(count, length)
    carry = lax.fori_loop(0, whole, lambda i, carry: step(i * length, length, carry), carry)
    return step(count - rest, rest, carry) if rest else carry


def slice_at(array: Array, start: Any, length: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def write_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def add_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return write_at(array, slice_at(array, start, part.shape[axis], axis) + part, start, axis)
