"""Cutting an image into windows, and adding windows back up: shared by patches and convolutions.

A layout of columns orders N (batch), C (channels), K (the kernel axes) and S (the window grid).
"""

import itertools
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._arrays import (
    add_at,
    axes_of,
    for_each_block,
    materialized,
    permute,
    slice_at,
    total,
    zero_pad,
)
from jconv._geometry import Geometry, Ints, ceil_div, covered_size, extent, with_item

# More terms than this in one fused loop compile slowly and spill registers.
MAX_UNROLLED_TERMS = 81


def padded_image(geometry: Geometry, x: Array, lengths: Ints) -> Array:
    """Pad or crop to `lengths`, once: a pad fused into its readers tests bounds at every tap."""
    padding = geometry.padding_to(lengths)
    pad = partial(zero_pad, first_axis=geometry.first_spatial_axis, padding=padding)
    return materialized(pad, x) if np.max(padding) > 0 else pad(x)


def windows(geometry: Geometry, x: Array, layout: str) -> Array:
    """Copy out every window. No arithmetic touches the data, and no tap is unrolled."""
    g, first = geometry, geometry.first_spatial_axis
    x = padded_image(g, x, g.block_aligned)
    x = x.reshape(*x.shape[:first], *_interleaved(g.blocks, g.stride), *x.shape[first + g.rank :])
    block_axes = range(first, first + 2 * g.rank, 2)
    phase_axes = range(first + 1, first + 2 * g.rank, 2)
    if g.blocks == g.grid:  # The windows do not overlap, so each is part of one block.
        for axis, span, dilation in zip(phase_axes, g.window, g.dilation, strict=True):
            x = lax.slice_in_dim(x, 0, span, dilation, axis)
    else:
        x = _gather_taps(g, x, block_axes, phase_axes)
    channel_axis = x.ndim - 1 if g.channels_last else 1
    axes = {"N": [0], "C": [channel_axis], "K": phase_axes, "S": block_axes}
    return lax.transpose(x, [axis for letter in layout for axis in axes[letter]])


def _gather_taps(g: Geometry, blocks: Array, block_axes: range, phase_axes: range) -> Array:
    """Turn each phase axis into a kernel axis. One gather beats a concatenation of slices 5x."""
    starts = [
        divmod(k * d, s) for k, d, s in zip(np.indices(g.kernel), g.dilation, g.stride, strict=True)
    ]
    indices = np.stack([part for start in starts for part in start], axis=-1).astype(np.int32)
    spatial = slice(block_axes.start, phase_axes[-1] + 1)
    sizes = list(blocks.shape)
    sizes[spatial] = _interleaved(g.grid, (1,) * g.rank)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(axis for axis in range(blocks.ndim) if axis not in phase_axes),
        collapsed_slice_dims=tuple(phase_axes),
        start_index_map=tuple(range(blocks.ndim)[spatial]),
    )
    return lax.gather(blocks, indices, numbers, sizes, mode="promise_in_bounds")


def overlap_add(geometry: Geometry, columns: Array, layout: str) -> Array:
    """Add each window's values to the cells that it covers: the adjoint of `windows`."""
    g = geometry
    axes = axes_of(layout, columns.ndim)
    shape = g.shape(columns.shape[axes["N"][0]], columns.shape[axes["C"][0]], g.size)
    if split := tap_split(g, MAX_UNROLLED_TERMS):
        add_block = partial(overlap_add, layout=layout)
        return sum_tap_blocks(g, split, add_block, columns, axes["K"][0], shape, columns.dtype)
    blocks = tuple(map(ceil_div, g.size, g.stride))

    def term(taps: tuple[range, ...], shifts: Ints) -> Array:
        part = take_taps(columns, axes["K"][0], taps)
        padding = [(s, n - s - count) for s, n, count in zip(shifts, blocks, g.grid, strict=True)]
        part = zero_pad(part, axes["S"][0], padding)
        part = permute(part, layout, g.layout.replace("S", "SK"))
        return interleave_axes(part, g.first_spatial_axis, g.rank)

    return sum_phases(g, term, shape, columns.dtype)


def take_taps(array: Array, first_axis: int, taps: tuple[range, ...]) -> Array:
    starts, limits = [0] * array.ndim, list(array.shape)
    for axis, run in enumerate(taps, first_axis):
        starts[axis], limits[axis] = run.start, run.stop
    return lax.slice(array, starts, limits)


