"""A layer as a sum of layers, each with a part of its taps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import add_at, slice_at, write_at, zero_pad
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import ceil_div, covered_size, extent, with_item
from jconv._src.core.layouts import axes_of, permute, permuted_shape, split_axis
from jconv._src.core.plan import Plan
from jconv._src.core.problem import ARRAYS, Problem
from jconv._src.core.target import Target

FEW_PARTS = 64  # More would drift as they are added up, so they are split in several rounds.
UNROLLED_PARTS = 4  # In a loop, XLA's own convolution takes twice the time.
Recipe = Callable[..., Array]
Planner = Callable[[Problem], Plan | str]


def in_shorter_parts(p: Problem, most_taps: int, plan_of: Planner) -> Plan | str:
    """Cuts the kernel's longest axis."""
    g = p.geometry
    axis, parts = g.kernel.index(max(g.kernel)), min(ceil_div(g.taps, most_taps), FEW_PARTS)
    return _split(p, axis, ceil_div(g.kernel[axis], parts), plan_of)


def with_one_axis_fewer(p: Problem, plan_of: Planner) -> Plan | str:
    """One layer for each tap of the first axis."""
    if p != _part(p, 0, 1):
        return _split(p, 0, 1, plan_of)
    plan = plan_of(_folded(p))
    return plan if isinstance(plan, str) else replace(plan, recipe=Folded(plan.recipe))


def _split(p: Problem, axis: int, length: int, plan_of: Planner) -> Plan | str:
    taps = p.geometry.kernel[axis]
    part, last = (plan_of(_part(p, axis, n)) for n in (length, taps % length or length))
    if isinstance(part, str) or isinstance(last, str):
        return part if isinstance(part, str) else last
    recipe = Split(part.recipe, last.recipe, axis, length)
    return replace(part, recipe=recipe, cost=part.cost * taps / length)


def _cuts_y(p: Problem, axis: int) -> bool:
    """Whether a part reads a piece of y and makes all of x, which is then the shorter."""
    g = p.geometry
    return p.op == "data_grad" and g.stride[axis] == 1 and g.grid[axis] > g.size[axis]


def _part(p: Problem, axis: int, taps: int) -> Problem:
    """It gets the cells that its taps read, with their padding."""
    g = p.geometry
    halo = extent(taps, g.dilation[axis]) - 1
    if _cuts_y(p, axis):
        g = g.with_axis(axis, grid=g.size[axis] + halo, kernel=taps, padding=(halo, halo))
    else:
        size = covered_size(g.grid[axis], halo + 1, g.stride[axis])
        g = g.with_axis(axis, size=size, kernel=taps, padding=(0, 0))
    # Channels last, an axis joins the batch without a copy.
    g = replace(g, channels_last=g.channels_last or g.rank > 3)
    return replace(p, geometry=g, out_dtype=p.sum_dtype, epilogue=IDENTITY)


@dataclass(frozen=True)
class Split:
    inner: Recipe
    last: Recipe  # For the taps that are left over.
    axis: int
    length: int  # Of a part, in taps.

    def __call__(self, p: Problem, target: Target, a: Array, b: Array, *extras: Array) -> Array:
        g, axis, (*names, made) = p.geometry, self.axis, list(ARRAYS[p.op])
        inside = _part(p, axis, self.length).geometry
        in_w = axes_of(p.weight_order, g.rank + 2)["K"][axis]
        in_data, cut = inside.first_spatial_axis + axis, "y" if _cuts_y(p, axis) else "x"
        before, after = (g.mirrored().padding if cut == "y" else g.padding_to(g.covered))[axis]
        given = {
            name: array if name == "w" else permute(array, g.layout, inside.layout)
            for name, array in zip(names, (a, b), strict=True)
        }
        if cut in given:
            given[cut] = zero_pad(given[cut], in_data, [(before, after)])

        def add(recipe: Recipe, tap: Any, taps: int, sums: Array) -> Array:
            part = _part(p, axis, taps)
            cell = (g.kernel[axis] - taps - tap if cut == "y" else tap) * g.dilation[axis]
            length = (part.geometry.grid if cut == "y" else part.geometry.size)[axis]
            cuts = {"w": (tap, taps, in_w), cut: (cell, length, in_data)}
            operands = (slice_at(given[n], *cuts[n]) if n in cuts else given[n] for n in names)
            term = recipe(part, target, *operands)
            if made == "w":
                return write_at(sums, term, tap, in_w)
            return add_at(sums, term, cell, in_data) if made == cut else sums + term

        shape = p.shapes[2] if made == "w" else permuted_shape(p.shapes[2], g.layout, inside.layout)
        shape = with_item(shape, in_data, g.covered[axis]) if made == cut else shape
        whole, rest = divmod(g.kernel[axis], self.length)
        sums = lax.fori_loop(
            0,
            whole,
            lambda n, sums: add(self.inner, n * self.length, self.length, sums),
            jnp.zeros(shape, p.sum_dtype),
            unroll=whole <= UNROLLED_PARTS and g.rank <= 3,
        )
        sums = add(self.last, whole * self.length, rest, sums) if rest else sums
        if made == "w":
            return sums
        sums = zero_pad(sums, in_data, [(-before, -after)]) if made == cut else sums
        return p.epilogue.evaluate(permute(sums, inside.layout, g.layout), *extras)[0]


def _folded(p: Problem) -> Problem:
    g = p.geometry
    return replace(p, geometry=g.on_axes(slice(1, None)), batch=p.batch * g.grid[0])


@dataclass(frozen=True)
class Folded:
    """A part with one tap on its first axis, whose windows there join the batch."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        (*names, made), stride = list(ARRAYS[p.op]), p.geometry.stride[0]
        in_w = axes_of(p.weight_order, p.geometry.rank + 2)["K"][0]

        def operand(name: str, array: Array) -> Array:
            if name == "w":
                return array.squeeze(in_w)
            return lax.collapse(array[:, ::stride] if name == "x" else array, 0, 2)

        result = self.inner(_folded(p), target, *map(operand, names, (a, b)))
        if made == "w":
            return jnp.expand_dims(result, in_w)
        gaps = with_item(((0, 0, 0),) * (result.ndim + 1), 1, (0, 0, (stride - 1) * (made == "x")))
        return lax.pad(split_axis(result, 0, p.batch), np.zeros((), result.dtype), gaps)
