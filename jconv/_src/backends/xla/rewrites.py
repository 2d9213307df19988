"""Recipes that restate a problem as another, which their `inner` recipe runs better."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._src.backends.xla.arrays import block_length, for_each_block, slice_at, write_at
from jconv._src.backends.xla.fence import fenced_permute
from jconv._src.core.geometry import ceil_div
from jconv._src.core.layouts import axes_of, mirror_weight, permute
from jconv._src.core.plan import Recipe
from jconv._src.core.problem import ARRAYS, Problem
from jconv._src.core.target import Target

PART_BYTES = 14 << 20
MIN_PARTS = 8  # Cutting and joining the batch are two more passes, which fewer parts do not repay.

Planner = Callable[[Problem, Target], Recipe]


@dataclass(frozen=True)
class Mirrored:
    """Slides the window over y instead of over x, which stride 1 allows."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        groups = p.geometry.groups
        if p.op == "weight_grad":
            return mirror_weight(self.inner(p.mirrored(), target, b, a), groups)
        return self.inner(p.mirrored(), target, a, mirror_weight(b, groups))


@dataclass(frozen=True)
class InOtherLayout:
    """Transposes the data, runs, and transposes back."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        other = p.in_other_layout()
        given, wanted = p.geometry.layout, other.geometry.layout
        a = fenced_permute(target, a, given, wanted)
        if p.op == "weight_grad":
            return self.inner(other, target, a, fenced_permute(target, b, given, wanted))
        return fenced_permute(target, self.inner(other, target, a, b), wanted, given)


@dataclass(frozen=True)
class ByExamples:
    """Runs a large batch in parts, so that its passes over memory stay in cache."""

    inner: Recipe
    limit: int

    def __call__(self, p: Problem, target: Target, a: Array, w: Array) -> Array:
        def step(start: Any, batch: int, result: Array) -> Array:
            part = self.inner(replace(p, batch=batch), target, slice_at(a, start, batch, 0), w)
            return write_at(result, part, start, 0)

        return for_each_block(p.batch, self.limit, step, jnp.zeros(p.shapes[2], p.sum_dtype))


def by_examples_if_large(planner: Planner, p: Problem, target: Target, temporaries: int) -> Recipe:
    """`temporaries` is the number of values that the recipe would make for the whole batch."""
    parts = (p.data_size + temporaries) * p.dtype.itemsize // PART_BYTES
    if not target.is_one_cpu or p.op == "weight_grad" or parts < MIN_PARTS:
        return planner(p, target)
    # Every part reads the whole weight, so its data should be no smaller than that.
    limit = max(p.batch // parts, ceil_div(p.batch * p.weight_size, p.data_size))
    if 2 * limit > p.batch:
        return planner(p, target)
    return ByExamples(planner(replace(p, batch=block_length(p.batch, limit)), target), limit)


@dataclass(frozen=True)
class ByGroups:
    """Loops over the groups, `limit` at a time. They share nothing, so no work is repeated."""

    inner: Recipe
    limit: int

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        g = p.geometry
        names = ARRAYS[p.op]
        # Slice the weight in the order in which it is stored, or XLA first copies all of it.
        weight_axis = axes_of(p.weight_order, g.rank + 2)["O"][0]
        axes = [weight_axis if name == "w" else g.channel_axis for name in names]

        def to_stored(name: str, array: Array) -> Array:
            return permute(array, "OIK", p.weight_order) if name == "w" else array

        def from_stored(name: str, array: Array) -> Array:
            return permute(array, p.weight_order, "OIK") if name == "w" else array

        operands = list(map(to_stored, names, (a, b)))

        def step(start: Any, groups: int, result: Array) -> Array:
            parts = []
            for name, array, axis in zip(names, operands, axes, strict=False):
                width = array.shape[axis] // g.groups
                parts.append(
                    from_stored(name, slice_at(array, start * width, groups * width, axis))
                )
            part = to_stored(names[2], self.inner(p.with_groups(groups), target, *parts))
            return write_at(result, part, start * (result.shape[axes[2]] // g.groups), axes[2])

        zeros = jnp.zeros(p.shapes[2], p.sum_dtype)
        return from_stored(names[2], for_each_block(g.groups, self.limit, step, zeros))
