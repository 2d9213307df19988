"""The "direct" algorithm: shifted slices times taps, summed in one fused loop.

It suits groups of few channels, where a matrix product has nothing to reuse. A weight is read as
(summed channel, *kernel, result channel), so that each tap is contiguous.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla import costs
from jconv._src.backends.xla.arrays import for_each_block, padded_copy, slice_at, total, write_at
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.fence import fenced, fenced_permute
from jconv._src.backends.xla.overlap import (
    MAX_UNROLLED_TERMS,
    phase_terms,
    sum_phases,
    sum_tap_blocks,
    take_taps,
    tap_split,
)
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry, Ints, ceil_div
from jconv._src.core.layouts import permute, split_axis, swap_channels
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "direct"
MAX_CHANNELS = 16
TAPS_PER_PASS = 9


def plan(p: Problem, target: Target) -> Plan | str:
    if p.geometry.is_symbolic:
        return "a spatial size is symbolic"
    if (channels := max(p.x_channels, p.y_channels)) > MAX_CHANNELS:
        return f"it unrolls the channels of a group, and {channels} is more than {MAX_CHANNELS}"
    return xla_plan(NAME, p, TapSums(), costs.of_direct(p))


@dataclass(frozen=True)
class TapSums:
    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        g, a, b = p.geometry, a.astype(p.sum_dtype), b.astype(p.sum_dtype)
        if p.op == "data_grad":
            return _data_grad(
                target, g, fenced_permute(target, swap_channels(b, g.groups), "OIK", "IKO"), a
            )
        g, a = g.prepadded(g.covered), padded_image(target, g, a, g.covered)
        if p.op == "weight_grad":
            return _weight_grad(g, a, b)
        w = fenced_permute(target, b, "OIK", "IKO")
        # Fused into its reader, a long sum would be computed again for each use.
        return _conv(g, a, w) if g.taps <= 4 else fenced(target, partial(_conv, g), a, w)


def _conv(g: Geometry, x: Array, w: Array) -> Array:
    summed, made, axis = w.shape[0], w.shape[-1], g.channel_axis
    shape = g.shape(x.shape[0], made, g.grid)
    if split := tap_split(g, g.kernel, MAX_UNROLLED_TERMS // summed):
        along, limit = split

        def add_block(start: Any, taps: int, y: Array) -> Array:
            return y + _conv(
                *_tap_block(g, x, along, start, taps), slice_at(w, start, taps, 1 + along)
            )

        return for_each_block(g.kernel[along], limit, add_block, jnp.zeros(shape, x.dtype))
    factors = split_axis(w.reshape(g.shape(-1, made, (1,) * g.rank)), axis, g.groups)
    products = (
        lax.slice_in_dim(_cells(g, x, tap), channel, channel + 1, axis=axis + 1)
        * factors[i : i + 1]
        for i, (channel, *tap) in enumerate(np.ndindex(summed, *g.kernel))
    )
    return total(products).reshape(shape)


def _data_grad(target: Target, g: Geometry, w: Array, y: Array) -> Array:
    summed, first, shape = (
        w.shape[0],
        g.first_spatial_axis,
        g.shape(y.shape[0], w.shape[-1], g.size),
    )
    if split := tap_split(g, phase_terms(g), MAX_UNROLLED_TERMS // summed):
        return sum_tap_blocks(g, split, partial(_data_grad, target, y=y), w, 1, shape, y.dtype)
    blocks, before = tuple(map(ceil_div, g.size, g.stride)), [pair[0] for pair in g.padding]
    margins = [(span - 1 - n) // s for span, n, s in zip(g.window, before, g.stride, strict=True)]
    ends = np.add(blocks, list(map(ceil_div, before, g.stride))) - g.grid
    y = padded_copy(target, y, first, zip(margins, ends.tolist(), strict=True))
    axis = 2 * g.rank + 1 if g.channels_last else 1

    def term(y: Array, taps: tuple[range, ...], shifts: Ints) -> Array:
        part = _strided(y, first, map(operator.sub, margins, shifts), blocks, (1,) * g.rank)
        part = lax.expand_dims(part, range(first + 1, first + 2 * g.rank, 2))
        factors = permute(take_taps(w, 1, taps), "NSC", g.layout)
        factors = lax.expand_dims(factors, range(first, first + 2 * g.rank, 2))
        part, factors = (split_axis(array, axis, g.groups) for array in (part, factors))
        products = (
            lax.slice_in_dim(part, c, c + 1, axis=axis + 1) * factors[c : c + 1]
            for c in range(summed)
        )
        return lax.collapse(total(products), axis, axis + 2)

    return sum_phases(target, g, term, y, shape)


def _weight_grad(g: Geometry, x: Array, y: Array) -> Array:
    axis = g.channel_axis
    shape = (y.shape[axis], x.shape[axis] // g.groups, *g.kernel)
    if split := tap_split(g, g.kernel, MAX_UNROLLED_TERMS):
        along, limit = split

        def write_block(start: Any, taps: int, w: Array) -> Array:
            return write_at(
                w, _weight_grad(*_tap_block(g, x, along, start, taps), y), start, 2 + along
            )

        return for_each_block(g.kernel[along], limit, write_block, jnp.zeros(shape, x.dtype))
    y = jnp.expand_dims(split_axis(y, axis, g.groups), axis + 2)
    products = [jnp.expand_dims(_cells(g, x, tap), axis + 1) * y for tap in np.ndindex(g.kernel)]
    # One reduction of several taps reads the data once. Over a sharded batch it would gather.
    first, sums = 1 if g.channels_last else 4, []
    for start in range(0, len(products), TAPS_PER_PASS):
        some = products[start : start + TAPS_PER_PASS]
        zeros = [np.zeros((), x.dtype)] * len(some)
        sums += lax.reduce(some, zeros, lambda a, b: list(map(lax.add, a, b)), [first])
    positions = (0, *range(first, first + g.rank - 1))
    return jnp.stack([array.sum(positions) for array in sums], -1).reshape(shape)


def _tap_block(g: Geometry, x: Array, axis: int, start: Any, taps: int) -> tuple[Geometry, Array]:
    block = g.with_axis(axis, kernel=taps)
    return block, slice_at(
        x, start * g.dilation[axis], block.covered[axis], g.first_spatial_axis + axis
    )


def _cells(g: Geometry, x: Array, tap: Sequence[int]) -> Array:
    """The cell that a tap reads in every window, with the groups as an axis."""
    cells = _strided(x, g.first_spatial_axis, map(operator.mul, tap, g.dilation), g.grid, g.stride)
    return split_axis(cells, g.channel_axis, g.groups)


def _strided(
    array: Array, first_axis: int, starts: Iterable[int], counts: Ints, strides: Ints
) -> Array:
    for axis, start, count, stride in zip(itertools.count(first_axis), starts, counts, strides):
        array = lax.slice_in_dim(array, start, start + (count - 1) * stride + 1, stride, axis)
    return array
