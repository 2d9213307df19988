"""Adding windows up into an image, for fold and for the convolution algorithms.

Layouts are as in `_windows`.
"""

import itertools
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jconv._src.backends.xla.arrays import (
    VECTOR_LANES,
    add_at,
    for_each_block,
    slice_at,
    total,
    zero_pad,
)
from jconv._src.backends.xla.fence import fenced
from jconv._src.core.geometry import (
    Geometry,
    Ints,
    ceil_div,
    covered_size,
    extent,
    interleaved,
    with_item,
)
from jconv._src.core.layouts import axes_of, permute
from jconv._src.core.target import Target

# More terms than this in one fused loop compile slowly and spill registers.
MAX_UNROLLED_TERMS = 81


def overlap_add(target: Target, geometry: Geometry, columns: Array, layout: str) -> Array:
    """Add each window's values to the cells that it covers: the adjoint of `windows`."""
    g = geometry
    axes = axes_of(layout, columns.ndim)
    shape = g.shape(columns.shape[axes["N"][0]], columns.shape[axes["C"][0]], g.size)
    if layout == "NSCK" and g.channels_last and g.rank > 1 and g.taps > 2 * prod(g.stride):
        return _add_axis_by_axis(target, g, columns).reshape(shape)
    if split := tap_split(g, phase_terms(g), MAX_UNROLLED_TERMS):
        add_block = partial(overlap_add, target, layout=layout)
        return sum_tap_blocks(g, split, add_block, columns, axes["K"][0], shape, columns.dtype)
    blocks = tuple(map(ceil_div, g.size, g.stride))

    def term(columns: Array, taps: tuple[range, ...], shifts: Ints) -> Array:
        part = take_taps(columns, axes["K"][0], taps)
        padding = [(s, n - s - count) for s, n, count in zip(shifts, blocks, g.grid, strict=True)]
        part = zero_pad(part, axes["S"][0], padding)
        part = permute(part, layout, g.layout.replace("S", "SK"))
        return interleave_axes(part, g.first_spatial_axis, g.rank)

    return sum_phases(target, g, term, columns, shape)


def _add_axis_by_axis(target: Target, g: Geometry, columns: Array) -> Array:
    """With the taps innermost, summing one axis at a time keeps the reads close together."""
    batch, channels = columns.shape[0], columns.shape[g.rank + 1]
    outer, last = g.on_axes(slice(-1)), g.on_axes(slice(-1, None))
    rows = columns.reshape(
        batch * prod(outer.grid), *last.grid, channels * outer.taps, *last.kernel
    )
    rows = overlap_add(target, last, rows, "NSCK")
    return overlap_add(
        target,
        outer,
        rows.reshape(batch, *outer.grid, last.size[0] * channels, *outer.kernel),
        "NSCK",
    )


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
        array, (*axes[:first], *interleaved(axes[first:middle], axes[middle:end]), *axes[end:])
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
    target: Target,
    g: Geometry,
    term: Callable[[Array, tuple[range, ...], Ints], Array],
    source: Array,
    shape: Ints,
) -> Array:
    """Build an image of `shape` phase by phase, so that no work goes to the stride's gaps.

    Cell `block*stride + phase` sums the taps that land on its phase. `term(source, taps, shifts)`
    gives their values for windows `block - shift`, with a block and a tap axis per spatial axis.
    """
    first = g.first_spatial_axis
    leading, trailing = shape[:first], shape[first + g.rank :]
    blocks = tuple(map(ceil_div, g.size, g.stride))
    axis_runs = _axis_runs(g)

    def build(source: Array, chosen: tuple[_Run, ...] = ()) -> Array:
        axis = len(chosen)
        if axis < g.rank:
            parts = [build(source, (*chosen, run)) for run in axis_runs[axis]]
            return lax.concatenate(parts, first + 2 * axis + 1)
        widths = tuple(run.width for run in chosen)
        terms = [
            term(
                source,
                tuple(range(tap, tap + w) for (tap, _), w in zip(sources, widths, strict=True)),
                tuple(shift for _, shift in sources),
            )
            for sources in itertools.product(*(run.sources for run in chosen))
        ]
        if not terms:
            return jnp.zeros((*leading, *interleaved(blocks, widths), *trailing), source.dtype)
        return total(terms)

    lengths = tuple(count * stride for count, stride in zip(blocks, g.stride, strict=True))
    # A few terms in long runs are as fast fused into their reader.
    fuses = g.taps == 1 or (g.stride[-1] >= 2 * VECTOR_LANES and g.taps <= 8 * prod(g.stride))
    image = build(source) if fuses else fenced(target, build, source)
    image = image.reshape(*leading, *lengths, *trailing)
    return lax.slice(image, (0,) * len(shape), shape)


def phase_terms(g: Geometry) -> Ints:
    """For each axis, the number of terms that `sum_phases` unrolls."""
    return tuple(sum(len(run.sources) for run in runs) for runs in _axis_runs(g))


def tap_split(g: Geometry, terms: Ints, max_terms: int) -> tuple[int, int] | None:
    """If the axes' `terms` are too many to unroll: the axis to loop over, and its taps per turn."""
    if prod(terms) <= max(max_terms, 1):
        return None
    axis = next(axis for axis, count in enumerate(terms) if count > 1)
    return axis, max(1, g.kernel[axis] * max_terms // (2 * prod(terms)))


def sum_tap_blocks(
    g: Geometry,
    split: tuple[int, int],
    data_grad: Callable[[Geometry, Array], Array],
    per_tap: Array,
    first_kernel_axis: int,
    shape: Ints,
    dtype: Any,
) -> Array:
    """The data gradient of a long kernel in a loop, a block of the taps of `per_tap` at a time."""
    axis, limit = split
    image_axis = g.first_spatial_axis + axis

    def add_block(start: Any, taps: int, image: Array) -> Array:
        size = covered_size(g.grid[axis], extent(taps, g.dilation[axis]), g.stride[axis])
        block = g.with_axis(axis, kernel=taps, size=size, padding=(0, 0))
        part = data_grad(block, slice_at(per_tap, start, taps, first_kernel_axis + axis))
        return add_at(image, part, start * g.dilation[axis], image_axis)

    image = jnp.zeros(with_item(shape, image_axis, g.covered[axis]), dtype)
    image = for_each_block(g.kernel[axis], limit, add_block, image)
    before, after = g.padding_to(g.covered)[axis]
    return zero_pad(image, image_axis, [(-before, -after)])
