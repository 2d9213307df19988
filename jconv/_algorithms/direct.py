"""The "direct" algorithm: shifted slices times taps, summed in one fused loop.

It suits groups of few channels, depthwise above all, where a matrix product has nothing to reuse.
"""

import operator
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._algorithms.problem import Problem, swap_channels
from jconv._algorithms.rewrites import run_in_other_layout
from jconv._arrays import (
    VECTOR_LANES,
    for_each_block,
    materialized,
    permute,
    reordered,
    shifted,
    slice_at,
    split_axis,
    total,
    write_at,
    zero_pad,
)
from jconv._geometry import Geometry, Ints, ceil_div
from jconv._overlap import (
    MAX_UNROLLED_TERMS,
    sum_phases,
    sum_tap_blocks,
    take_taps,
    tap_split,
)

FEW_TAPS = 4
MAX_CHANNELS = 16
SUMS_PER_PASS = 9  # As many running sums as stay in vector registers.
ROWS_PER_SUM = 8


def declines(p: Problem) -> str | None:
    summed = max(p.x_channels, p.y_channels)
    if summed > MAX_CHANNELS:
        return f"it unrolls the channels of a group, and {summed} is more than {MAX_CHANNELS}"
    return None


def run(p: Problem, a: Array, b: Array) -> Array:
    if _better_in_other_layout(p):
        return run_in_other_layout(_run, p, a, b)
    return _run(p, a, b)


def _better_in_other_layout(p: Problem) -> bool:
    """Loops vectorize along the innermost axis, so it must fill a register."""
    g = p.geometry
    channels, row = g.groups * min(p.x_channels, p.y_channels), g.grid[-1]
    inner, other = (channels, row) if g.channels_last else (row, channels)
    return inner < VECTOR_LANES and other >= 4 * VECTOR_LANES and g.taps >= 9 * prod(g.stride)


def _run(p: Problem, a: Array, b: Array) -> Array:
    g = p.geometry
    a, b = a.astype(p.sum_dtype), b.astype(p.sum_dtype)
    if p.op == "scatter":
        return _scatter(g, _taps_first(swap_channels(b, g.groups)), a)
    op, b = (_correlate, b) if p.op == "correlate" else (_gather, _taps_first(b))
    if p.op == "correlate" or not _pads_each_tap(g, p.x_channels):
        g, a = g.prepadded(g.covered), zero_pad(a, g.first_spatial_axis, g.padding_to(g.covered))
    if (
        g.taps <= FEW_TAPS and g.size == p.geometry.size
    ):  # Cheap enough to fuse with its neighbours.
        return op(g, a, b)
    return materialized(partial(op, g), a, b)


def _pads_each_tap(g: Geometry, summed: int) -> bool:
    """Whether testing the bounds at every tap costs less than a padded copy of the data."""
    terms = g.taps * summed
    return (
        terms <= 16 if g.channels_last and g.rank == 1 else terms <= min(9, 3 * prod(g.stride) - 3)
    )


def _taps_first(w: Array) -> Array:
    """Reorder to (summed channel, *kernel, result channel), so that each tap is contiguous."""
    return reordered(w, "OIK", "IKO")


def _channel(g: Geometry, data: Array, index: int) -> Array:
    """One channel of every group, shaped to broadcast against the group's result channels."""
    grouped = split_axis(data, g.channel_axis, g.groups)
    return lax.slice_in_dim(grouped, index, index + 1, axis=g.channel_axis + 1)


