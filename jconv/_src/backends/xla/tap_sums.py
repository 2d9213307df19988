"""The loops of the "direct" algorithm, with one unrolled term per tap and summed channel.

A weight is read as (summed channel, *kernel, result channel), so that each tap is contiguous.
"""

import operator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import (
    for_each_block,
    padded_copy,
    shifted,
    slice_at,
    total,
    write_at,
)
from jconv._src.backends.xla.fence import fenced
from jconv._src.backends.xla.overlap import (
    MAX_UNROLLED_TERMS,
    phase_terms,
    sum_phases,
    sum_tap_blocks,
    take_taps,
    tap_split,
)
from jconv._src.backends.xla.reductions import sum_positions
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry, Ints, ceil_div
from jconv._src.core.layouts import permute, split_axis
from jconv._src.core.target import Target

TERMS_PER_CHAIN = 9


def conv(g: Geometry, x: Array, w: Array) -> Array:
    summed, made = w.shape[0], w.shape[-1]
    shape = g.shape(x.shape[0], made, g.grid)
    if split := tap_split(g, g.kernel, MAX_UNROLLED_TERMS // summed):
        axis, limit = split

        def add_block(start: Any, taps: int, y: Array) -> Array:
            block, cells = _tap_block(g, x, axis, start, taps)
            return y + conv(block, cells, slice_at(w, start, taps, 1 + axis))

        return for_each_block(g.kernel[axis], limit, add_block, jnp.zeros(shape, x.dtype))
    factors = split_axis(w.reshape(g.shape(-1, made, (1,) * g.rank)), g.channel_axis, g.groups)
    products = [
        _channel(g, _cells(g, x, tuple(tap)), channel) * factors[i : i + 1]
        for i, (channel, *tap) in enumerate(np.ndindex(summed, *g.kernel))
    ]
    # Each addition waits for the one before it, so long sums run as several side by side.
    chains = [
        total(products[i : i + TERMS_PER_CHAIN]) for i in range(0, len(products), TERMS_PER_CHAIN)
    ]
    return total(chains).reshape(shape)


def conv_joined_rows(target: Target, g: Geometry, x: Array, w: Array) -> Array:
    """Where a column of taps leaves its row it reads the next one, so its sum is masked there."""
    height, width = g.grid[-2:]
    (top, _), (left, _) = g.padding[-2:]
    joined = g.on_axes(slice(-1)).with_axis(
        g.rank - 2,
        size=g.size[-2] * width,
        grid=height * width,
        dilation=g.dilation[-2] * width,
        padding=(top * width + left, 0),
    )
    lengths = (*joined.covered[:-1], joined.covered[-1] + g.window[-1] - 1)

    def add_columns(x: Array, w: Array) -> Array:
        sums = []
        for column, offset in enumerate(range(0, g.window[-1], g.dilation[-1])):
            part = conv(joined.prepadded(joined.covered), x[..., offset:], w[..., column, :])
            cells = np.arange(width) + offset - left
            inside = (cells >= 0) & (cells < width)
            mask = lax.expand_dims(np.tile(inside, height), range(g.rank))
            sums.append(part if inside.all() else jnp.where(mask, part, 0))
        return total(sums)

    y = fenced(
        target, add_columns, padded_image(target, joined, lax.collapse(x, g.rank), lengths), w
    )
    return split_axis(y, g.rank, height)


def data_grad(target: Target, g: Geometry, w: Array, y: Array, pad_each_tap: bool = False) -> Array:
    summed, made = w.shape[0], w.shape[-1]
    first = g.first_spatial_axis
    shape = g.shape(y.shape[0], made, g.size)
    if split := tap_split(g, phase_terms(g), MAX_UNROLLED_TERMS // summed):
        return sum_tap_blocks(g, split, partial(data_grad, target, y=y), w, 1, shape, y.dtype)
    blocks = tuple(map(ceil_div, g.size, g.stride))
    ones, margins = (1,) * g.rank, (0,) * g.rank
    if not pad_each_tap:
        axes = list(zip(g.window, g.padding, g.stride, blocks, strict=True))
        margins = tuple((span - 1 - before) // stride for span, (before, _), stride, _ in axes)
        ends = [n + ceil_div(before, stride) for _, (before, _), stride, n in axes]
        y = padded_copy(
            target, y, first, zip(margins, map(operator.sub, ends, g.grid), strict=True)
        )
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

    return sum_phases(target, g, term, y, shape)


def weight_grad(g: Geometry, x: Array, y: Array) -> Array:
    summed = x.shape[g.channel_axis] // g.groups
    shape = (y.shape[g.channel_axis], summed, *g.kernel)
    if split := tap_split(g, g.kernel, MAX_UNROLLED_TERMS):
        axis, limit = split

        def write_block(start: Any, taps: int, w: Array) -> Array:
            return write_at(
                w, weight_grad(*_tap_block(g, x, axis, start, taps), y), start, 2 + axis
            )

        return for_each_block(g.kernel[axis], limit, write_block, jnp.zeros(shape, x.dtype))
    axis = g.channel_axis
    y = jnp.expand_dims(split_axis(y, axis, g.groups), axis + 1)
    products = [
        jnp.expand_dims(split_axis(_cells(g, x, tap), axis, g.groups), axis + 2) * y
        for tap in np.ndindex(g.kernel)
    ]
    return (
        sum_positions(g, products, pairs=summed * y.shape[axis + 2]).swapaxes(1, 2).reshape(shape)
    )


def _channel(g: Geometry, data: Array, index: int) -> Array:
    """One channel of every group, shaped to broadcast against the group's result channels."""
    grouped = split_axis(data, g.channel_axis, g.groups)
    return lax.slice_in_dim(grouped, index, index + 1, axis=g.channel_axis + 1)


def _tap_block(g: Geometry, x: Array, axis: int, start: Any, taps: int) -> tuple[Geometry, Array]:
    block = g.with_axis(axis, kernel=taps)
    cells = slice_at(x, start * g.dilation[axis], block.covered[axis], g.first_spatial_axis + axis)
    return block, cells


def _cells(g: Geometry, x: Array, tap: Ints) -> Array:
    """The cell that a tap reads in every window."""
    axes = zip(tap, g.dilation, g.padding, strict=True)
    starts = tuple(k * dilation - before for k, dilation, (before, _) in axes)
    return shifted(x, g.first_spatial_axis, starts, g.grid, g.stride)
