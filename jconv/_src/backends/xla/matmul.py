"""The "matmul" algorithm: windows and a matrix product, or a product and overlap-add.

In the layouts here, G is the group, I and O are the x and y channels within it, N is the batch,
S the window grid and K the kernel. Each group has a matrix, with a row or a column for each window.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla import costs
from jconv._src.backends.xla.arrays import total
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.fence import fenced_permute
from jconv._src.backends.xla.overlap import overlap_add, take_taps
from jconv._src.backends.xla.tiling import Tiles
from jconv._src.backends.xla.windows import windows
from jconv._src.core.geometry import Geometry, Ints
from jconv._src.core.layouts import axes_of, permute
from jconv._src.core.plan import Plan, Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "matmul"
TILE_BYTES = 16 << 20  # Of windows, on a CPU. Other devices run the whole layer at once.


def plan(p: Problem, target: Target) -> Plan | str:
    if p.geometry.is_symbolic:
        return "a spatial size is symbolic"
    g, tiles = p.geometry, 1
    if target.platform == "cpu" and g.taps > prod(g.stride):
        tiles = max(1, p.positions * p.window_values * p.sum_dtype.itemsize // TILE_BYTES)
    # A matrix for each example leaves channels-first data in place, but reads the weight again.
    per_example = not g.channels_last and prod(g.grid) >= tiles * p.y_channels
    recipe: Recipe = Product(tiles, per_example)
    if target.platform != "cpu" and p.op == "conv" and g.taps > g.kernel[-1] * prod(g.stride):
        recipe = RowByRow(recipe)
    return xla_plan(NAME, p, recipe, costs.of_matmul(p))


@dataclass(frozen=True)
class RowByRow:
    """One product for each row of the kernel, so that the windows stay small without a loop."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, x: Array, w: Array) -> Array:
        def part(taps: Ints) -> Array:
            g = p.geometry
            for axis, tap in enumerate(taps):
                g = g.with_axis(
                    axis, kernel=1, padding=(g.padding[axis][0] - tap * g.dilation[axis], 0)
                )
            row = take_taps(w, 2, tuple(range(tap, tap + 1) for tap in taps))
            return self.inner(replace(p, geometry=g), target, x, row)

        return total(map(part, np.ndindex(p.geometry.kernel[:-1])))


@dataclass(frozen=True)
class Product:
    tiles: int
    per_example: bool

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        tiles, matrices = Tiles(p, target, self.tiles), _Matrices(p, target, self.per_example)
        return getattr(tiles, p.op)(getattr(matrices, p.op), a, b)


class _Operand(NamedTuple):
    array: Array
    layout: str
    kept: str  # Its letters that are not summed.


class _Matrices:
    def __init__(self, p: Problem, target: Target, per_example: bool) -> None:
        self.p, self.target, self.per_example = p, target, per_example
        self.stack, self.positions = ("NG", "S") if per_example else ("G", "NS")
        self.depth = "KI" if p.geometry.channels_last else "IK"
        self.windows = "NGIKS" if per_example else "NS" + self.depth.replace("I", "GI")
        self.grid = p.geometry.layout.replace("C", "GO")

    def conv(self, g: Geometry, x: Array, w: Array) -> Array:
        data = _Operand(self._copy_windows(g, x), self.windows, self.positions)
        y = self._times_weight(g, data, w, "O", self.depth, self.grid)
        return lax.collapse(y, g.channel_axis, g.channel_axis + 2)

    def data_grad(self, g: Geometry, y: Array, w: Array) -> Array:
        data = _Operand(y, self.grid, self.positions)
        columns = self._times_weight(g, data, w, self.depth, "O", self.windows)
        axis = axes_of(self.windows, columns.ndim)["G"][0]
        columns = lax.collapse(columns, axis, axis + 2)
        return overlap_add(self.target, g, columns, self.windows.replace("GI", "C"))

    def weight_grad(self, g: Geometry, x: Array, y: Array) -> Array:
        operands = (
            _Operand(y, self.grid, "O"),
            _Operand(self._copy_windows(g, x), self.windows, self.depth),
        )
        w = self._multiply(g, *operands, self.positions, self.stack + "OIK")
        return lax.collapse(w.sum(0) if self.per_example else w, 0, 2)

    def _copy_windows(self, g: Geometry, x: Array) -> Array:
        return windows(self.target, g, x, self.windows.replace("GI", "C"))

    def _times_weight(
        self, g: Geometry, data: _Operand, w: Array, kept: str, summed: str, layout: str
    ) -> Array:
        order = self.p.weight_order  # Back in the order in which it is stored, it may need no copy.
        weight = _Operand(permute(w, "OIK", order), order.replace("O", "GO"), kept)
        left, right = (weight, data) if self.per_example else (data, weight)
        return self._multiply(g, left, right, summed, layout)

    def _multiply(
        self, g: Geometry, left: _Operand, right: _Operand, summed: str, layout: str
    ) -> Array:
        p, stack = self.p, tuple(range(len(self.stack)))
        sizes = {"G": [g.groups], "I": [p.x_channels], "O": [p.y_channels], "N": [p.batch]}
        sizes |= {"S": list(g.grid), "K": list(g.kernel)}

        def shape(letters: str) -> list[int]:
            return [size for letter in letters for size in sizes[letter]]

        def matrices(operand: _Operand, rows: str, columns: str) -> Array:
            source, order = operand.layout, self.stack + rows + columns
            order, array = (
                order if "N" in source else order.lstrip("N"),
                operand.array.reshape(shape(source)),
            )
            # XLA would fold a transpose into the product, which then leaves the fast library.
            if [n for n in source if prod(shape(n)) != 1] != [
                n for n in order if prod(shape(n)) != 1
            ]:
                array, source = fenced_permute(self.target, array, source, order), order
            matrix = prod(shape(rows)), prod(shape(columns))
            array = permute(array, source, order).reshape(
                *shape(order[: -len(rows + columns)]), *matrix
            )
            return jnp.broadcast_to(array, (*shape(self.stack), *matrix))

        flipped = right.layout.index(right.kept[-1]) < right.layout.index(summed[-1])
        a = matrices(left, left.kept, summed)
        b = matrices(right, *((right.kept, summed) if flipped else (summed, right.kept)))
        axes = ((a.ndim - 1,), (b.ndim - 2 + flipped,)), (stack, stack)
        order = self.stack + left.kept + right.kept
        return permute(
            lax.dot_general(a, b, axes, p.lax_precision, p.sum_dtype).reshape(shape(order)),
            order,
            layout,
        )