def _tap_blocks(g: Geometry, summed: int) -> tuple[int, int] | None:
    """If there are too many terms to unroll: the kernel axis to loop over, and the taps a turn."""
    if g.taps == 1 or g.taps * summed <= MAX_UNROLLED_TERMS:
        return None
    axis = next(axis for axis, taps in enumerate(g.kernel) if taps > 1)
    return axis, max(1, g.kernel[axis] * MAX_UNROLLED_TERMS // (2 * g.taps * summed))


def _tap_block(g: Geometry, x: Array, axis: int, start: Any, taps: int) -> tuple[Geometry, Array]:
    block = g.with_axis(axis, kernel=taps)
    cells = slice_at(x, start * g.dilation[axis], block.covered[axis], g.first_spatial_axis + axis)
    return block, cells


def _tap_inputs(g: Geometry, x: Array) -> list[Array]:
    """What each weight multiplies, in the order (channel, *tap)."""
    parts = []
    for channel, *tap in np.ndindex(x.shape[g.channel_axis] // g.groups, *g.kernel):
        starts = tuple(
            k * d - before for k, d, (before, _) in zip(tap, g.dilation, g.padding, strict=True)
        )
        cells = shifted(x, g.first_spatial_axis, starts, g.grid, g.stride)
        parts.append(_channel(g, cells, channel))
    return parts


def _gather(g: Geometry, x: Array, w: Array) -> Array:
    summed, made = w.shape[0], w.shape[-1]
    shape = g.shape(x.shape[0], made, g.grid)
    if split := _tap_blocks(g, summed):
        axis, limit = split

        def add_block(start: Any, taps: int, y: Array) -> Array:
            block, cells = _tap_block(g, x, axis, start, taps)
            return y + _gather(block, cells, slice_at(w, start, taps, 1 + axis))

        return for_each_block(g.kernel[axis], limit, add_block, jnp.zeros(shape, x.dtype))
    factors = split_axis(w.reshape(g.shape(-1, made, (1,) * g.rank)), g.channel_axis, g.groups)
    return total(part * factors[i : i + 1] for i, part in enumerate(_tap_inputs(g, x))).reshape(
        shape
    )


def _scatter(g: Geometry, w: Array, y: Array) -> Array:
    summed, made = w.shape[0], w.shape[-1]
    first = g.first_spatial_axis
    shape = g.shape(y.shape[0], made, g.size)
    if split := tap_split(g, MAX_UNROLLED_TERMS // summed):
        return sum_tap_blocks(g, split, partial(_scatter, y=y), w, 1, shape, y.dtype)
    blocks = tuple(map(ceil_div, g.size, g.stride))
    ones, margins = (1,) * g.rank, (0,) * g.rank
    if not _pads_each_tap(g, summed):
        axes = list(zip(g.window, g.padding, g.stride, blocks, strict=True))
        margins = tuple((span - 1 - before) // stride for span, (before, _), stride, _ in axes)
        lengths = tuple(
            m + n + ceil_div(before, stride)
            for m, (_, (before, _), stride, n) in zip(margins, axes, strict=True)
        )
        y = shifted(y, first, tuple(-m for m in margins), lengths, ones)
    channel_axis = 2 * g.rank + 1 if g.channels_last else 1

    def term(y: Array, taps: tuple[range, ...], shifts: Ints) -> Array:
        part = shifted(y, first, tuple(map(operator.sub, margins, shifts)), blocks, ones)
        part = lax.expand_dims(part, range(first + 1, first + 2 * g.rank, 2))
        factors = permute(take_taps(w, 1, taps), "NSC", g.layout)
        factors = lax.expand_dims(factors, range(first, first + 2 * g.rank, 2))
        part, factors = (split_axis(a, channel_axis, g.groups) for a in (part, factors))
        products = (
            lax.slice_in_dim(part, c, c + 1, axis=channel_axis + 1) * factors[c : c + 1]
            for c in range(summed)
        )
        return lax.collapse(total(products), channel_axis, channel_axis + 2)

    return sum_phases(g, term, y, shape)


def _correlate(g: Geometry, x: Array, y: Array) -> Array:
    summed = x.shape[g.channel_axis] // g.groups
    shape = (y.shape[g.channel_axis], summed, *g.kernel)
    if split := _tap_blocks(g, summed):
        axis, limit = split

        def write_block(start: Any, taps: int, w: Array) -> Array:
            return write_at(w, _correlate(*_tap_block(g, x, axis, start, taps), y), start, 2 + axis)

        return for_each_block(g.kernel[axis], limit, write_block, jnp.zeros(shape, x.dtype))
    y = split_axis(y, g.channel_axis, g.groups)
    products = [part * y for part in _tap_inputs(g, x)]
    step = ceil_div(len(products), ceil_div(len(products), SUMS_PER_PASS))
    passes = [_sum_positions(g, products[i : i + step]) for i in range(0, len(products), step)]
    return jnp.concatenate(passes, axis=-1).reshape(shape)


def _sum_positions(g: Geometry, products: list[Array]) -> Array:
    """Sum several arrays over batch and space, reading the operands that they share once."""
    axes = [a for a in range(g.rank + 3) if a not in (g.channel_axis, g.channel_axis + 1)]
    if g.rank == 1 and not g.channels_last:
        # A reduction of several arrays over a sharded batch would gather it, so that comes after.
        return jnp.stack(_sum_together(products, axes[1:]), axis=-1).sum(0)
    # XLA vectorizes along the innermost axis only if the summed one is short enough to unroll.
    axis, count = axes[1], g.grid[0]
    rows = next((n for n in range(ROWS_PER_SUM, 4, -1) if count % n == 0), min(count, ROWS_PER_SUM))
    whole = count - count % rows
    parts = []
    for start, stop, blocks in [(0, whole, whole // rows), (whole, count, 1)]:
        if start < stop:
            cut = [
                split_axis(lax.slice_in_dim(a, start, stop, 1, axis), axis, blocks)
                for a in products
            ]
            parts.append(jnp.stack([a.sum(axes) for a in _sum_together(cut, [axis + 1])], axis=-1))
    return total(parts)


def _sum_together(arrays: list[Array], axes: list[int]) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), axes)
