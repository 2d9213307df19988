"""The "fft" algorithm: products of spectra, in overlapping blocks where an axis is long.

It spreads rounding errors and NaNs over a whole block, so it runs only when it is named.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, log2, prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.core import rates
from jconv._src.core.geometry import Geometry, Ints, ceil_div
from jconv._src.core.layouts import mirror_weight, permute, split_axis
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "fft"
WINDOWS_PER_BLOCK, SHORTEST_BLOCK = 4, 1024


class Blocks(NamedTuple):
    """Of one axis."""

    length: int
    count: int  # type: ignore[assignment]
    hop: int  # The positions that each has results for.


def plan(p: Problem, target: Target) -> Plan | str:
    if p.is_integer:
        return "its sums are not exact"
    if p.geometry.is_symbolic:
        return "a spatial size is symbolic"
    return xla_plan(NAME, p, _convolve, inf)


def speedup(g: Geometry, batch: int = 1, x_channels: int = 1, y_channels: int = 1) -> float:
    """An estimate, against a native direct sum. Channels are per group."""
    blocks = _blocks(g)
    points, count = prod(b.length for b in blocks), batch * prod(b.count for b in blocks)
    transforms = count * (x_channels + y_channels) + x_channels * y_channels
    per_point = (
        rates.FFT_STEP * transforms * log2(points)
        + rates.FFT_PRODUCT * count * x_channels * y_channels
    )
    products = batch * prod(g.grid) * g.taps * x_channels * y_channels
    return g.groups * products / (rates.FFT_CALL + g.groups * points * per_point)


def fast_size(least: int) -> int:
    """The next with no prime factor above 5."""
    odd = (
        3**i * 5**j
        for i in range(least.bit_length() + 1)
        for j in range(least.bit_length() // 2 + 1)
    )
    return min(n << (ceil_div(least, n) - 1).bit_length() for n in odd)


def _blocks(g: Geometry) -> list[Blocks]:
    blocks = []
    for size, (before, _), window, covered in zip(
        g.size, g.padding, g.window, g.covered, strict=True
    ):
        positions = covered - window + 1
        # In a single block, the last windows may wrap around onto the zeros in front.
        whole = max(covered - max(before, 0), min(before + size, covered), window, positions)
        length = fast_size(max(WINDOWS_PER_BLOCK * window, SHORTEST_BLOCK))
        if whole <= 2 * length:
            blocks.append(Blocks(fast_size(whole), 1, positions))
        else:
            blocks.append(
                Blocks(length, ceil_div(positions, length - window + 1), length - window + 1)
            )
    return blocks


def _convolve(p: Problem, target: Target, a: Array, b: Array) -> Array:
    g = p.geometry
    a, b = (array.astype(p.sum_dtype) for array in (permute(a, g.layout, "NCS"), b))
    if p.op == "weight_grad":
        return _Spectra(g, p).weight_grad(a, permute(b, g.layout, "NCS"))
    if p.op == "data_grad":
        a, b = _spaced(a, g.stride), mirror_weight(b, g.groups)
        g = replace(g.mirrored(), size=a.shape[2:], stride=(1,) * g.rank)
    return permute(_Spectra(g, p).conv(a, b), "NCS", g.layout)


def _spaced(array: Array, steps: Ints) -> Array:
    """With zeros between the cells of its spatial axes."""
    gaps = [(0, 0, step - 1) for step in (1, 1, *steps)]
    return lax.pad(array, np.zeros((), array.dtype), gaps) if max(steps) > 1 else array


class _Spectra:
    """Its spectra have the axes (batch and blocks, group, channel, *frequencies)."""

    def __init__(self, g: Geometry, p: Problem) -> None:
        self.g, self.blocks, self.precision = g, _blocks(g), p.lax_precision
        self.lengths = [block.length for block in self.blocks]
        self.is_real = not jnp.issubdtype(p.sum_dtype, jnp.complexfloating)

    def _chunks(self) -> list[range]:
        """XLA transforms at most three axes at once. The innermost come first."""
        return [range(max(end - 3, -self.g.rank), end) for end in range(0, -self.g.rank, -3)]

    def _forward(self, array: Array) -> Array:
        for axes in self._chunks():
            transform = jnp.fft.rfftn if self.is_real and axes.stop == 0 else jnp.fft.fftn
            array = transform(array, [self.lengths[axis] for axis in axes], tuple(axes))
        return array

    def _inverse(self, array: Array) -> Array:
        for axes in reversed(self._chunks()):
            transform = jnp.fft.irfftn if self.is_real and axes.stop == 0 else jnp.fft.ifftn
            array = transform(array, [self.lengths[axis] for axis in axes], tuple(axes))
        return array

    def _reversed(self, array: Array) -> Array:
        """The spectrum that turns a product into a correlation, without conjugating the values."""
        return self._forward(array.conj()).conj()

    def _cut(self, array: Array, starts: Sequence[int], overlap: bool) -> Array:
        """Into blocks, which join the batch. The array begins `starts` cells into the first."""
        for axis, (start, (length, count, hop)) in enumerate(
            zip(starts, self.blocks, strict=True), 2
        ):
            length = length if overlap else hop
            total = length if count == 1 else (count + overlap) * hop
            array = zero_pad(array, axis, [(start, total - start - array.shape[axis])])
            if count > 1:
                hops = split_axis(array, axis, count + overlap)
                heads, tails = (
                    lax.slice_in_dim(hops, n, n + count, axis=axis) for n in (0, int(overlap))
                )
                array = lax.concatenate(
                    [heads, lax.slice_in_dim(tails, 0, length - hop, axis=axis + 1)], axis + 1
                )
                array = lax.collapse(jnp.moveaxis(array, axis, 1), 0, 2)
        return split_axis(array, 1, self.g.groups)

    def _of_image(self, x: Array) -> Array:
        return self._forward(self._cut(x, [before for before, _ in self.g.padding], overlap=True))

    def conv(self, x: Array, w: Array) -> Array:
        g = self.g
        image, taps = (
            self._of_image(x),
            self._reversed(split_axis(_spaced(w, g.dilation), 0, g.groups)),
        )
        if w.shape[1] == 1:
            products = image * taps[None, :, :, 0]
        else:
            products = jnp.einsum("ngi...,goi...->ngo...", image, taps, precision=self.precision)
        y = lax.collapse(self._inverse(products), 1, 3)
        for axis, (_, count, hop) in reversed(list(enumerate(self.blocks, 2))):
            y = lax.slice_in_dim(y, 0, hop, axis=axis)
            y = jnp.moveaxis(y.reshape(y.shape[0] // count, count, *y.shape[1:]), 1, axis)
            y = lax.collapse(y, axis, axis + 2)
        return y[
            ...,
            *(slice(0, count * step, step) for count, step in zip(g.grid, g.stride, strict=True)),
        ]

    def weight_grad(self, x: Array, y: Array) -> Array:
        g = self.g
        factors = self._reversed(self._cut(_spaced(y, g.stride), [0] * g.rank, overlap=False))
        sums = jnp.einsum(
            "ngi...,ngo...->goi...", self._of_image(x), factors, precision=self.precision
        )
        taps = map(slice, [0] * g.rank, g.window, g.dilation)
        return lax.collapse(self._inverse(sums), 0, 2)[..., *taps]
