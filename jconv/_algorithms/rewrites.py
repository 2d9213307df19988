"""Ways to restate a problem as another that an algorithm runs better."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._algorithms.problem import ARRAYS, Problem, mirror_weight
from jconv._arrays import for_each_block, permute, reordered, slice_at, write_at

Runner = Callable[[Problem, Array, Array], Array]


def run_mirrored(run: Runner, p: Problem, a: Array, b: Array) -> Array:
    """Slide the window over y instead of over x, which stride 1 allows."""
    groups = p.geometry.groups
    if p.op == "correlate":
        return mirror_weight(run(p.mirrored(), b, a), groups)
    return run(p.mirrored(), a, mirror_weight(b, groups))


def run_in_other_layout(run: Runner, p: Problem, a: Array, b: Array) -> Array:
    """Transpose the data, run, and transpose back."""
    other = p.with_layout(not p.geometry.channels_last)
    given, wanted = p.geometry.layout, other.geometry.layout

    if p.op == "correlate":
        return run(other, reordered(a, given, wanted), reordered(b, given, wanted))
    return reordered(run(other, reordered(a, given, wanted), b), wanted, given)


def run_by_groups(run: Runner, p: Problem, a: Array, b: Array, limit: int) -> Array:
    """Loop over the groups, `limit` at a time. They share nothing, so no work is repeated."""
    g = p.geometry
    names = ARRAYS[p.op]
    # Slice the weight in the order in which it is stored, or XLA first copies all of it.
    stored = "OIK" if p.taps_last else "KIO"
    axes = [(0 if p.taps_last else g.rank + 1) if name == "w" else g.channel_axis for name in names]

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
