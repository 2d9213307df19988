"""Ways to restate a problem as another that an algorithm runs better."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._src.backends.xla.arrays import for_each_block, on_one_cpu, reordered, slice_at, write_at
from jconv._src.core.geometry import ceil_div
from jconv._src.core.layouts import axes_of, mirror_weight, permute
from jconv._src.core.problem import ARRAYS, Problem

PART_BYTES = 14 << 20
MIN_PARTS = 8  # Cutting and joining the batch are two more passes, which fewer do not repay.

Runner = Callable[[Problem, Array, Array], Array]


def run_mirrored(run: Runner, p: Problem, a: Array, b: Array) -> Array:
    """Slide the window over y instead of over x, which stride 1 allows."""
    groups = p.geometry.groups
    if p.op == "weight_grad":
        return mirror_weight(run(p.mirrored(), b, a), groups)
    return run(p.mirrored(), a, mirror_weight(b, groups))


def run_in_other_layout(run: Runner, p: Problem, a: Array, b: Array) -> Array:
    """Transpose the data, run, and transpose back."""
    other = p.with_layout(not p.geometry.channels_last)
    given, wanted = p.geometry.layout, other.geometry.layout

    if p.op == "weight_grad":
        return run(other, reordered(a, given, wanted), reordered(b, given, wanted))
    return reordered(run(other, reordered(a, given, wanted), b), wanted, given)


def run_by_examples(run: Runner, p: Problem, a: Array, w: Array, temporaries: int) -> Array:
    """Gather or scatter a large batch in parts, so that its passes over memory stay in cache.

    `temporaries` is the number of values that `run` would make for the whole batch.
    """
    parts = (p.data_size + temporaries) * p.dtype.itemsize // PART_BYTES
    if not on_one_cpu.get() or p.op == "weight_grad" or parts < MIN_PARTS:
        return run(p, a, w)
    limit = max(p.batch // parts, ceil_div(p.batch * p.weight_size, p.data_size))  # Each reads w.
    if 2 * limit > p.batch:
        return run(p, a, w)

    def step(start: Any, batch: int, result: Array) -> Array:
        part = run(replace(p, batch=batch), slice_at(a, start, batch, 0), w)
        return write_at(result, part, start, 0)

    return for_each_block(p.batch, limit, step, jnp.zeros(p.shapes[2], p.sum_dtype))


def run_by_groups(run: Runner, p: Problem, a: Array, b: Array, limit: int) -> Array:
    """Loop over the groups, `limit` at a time. They share nothing, so no work is repeated."""
    g = p.geometry
    names = ARRAYS[p.op]
    # Slice the weight in the order in which it is stored, or XLA first copies all of it.
    stored = p.weight_order
    weight_axis = axes_of(stored, g.rank + 2)["O"][0]
    axes = [weight_axis if name == "w" else g.channel_axis for name in names]

    def to_stored(name: str, array: Array) -> Array:
        return permute(array, "OIK", stored) if name == "w" else array

    def from_stored(name: str, array: Array) -> Array:
        return permute(array, stored, "OIK") if name == "w" else array

    *operands, zeros = map(to_stored, names, (a, b, jnp.zeros(p.shapes[2], p.sum_dtype)))

    def step(start: Any, groups: int, result: Array) -> Array:
        parts = []
        for name, array, axis in zip(names, operands, axes, strict=False):
            width = array.shape[axis] // g.groups
            parts.append(from_stored(name, slice_at(array, start * width, groups * width, axis)))
        part = to_stored(names[2], run(replace(p, geometry=replace(g, groups=groups)), *parts))
        return write_at(result, part, start * (result.shape[axes[2]] // g.groups), axes[2])

    return from_stored(names[2], for_each_block(g.groups, limit, step, zeros))
