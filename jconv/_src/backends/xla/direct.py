"""The "direct" algorithm: shifted slices times taps, summed in one fused loop.

It suits groups of few channels, depthwise above all, where a matrix product has nothing to reuse.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import jax
from jax import Array

from jconv._src.backends.xla import tap_sums
from jconv._src.backends.xla.arrays import VECTOR_LANES, zero_pad
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.fence import fenced, fenced_permute
from jconv._src.backends.xla.overlap import MAX_UNROLLED_TERMS, phase_terms
from jconv._src.backends.xla.rewrites import InOtherLayout, Mirrored
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import permute, split_axis, swap_channels
from jconv._src.core.plan import Plan, Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "direct"

FEW_TAPS = 4
MAX_CHANNELS = 16


def declines(p: Problem) -> str | None:
    summed = max(p.x_channels, p.y_channels)
    if summed > MAX_CHANNELS:
        return f"it unrolls the channels of a group, and {summed} is more than {MAX_CHANNELS}"
    return None


def plan(p: Problem, target: Target) -> Plan | str:
    return declines(p) or xla_plan(NAME, p, target, _recipe)


def _recipe(p: Problem, target: Target) -> Recipe:
    if _group_fills_a_register(p):
        return Mirrored(GroupByGroup()) if p.op == "data_grad" else GroupByGroup()
    if _better_in_other_layout(p):
        return InOtherLayout(_loops(p.in_other_layout()))
    return _loops(p)


def _loops(p: Problem) -> Recipe:
    if not _joins_rows(p):
        return TapSums(_pads_each_tap(p))
    return Mirrored(_loops(p.mirrored())) if p.op == "data_grad" else JoinedRows()


def _group_fills_a_register(p: Problem) -> bool:
    g = p.geometry
    slides = (
        p.op != "weight_grad" and g.unit_stride and 1 < g.taps <= MAX_UNROLLED_TERMS // VECTOR_LANES
    )
    filled = p.x_channels == p.y_channels == VECTOR_LANES
    return g.channels_last and g.groups > 1 and slides and filled


@dataclass(frozen=True)
class GroupByGroup:
    """With the groups outermost, one group's weights stay in cache, and whole registers move."""

    def __call__(self, p: Problem, target: Target, x: Array, w: Array) -> Array:
        g = p.geometry
        x, w = x.astype(p.sum_dtype), w.astype(p.sum_dtype)

        def parted() -> Array:
            groups = permute(split_axis(x, g.channel_axis, g.groups), "NSGI", "NGSI")
            return zero_pad(groups, 2, g.padding_to(g.covered))

        w = fenced_permute(target, w, "GOIK", "GIKO", (g.groups, p.y_channels, *w.shape[1:]))
        one_group = partial(tap_sums.conv, replace(g.prepadded(g.covered), groups=1))
        y = fenced(target, jax.vmap(one_group, (1, 0), 1), fenced(target, parted), w)
        return permute(y, "NGSO", "NSGO").reshape(p.y_shape)


def _better_in_other_layout(p: Problem) -> bool:
    """Loops vectorize along the innermost axis, so it must fill a register."""
    g = p.geometry
    row = prod(g.grid[-2:]) if _joins_rows(p.with_layout(False)) else g.grid[-1]
    per_group = min(p.x_channels, p.y_channels)
    if g.channels_last and g.groups > 1 and per_group > 1 and p.op != "weight_grad":
        # The innermost axis is then one group's channels, and no weight stays in a register.
        return row >= 3 * VECTOR_LANES and g.taps >= 3 * prod(g.stride)
    channels = g.groups * per_group
    inner, other = (channels, row) if g.channels_last else (row, channels)
    return inner < VECTOR_LANES and other >= 4 * VECTOR_LANES and g.taps >= 9 * prod(g.stride)


def _joins_rows(p: Problem) -> bool:
    """Whether to read an image's rows as one, so that no row ends in a partly filled register."""
    g = p.geometry
    if p.op == "weight_grad" or g.channels_last or g.rank == 1 or not g.unit_stride:
        return False
    width = g.size[-1]
    ragged = width % VECTOR_LANES != 0
    return ragged and g.grid[-1] == width and 1 < g.taps <= MAX_UNROLLED_TERMS // p.summed_channels


@dataclass(frozen=True)
class JoinedRows:
    def __call__(self, p: Problem, target: Target, x: Array, w: Array) -> Array:
        x, w = x.astype(p.sum_dtype), w.astype(p.sum_dtype)
        return tap_sums.conv_joined_rows(target, p.geometry, x, _taps_first(target, w))


@dataclass(frozen=True)
class TapSums:
    pads_each_tap: bool

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        g = p.geometry
        a, b = a.astype(p.sum_dtype), b.astype(p.sum_dtype)
        if p.op == "data_grad":
            w = _taps_first(target, swap_channels(b, g.groups))
            return tap_sums.data_grad(target, g, w, a, self.pads_each_tap)
        op: Callable[[Geometry, Array, Array], Array] = tap_sums.weight_grad
        if p.op == "conv":
            op, b = tap_sums.conv, _taps_first(target, b)
        if not self.pads_each_tap:
            g, a = g.prepadded(g.covered), padded_image(target, g, a, g.covered)
        if (
            g.taps <= FEW_TAPS and g.size == p.geometry.size
        ):  # Cheap enough to fuse with neighbours.
            return op(g, a, b)
        return fenced(target, partial(op, g), a, b)


def _pads_each_tap(p: Problem) -> bool:
    """Whether testing the bounds at every tap costs less than a padded copy of the data."""
    g = p.geometry
    terms = (prod(phase_terms(g)) if p.op == "data_grad" else g.taps) * p.summed_channels
    if g.rank > 1:  # Only a strided image is large enough, against the sums, for its copy to hurt.
        return p.op != "data_grad" and terms <= min(9, 3 * prod(g.stride) - 3)
    if g.unit_stride and p.op == "weight_grad":
        return terms <= 3
    return terms <= 6 if g.channels_last else terms <= 4 and not g.unit_stride


def _taps_first(target: Target, w: Array) -> Array:
    return fenced_permute(target, w, "OIK", "IKO")
