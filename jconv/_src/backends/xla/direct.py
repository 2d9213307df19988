"""The "direct" algorithm: shifted slices times taps, summed in one fused loop.

It suits groups of few channels, depthwise above all, where a matrix product has nothing to reuse.
"""

from dataclasses import replace
from functools import partial
from math import prod

import jax
from jax import Array

from jconv._src.backends.xla import tap_sums
from jconv._src.backends.xla.arrays import VECTOR_LANES, materialized, reordered, zero_pad
from jconv._src.backends.xla.overlap import MAX_UNROLLED_TERMS, phase_terms
from jconv._src.backends.xla.rewrites import run_in_other_layout, run_mirrored
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.layouts import permute, split_axis, swap_channels
from jconv._src.core.problem import Problem

FEW_TAPS = 4
MAX_CHANNELS = 16


def declines(p: Problem) -> str | None:
    summed = max(p.x_channels, p.y_channels)
    if summed > MAX_CHANNELS:
        return f"it unrolls the channels of a group, and {summed} is more than {MAX_CHANNELS}"
    return None


def run(p: Problem, a: Array, b: Array) -> Array:
    if _group_fills_a_register(p):
        if p.op == "data_grad":
            return run_mirrored(_conv_group_by_group, p, a, b)
        return _conv_group_by_group(p, a, b)
    if _better_in_other_layout(p):
        return run_in_other_layout(_run, p, a, b)
    return _run(p, a, b)


def _group_fills_a_register(p: Problem) -> bool:
    g = p.geometry
    slides = (
        p.op != "weight_grad" and g.unit_stride and 1 < g.taps <= MAX_UNROLLED_TERMS // VECTOR_LANES
    )
    filled = p.x_channels == p.y_channels == VECTOR_LANES
    return g.channels_last and g.groups > 1 and slides and filled


def _conv_group_by_group(p: Problem, x: Array, w: Array) -> Array:
    """With the groups outermost, one group's weights stay in cache, and whole registers move."""
    g = p.geometry
    x, w = x.astype(p.sum_dtype), w.astype(p.sum_dtype)

    def parted() -> Array:
        groups = permute(split_axis(x, g.channel_axis, g.groups), "NSGI", "NGSI")
        return zero_pad(groups, 2, g.padding_to(g.covered))

    w = reordered(w, "GOIK", "GIKO", (g.groups, p.y_channels, *w.shape[1:]))
    one_group = partial(tap_sums.conv, replace(g.prepadded(g.covered), groups=1))
    y = materialized(jax.vmap(one_group, (1, 0), 1), materialized(parted), w)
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


def _run(p: Problem, a: Array, b: Array) -> Array:
    g = p.geometry
    a, b = a.astype(p.sum_dtype), b.astype(p.sum_dtype)
    if _joins_rows(p):
        if p.op == "data_grad":
            return run_mirrored(_run, p, a, b)
        return tap_sums.conv_joined_rows(g, a, _taps_first(b))
    if p.op == "data_grad":
        return tap_sums.data_grad(g, _taps_first(swap_channels(b, g.groups)), a, _pads_each_tap(p))
    op, b = (tap_sums.weight_grad, b) if p.op == "weight_grad" else (tap_sums.conv, _taps_first(b))
    if not _pads_each_tap(p):
        g, a = g.prepadded(g.covered), padded_image(g, a, g.covered)
    if g.taps <= FEW_TAPS and g.size == p.geometry.size:  # Cheap enough to fuse with neighbours.
        return op(g, a, b)
    return materialized(partial(op, g), a, b)


def _pads_each_tap(p: Problem) -> bool:
    """Whether testing the bounds at every tap costs less than a padded copy of the data."""
    g = p.geometry
    terms = (phase_terms(g) if p.op == "data_grad" else g.taps) * p.summed_channels
    if g.rank > 1:  # Only a strided image is large enough, against the sums, for its copy to hurt.
        return p.op != "data_grad" and terms <= min(9, 3 * prod(g.stride) - 3)
    if g.unit_stride and p.op == "weight_grad":
        return terms <= 3
    return terms <= 6 if g.channels_last else terms <= 4 and not g.unit_stride


def _taps_first(w: Array) -> Array:
    return reordered(w, "OIK", "IKO")