def interleave_axes(array: Array, first: int, rank: int) -> Array:
    """Reorder axes (a1, a2, ..., b1, b2, ...), which start at `first`, to (a1, b1, a2, b2, ...)."""
    axes = tuple(range(array.ndim))
    middle, end = first + rank, first + 2 * rank
    return lax.transpose(
        array, (*axes[:first], *_interleaved(axes[first:middle], axes[middle:end]), *axes[end:])
    )


class _Run(NamedTuple):
    """Neighbouring phases that neighbouring taps feed alike, so one slice serves them all."""

    width: int
    sources: list[tuple[int, int]]  # The first tap, and how many blocks it moves a window.


def _runs(kernel: int, stride: int, dilation: int, before: int) -> list[_Run]:
    phases: list[list[tuple[int, int]]] = [[] for _ in range(stride)]
    for tap in range(kernel):
        shift, phase = divmod(tap * dilation - before, stride)
        phases[phase].append((tap, shift))
    runs = [_Run(1, phases[0])]
    for sources in phases[1:]:
        last = runs[-1]
        if sources == [(tap + last.width, shift) for tap, shift in last.sources]:
            runs[-1] = _Run(last.width + 1, last.sources)
        else:
            runs.append(_Run(1, sources))
    return runs


def _axis_runs(g: Geometry) -> list[list[_Run]]:
    return list(map(_runs, g.kernel, g.stride, g.dilation, [before for before, _ in g.padding]))


def sum_phases(
    g: Geometry, term: Callable[[tuple[range, ...], Ints], Array], shape: Ints, dtype: Any
) -> Array:
    """Build an image of `shape` phase by phase, so that no work goes to the stride's gaps.

    Cell `block*stride + phase` sums the taps that land on its phase. `term(taps, shifts)` gives
    those taps' values for windows `block - shift`, with a block and a tap axis per spatial axis.
    """
    first = g.first_spatial_axis
    leading, trailing = shape[:first], shape[first + g.rank :]
    blocks = tuple(map(ceil_div, g.size, g.stride))
    axis_runs = _axis_runs(g)

    def build(chosen: tuple[_Run, ...]) -> Array:
        axis = len(chosen)
        if axis < g.rank:
            parts = [build((*chosen, run)) for run in axis_runs[axis]]
            return lax.concatenate(parts, first + 2 * axis + 1)
        widths = tuple(run.width for run in chosen)
        terms = [
            term(
                tuple(range(tap, tap + w) for (tap, _), w in zip(sources, widths, strict=True)),
                tuple(shift for _, shift in sources),
            )
            for sources in itertools.product(*(run.sources for run in chosen))
        ]
        if not terms:
            return jnp.zeros((*leading, *_interleaved(blocks, widths), *trailing), dtype)
        return total(terms)

    lengths = tuple(count * stride for count, stride in zip(blocks, g.stride, strict=True))
    image = build(()).reshape(*leading, *lengths, *trailing)
    return lax.slice(image, (0,) * image.ndim, shape)


def tap_split(g: Geometry, max_terms: int) -> tuple[int, int] | None:
    """If `sum_phases` would unroll too much: the kernel axis to loop over, and the taps a turn."""
    counts = [sum(len(run.sources) for run in runs) for runs in _axis_runs(g)]
    if prod(counts) <= max(max_terms, 1):
        return None
    axis = next(axis for axis, count in enumerate(counts) if count > 1)
    return axis, max(1, g.kernel[axis] * max_terms // (2 * prod(counts)))


def sum_tap_blocks(
    g: Geometry,
    split: tuple[int, int],
    scatter: Callable[[Geometry, Array], Array],
    per_tap: Array,
    first_kernel_axis: int,
    shape: Ints,
    dtype: Any,
) -> Array:
    """Scatter a long kernel in a loop, a block of the taps of `per_tap` at a time."""
    axis, limit = split
    image_axis = g.first_spatial_axis + axis

    def add_block(start: Any, taps: int, image: Array) -> Array:
        size = covered_size(g.grid[axis], extent(taps, g.dilation[axis]), g.stride[axis])
        block = g.with_axis(axis, kernel=taps, size=size, padding=(0, 0))
        part = scatter(block, slice_at(per_tap, start, taps, first_kernel_axis + axis))
        return add_at(image, part, start * g.dilation[axis], image_axis)

    image = jnp.zeros(with_item(shape, image_axis, g.covered[axis]), dtype)
    image = for_each_block(g.kernel[axis], limit, add_block, image)
    before, after = g.padding_to(g.covered)[axis]
    return zero_pad(image, image_axis, [(-before, -after)])


def _interleaved(first: Ints, second: Ints) -> Ints:
    return tuple(itertools.chain(*zip(first, second, strict=True)))
