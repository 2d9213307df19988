"""Resampling, warping and unpooling by gathers and scatters."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import total
from jconv._src.backends.xla.fence import fenced
from jconv._src.core.geometry import Ints, with_item
from jconv._src.core.resampling import ResampleProblem, Taps
from jconv._src.core.target import Target
from jconv._src.core.warping import IndexedProblem, SlopeProblem, Warp, WarpProblem

UNROLLED_TAPS = 6


def weighted(x: Array, axis: int, cells: Any, weights: Any | None) -> Array:
    """Resample one axis by a row of cells for each result. Without weights, it copies."""
    take = partial(jnp.take, x, axis=axis, mode="clip")
    if weights is None:
        return take(cells[:, 0])

    def term(cells: Any, weights: Any) -> Array:
        shape = (1,) * axis + weights.shape + (1,) * (x.ndim - axis - 1)
        weights = jnp.asarray(weights, jnp.finfo(x.dtype).dtype).reshape(shape)
        return jnp.where(weights == 0, 0, take(cells)) * weights

    if cells.shape[1] > UNROLLED_TAPS:
        return term(cells, weights).sum(axis + 1)
    return total(term(cells[:, tap], weights[:, tap]) for tap in range(cells.shape[1]))


def resample(p: ResampleProblem, target: Target, source: Array) -> Array:
    axes = enumerate(p.resampling.forward, p.resampling.first_axis)
    steps = [(axis, taps) for axis, taps in axes if taps is not None]
    only_copies = all(taps.copies for _, taps in steps) and not p.resampling.transposed

    def along(axis: int, taps: Taps, x: Array) -> Array:
        cells, weights = taps.rows()
        return weighted(x, axis, cells.astype(np.int32), None if taps.copies else weights)

    def forward(x: Array) -> Array:
        *others, last = sorted(steps, key=lambda step: step[1].count / step[1].size)
        for step in others:  # Fused into the next, each result would be made once for each tap.
            x = along(*step, x) if only_copies else fenced(target, partial(along, *step), x)
        return along(*last, x)

    x = source if only_copies else source.astype(p.sum_dtype)
    return _transposed(forward, p.result_shape, x) if p.resampling.transposed else forward(x)


def _transposed(linear: Callable[[Array], Array], shape: Ints, cotangent: Array) -> Array:
    return jax.vjp(linear, jnp.zeros(shape, cotangent.dtype))[1](cotangent)[0]


def _axis_taps(warp: Warp, axis: int, places: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Each tap's offset in the image, whether it exists, and its weight."""
    size, reach = jnp.asarray(warp.size[axis]), warp.taps + 1
    places = jnp.where((places > -reach) & (places < size + reach), places, -reach)
    below = jnp.floor(places)
    for tap, (first, *others) in enumerate(warp.polynomials(axis), warp.first_tap):
        cell, way = below.astype(np.int32) + tap, places - below
        weight = reduce(lambda value, c: value * way + c, others, jnp.full_like(way, first))
        yield cell * jnp.asarray(warp.strides[axis]), (cell >= 0) & (cell < size), weight


def warp(p: WarpProblem, target: Target, source: Array, points: Array) -> Array:
    axes = [_axis_taps(p.warp, *axis) for axis in enumerate(jnp.unstack(points, axis=2))]
    taps = [tuple(zip(*tap, strict=True)) for tap in itertools.product(*axes)]
    spread = partial(jnp.expand_dims, axis=p.channel_axis)

    def forward(image: Array) -> Array:
        terms = []
        for offsets, exists, weights in taps:
            cells = jnp.take_along_axis(image, spread(total(offsets)), p.cell_axis, mode="clip")
            cells = cells if p.warp.taps == 1 else cells * spread(prod(weights))
            terms.append(jnp.where(spread(reduce(jnp.logical_and, exists)), cells, 0))
        return total(terms)

    x = source.astype(p.sum_dtype)
    return _transposed(forward, p.result_shape, x) if p.warp.transposed else forward(x)


def slopes(p: SlopeProblem, target: Target, image: Array, points: Array, cotangent: Array) -> Array:
    along = (
        warp(replace(p, warp=p.warp.derived(a)), target, image, points)
        for a in range(len(p.warp.size))
    )
    return jnp.stack([(values * cotangent).sum(p.channel_axis) for values in along], -1)


def unpool(p: IndexedProblem, target: Target, values: Array, indices: Array) -> Array:
    counts = (lax.broadcasted_iota(np.int32, values.shape, axis) for axis in range(values.ndim))
    places = with_item(tuple(counts), p.cell_axis, indices)
    zeros = jnp.zeros(p.result_shape, values.dtype)
    return zeros.at[places].set(values, mode="drop", wrap_negative_indices=False)
