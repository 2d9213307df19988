"""Ways to restate a problem as another that an algorithm runs better."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._algorithms.problem import ARRAYS, Problem, mirror_weight
from jconv._arrays import for_each_block, reordered, slice_at, write_at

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
    axes = [0 if name == "w" else g.channel_axis for name in ARRAYS[p.op]]
    widths = [shape[axis] // g.groups for shape, axis in zip(p.shapes, axes, strict=True)]

    def step(start: Any, groups: int, result: Array) -> Array:
        first, second = (
            slice_at(array, start * width, groups * width, axis)
            for array, width, axis in zip((a, b), widths, axes, strict=False)
        )
        part = run(replace(p, geometry=replace(g, groups=groups)), first, second)
        return write_at(result, part, start * widths[2], axes[2])

    return for_each_block(g.groups, limit, step, jnp.zeros(p.shapes[2], p.sum_dtype))
