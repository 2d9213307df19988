"""Sums over batch and space in a form that XLA vectorizes, for the "direct" weight gradient."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import block_length, total
from jconv._src.core.geometry import Geometry, ceil_div
from jconv._src.core.layouts import split_axis

TERMS_PER_PASS = 72  # XLA vectorizes a sum over an outer axis only if it can unroll it.


def sum_positions(g: Geometry, arrays: list[Array], pairs: int) -> Array:
    """Sum arrays with `pairs` of channels in a group, and stack the sums on a last axis."""
    # More sums in a pass share more reads; more rows in a sum leave fewer partial sums to write.
    sums = 9 if pairs <= 16 else 5
    step = ceil_div(len(arrays), ceil_div(len(arrays), sums))
    passes = [arrays[i : i + step] for i in range(0, len(arrays), step)]
    return jnp.concatenate([_one_pass(g, some, TERMS_PER_PASS // sums) for some in passes], -1)


def _one_pass(g: Geometry, arrays: list[Array], most_rows: int) -> Array:
    """Reducing the arrays together reads the operands that they share once."""
    axis = 1 if g.channels_last else arrays[0].ndim - g.rank
    if g.rank == 1 and not g.channels_last:
        # A reduction of several arrays over a sharded batch would gather it, so that comes after.
        return jnp.stack(_sum_together(arrays, axis), axis=-1).sum(0)
    count, positions = g.grid[0], (0, *range(axis, axis + g.rank))
    rows = block_length(count, most_rows)
    whole = count - count % rows
    parts = []
    for start, stop, blocks in [(0, whole, whole // rows), (whole, count, 1)]:
        if start < stop:
            cut = [
                split_axis(lax.slice_in_dim(a, start, stop, 1, axis), axis, blocks) for a in arrays
            ]
            parts.append(jnp.stack([a.sum(positions) for a in _sum_together(cut, axis + 1)], -1))
    return total(parts)


def _sum_together(arrays: list[Array], axis: int) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), [axis])
