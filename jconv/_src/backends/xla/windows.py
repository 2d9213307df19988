"""Cutting an image into windows, for unfold and for the convolution algorithms.

A layout of columns orders N (batch), C (channels), K (the kernel axes) and S (the window grid).
"""

from functools import partial

import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import VECTOR_LANES, padded_copy, total
from jconv._src.backends.xla.fence import fenced, fenced_permute
from jconv._src.core.geometry import Geometry, Ints, Pair, ceil_div, interleaved
from jconv._src.core.layouts import split_axis
from jconv._src.core.target import Target


def padded_image(target: Target, geometry: Geometry, x: Array, lengths: Ints) -> Array:
    """Pad or crop to `lengths`, with the windows kept in place."""
    return padded_copy(target, x, geometry.first_spatial_axis, geometry.padding_to(lengths))


def windows(target: Target, geometry: Geometry, x: Array, layout: str) -> Array:
    """Copy out every window. No arithmetic touches the data, and no tap is unrolled."""
    g = geometry
    if g.blocks == g.grid:
        lengths = g.block_aligned
    else:
        inner_steps = g.stride if layout.index("K") < layout.index("S") else g.dilation
        lengths = tuple(map(_length_in_whole_steps, g.size, g.covered, inner_steps, g.padding))
    padded = padded_image(target, g, x, lengths)
    long_hops = g.stride[0] >= 2 * VECTOR_LANES and g.blocks != g.grid and g.dilation == (1,)
    if long_hops and layout == "NCKS" and not g.channels_last:
        return _frames(target, g, padded)
    if g.taps == 1 or not target.is_one_cpu:
        return _windows(g, layout, padded)
    return fenced(target, partial(_windows, g, layout), padded)


def _length_in_whole_steps(size: int, needed: int, step: int, padding: Pair) -> int:
    fits_as_it_is = padding[0] == 0 and size >= needed and size % step == 0  # A crop is a copy.
    return size if fits_as_it_is else ceil_div(needed, step) * step


def _frames(target: Target, g: Geometry, x: Array) -> Array:
    """1-D windows far apart: transpose the signal once, not once per window that overlaps it."""
    (kernel,), (stride,), (batch, channels, length) = g.kernel, g.stride, x.shape
    phases = fenced_permute(target, x, "NCBP", "NCPB", (batch, channels, length // stride, stride))
    hops = g.with_axis(0, kernel=ceil_div(kernel, stride), stride=1).prepadded(phases.shape[-1:])
    columns = split_axis(_windows(hops, "NCKS", lax.collapse(phases, 1, 3)), 1, channels)
    columns = columns.swapaxes(2, 3).reshape(batch, channels, hops.taps * stride, *g.grid)
    return columns[:, :, :kernel]


def _windows(g: Geometry, layout: str, x: Array) -> Array:
    first = g.first_spatial_axis
    grid_axes = range(first, first + 2 * g.rank, 2)
    kernel_axes = range(first + 1, first + 2 * g.rank, 2)
    if g.blocks == g.grid:  # The windows do not overlap, so each is part of one block.
        x = x.reshape(*x.shape[:first], *interleaved(g.grid, g.stride), *x.shape[first + g.rank :])
        for axis, span, dilation in zip(kernel_axes, g.window, g.dilation, strict=True):
            x = lax.slice_in_dim(x, 0, span, dilation, axis)
    elif layout.index("K") < layout.index("S"):
        x = _gather_lattice(g, x, (g.kernel, g.dilation), (g.grid, g.stride))
    else:
        x = _gather_lattice(g, x, (g.grid, g.stride), (g.kernel, g.dilation))
        grid_axes, kernel_axes = kernel_axes, grid_axes
    channel_axis = x.ndim - 1 if g.channels_last else 1
    axes = {"N": [0], "C": [channel_axis], "K": kernel_axes, "S": grid_axes}
    return lax.transpose(x, [axis for letter in layout for axis in axes[letter]])


def _gather_lattice(
    g: Geometry, x: Array, outer: tuple[Ints, Ints], inner: tuple[Ints, Ints]
) -> Array:
    """Read cell `i*step + j*step` for (counts, steps) `inner` and `outer`, as axes (i1, j1, ...).

    One gather beats a concatenation of slices 5x, if its indices vary only in the outer loops.
    """
    first, (outer_counts, outer_steps), (counts, steps) = g.first_spatial_axis, outer, inner
    blocks = tuple(x.shape[first + axis] // step for axis, step in enumerate(steps))
    leading, trailing = x.shape[:first], x.shape[first + g.rank :]
    x = x.reshape(*leading, *interleaved(blocks, steps), *trailing)
    shape = (*outer_counts, 2 * g.rank)
    indices = []
    for axis, (outer_step, step) in enumerate(zip(outer_steps, steps, strict=True)):
        offset = lax.broadcasted_iota(np.int32, shape, axis) * outer_step
        slots = np.eye(2 * g.rank, dtype=np.int32).reshape(-1, *[1] * g.rank, 2 * g.rank)
        block, phase = lax.div(offset, np.int32(step)), lax.rem(offset, np.int32(step))
        indices += [block * slots[2 * axis], phase * slots[2 * axis + 1]]
    phase_axes = tuple(range(first + 1, first + 2 * g.rank, 2))
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(axis for axis in range(x.ndim) if axis not in phase_axes),
        collapsed_slice_dims=phase_axes,
        start_index_map=tuple(range(first, first + 2 * g.rank)),
    )
    sizes = (*leading, *interleaved(counts, (1,) * g.rank), *trailing)
    return lax.gather(x, total(indices), numbers, sizes, mode="promise_in_bounds")
