"""Run an op a few rows of windows at a time, so that its temporaries stay in cache.

Tiles cut a spatial axis, since the batch may be sharded or symbolic.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jconv._src.backends.xla.arrays import add_at, for_each_block, slice_at, write_at, zero_pad
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry, with_item
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target


class Tiles:
    """Cuts the grid into tiles of about `positions` windows.

    A convolution's cuts of the first spatial axis fall on multiples of `unit`.
    """

    def __init__(self, p: Problem, target: Target, positions: int, unit: int = 1) -> None:
        self.problem, self.target = p, target
        grid = p.geometry.grid
        # The outermost axis that can be cut finely enough keeps the longest contiguous runs.
        fine_enough = (a for a, count in enumerate(grid) if p.positions <= 4 * positions * count)
        self.axis = next(fine_enough, grid.index(max(grid)))
        self.data_axis = p.geometry.first_spatial_axis + self.axis
        self.count = grid[self.axis]
        self.stride = p.geometry.stride[self.axis]
        self.unit = unit if self.axis == 0 else 1
        self.rows = max(self.unit, self.count * positions // p.positions)
        self.whole = 2 * self.rows > self.count
        self.positions_per_example = prod(grid) // (1 if self.whole else self.count // self.rows)

    def conv(self, run: Callable[[Geometry, Array], Array], x: Array) -> Array:
        p = self.problem
        if self.whole:
            return run(p.geometry, x)
        read = self._reader(x)

        def step(start: Any, rows: int, y: Array) -> Array:
            return write_at(y, run(*read(start, rows)), start, self.data_axis)

        zeros = jnp.zeros(p.y_shape, p.sum_dtype)
        return for_each_block(self.count, self.rows, step, zeros, self.unit)

    def data_grad(self, run: Callable[[Geometry, Array], Array], y: Array) -> Array:
        p, g = self.problem, self.problem.geometry
        if self.whole:
            return run(g, y)

        def step(start: Any, rows: int, x: Array) -> Array:
            tile = g.with_axis(self.axis, grid=rows, padding=(0, 0))
            tile = tile.with_axis(self.axis, size=tile.block_aligned[self.axis])
            part = run(tile, slice_at(y, start, rows, self.data_axis))
            return add_at(x, part, start * self.stride, self.data_axis)

        shape = with_item(p.x_shape, self.data_axis, g.block_aligned[self.axis])
        x = for_each_block(self.count, self.rows, step, jnp.zeros(shape, p.sum_dtype))
        before, after = g.padding_to(g.block_aligned)[self.axis]
        return zero_pad(x, self.data_axis, [(-before, -after)])

    def weight_grad(
        self, run: Callable[[Geometry, Array, Array], Array], x: Array, y: Array
    ) -> Array:
        g = self.problem.geometry
        if self.whole:
            return run(g, x, y)
        read = self._reader(x)

        def part(start: Any, rows: int) -> Array:
            return run(*read(start, rows), slice_at(y, start, rows, self.data_axis))

        w = jax.eval_shape(lambda: part(0, 1))
        zeros = jnp.zeros(w.shape, w.dtype)
        return for_each_block(self.count, self.rows, lambda i, n, w: w + part(i, n), zeros)

    def _reader(self, x: Array) -> Callable[[Any, int], tuple[Geometry, Array]]:
        g = self.problem.geometry
        padded = padded_image(self.target, g, x, g.block_aligned)

        def read(start: Any, rows: int) -> tuple[Geometry, Array]:
            tile = g.with_axis(self.axis, grid=rows)
            size = tile.block_aligned
            part = slice_at(padded, start * self.stride, size[self.axis], self.data_axis)
            return tile.prepadded(size), part

        return read
