"""Run an op a few rows of windows at a time, to bound its temporaries.

Tiles cut a spatial axis, since the batch may be sharded or symbolic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._src.backends.xla.arrays import add_at, for_each_block, slice_at, write_at, zero_pad
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry, Ints, with_item
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

Run = Callable[[Geometry, Array, Array], Array]


class Tiles:
    def __init__(self, p: Problem, target: Target, count: int) -> None:
        self.p, self.g, self.target, grid = p, p.geometry, target, p.geometry.grid
        self.axis = next((a for a, n in enumerate(grid) if n >= count), grid.index(max(grid)))
        self.data_axis, self.stride = (
            self.g.first_spatial_axis + self.axis,
            self.g.stride[self.axis],
        )
        self.rows, self.is_whole = max(1, grid[self.axis] // count), count == 1

    def _each(self, step: Callable[[Any, int, Array], Array], shape: Ints) -> Array:
        return for_each_block(
            self.g.grid[self.axis], self.rows, step, jnp.zeros(shape, self.p.sum_dtype)
        )

    def _cells(self, padded: Array, start: Any, rows: int) -> tuple[Geometry, Array]:
        tile = self.g.with_axis(self.axis, grid=rows)
        part = slice_at(padded, start * self.stride, tile.block_aligned[self.axis], self.data_axis)
        return tile.prepadded(tile.block_aligned), part

    def conv(self, run: Run, x: Array, w: Array) -> Array:
        if self.is_whole:
            return run(self.g, x, w)
        cells = partial(self._cells, padded_image(self.target, self.g, x, self.g.block_aligned))
        return self._each(
            lambda i, n, y: write_at(y, run(*cells(i, n), w), i, self.data_axis), self.p.y_shape
        )

    def weight_grad(self, run: Run, x: Array, y: Array) -> Array:
        if self.is_whole:
            return run(self.g, x, y)
        cells = partial(self._cells, padded_image(self.target, self.g, x, self.g.block_aligned))
        return self._each(
            lambda i, n, w: w + run(*cells(i, n), slice_at(y, i, n, self.data_axis)), self.p.w_shape
        )

    def data_grad(self, run: Run, y: Array, w: Array) -> Array:
        g, axis = self.g, self.axis
        if self.is_whole:
            return run(g, y, w)

        def step(start: Any, rows: int, x: Array) -> Array:
            tile = g.with_axis(axis, grid=rows, padding=(0, 0))
            tile = tile.with_axis(axis, size=tile.block_aligned[axis])
            part = run(tile, slice_at(y, start, rows, self.data_axis), w)
            return add_at(x, part, start * self.stride, self.data_axis)

        x = self._each(step, with_item(self.p.x_shape, self.data_axis, g.block_aligned[axis]))
        before, after = g.padding_to(g.block_aligned)[axis]
        return zero_pad(x, self.data_axis, [(-before, -after)])
