"""How the arrays of a convolution become stacks of matrices, with the fewest and cheapest copies.

In the layouts here, G is the group, I and O are the x and y channels within it, N is the batch,
S the window grid and K the kernel.
"""

from math import prod
from typing import NamedTuple

from jax import Array, lax

from jconv._src import compat
from jconv._src.backends.xla.arrays import VECTOR_LANES
from jconv._src.backends.xla.fence import fenced, fenced_permute
from jconv._src.backends.xla.overlap import overlap_add
from jconv._src.backends.xla.windows import has_long_runs, windows
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import axes_of, permute, split_axis
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

MAX_UNROLLED_WINDOW = 64  # Values. XLA copies a window this short without a loop.


def _better_per_example(p: Problem, positions: int) -> bool:
    """One product per example leaves channels-first data in place, but repeats the weight."""
    depth = p.x_channels * p.geometry.taps
    if depth > max(4 * p.y_channels, p.x_channels):
        return False
    if p.op == "weight_grad":
        return positions >= 512
    weight, data = depth * p.y_channels, positions * (depth + p.y_channels)
    cheap_weight = weight <= 1024 or (compat.NEW_XLA and p.geometry.taps == 1 and weight <= data)
    return positions >= (64 if cheap_weight else 2048)


class Arrangement(NamedTuple):
    by_rows: bool  # Whether each window is a row of a matrix, or a column.
    per_example: bool  # Whether each example has a matrix of its own.
    depth: str  # The order of a window's values.


def arrange(p: Problem, positions_per_example: int) -> Arrangement:
    if p.weight_outweighs_windows:  # Follow the weight's order, so that it is not copied.
        by_rows, channels_inner = True, p.weight_order.index("K") < p.weight_order.index("I")
    else:
        copies_slivers = p.op != "data_grad" and p.overlapping and p.x_channels < VECTOR_LANES
        by_rows = channels_inner = p.geometry.channels_last and not copies_slivers
    per_example = not by_rows and _better_per_example(p, positions_per_example)
    return Arrangement(by_rows, per_example, "KI" if channels_inner else "IK")


class Matrices:
    def __init__(self, p: Problem, target: Target, arrangement: Arrangement) -> None:
        self.problem, self.target = p, target
        self.by_rows, self.per_example, self.depth = arrangement
        self.stack, self.positions = ("NG", "S") if self.per_example else ("G", "NS")

    def of_windows(self, g: Geometry, x: Array) -> Array:
        rows, columns = self._oriented(self.depth, self.by_rows)
        order = self._with_groups_inside(rows + columns)
        layout, stacked = order.replace("GI", "C"), self.stack + rows + columns

        def copy(x: Array) -> Array:
            patches = windows(self.target, g, x, layout)
            patches = split_axis(patches, axes_of(layout, patches.ndim)["C"][0], g.groups)
            return permute(patches, order, stacked)

        looped = g.taps > 1 and g.taps * self.problem.x_channels > MAX_UNROLLED_WINDOW
        # If the reshape that merges taps and channels fuses into the copy, AVX-512 code loads one
        # value at a time.
        alone = looped and has_long_runs(g, x, layout) and self.target.is_one_cpu
        patches = fenced(self.target, copy, x) if alone else copy(x)
        return self._stacked(g, patches, stacked, self.stack, rows, columns)

    def to_image(self, g: Geometry, matrices: Array) -> Array:
        order = "".join(self._oriented(self.depth, self.by_rows))
        layout = self._with_groups_inside(order)
        patches = self._unstacked(g, matrices, self.stack + order, layout)
        axis = axes_of(layout, patches.ndim)["G"][0]
        return overlap_add(
            self.target, g, lax.collapse(patches, axis, axis + 2), layout.replace("GI", "C")
        )

    def of_grid(self, g: Geometry, y: Array, by_rows: bool) -> Array:
        rows, columns = self._oriented("O", by_rows)
        layout, order = g.layout.replace("C", "GO"), self.stack + rows + columns
        shape = tuple(self._shape(g, layout))
        if self._long_axes(g, layout) == self._long_axes(g, order):
            y = permute(y.reshape(shape), layout, order)
        else:  # XLA would fold the transpose into the product, and YNNPACK takes none on the left.
            y = fenced_permute(self.target, y, layout, order, shape)
        return self._stacked(g, y, order, self.stack, rows, columns)

    def to_grid(self, g: Geometry, matrices: Array) -> Array:
        source = self.stack + "".join(self._oriented("O", self.by_rows))
        y = self._unstacked(g, matrices, source, g.layout.replace("C", "GO"))
        return lax.collapse(y, g.channel_axis, g.channel_axis + 2)

    def of_weight(self, w: Array, outputs_first: bool) -> Array:
        p, g = self.problem, self.problem.geometry
        order = ("O", self.depth) if outputs_first else (self.depth, "O")
        if g.groups == 1:  # XLA cancels the caller's transpose only if no reshape lies between.
            w = self._stacked(g, w, "OIK", "", *order)[None]
        else:
            w = self._stacked(g, split_axis(w, 0, g.groups), "GOIK", "G", *order)
        if not self.by_rows and outputs_first == p.taps_first:  # A transposed left operand.
            w = lax.optimization_barrier(w)
        return lax.broadcast(w, (p.batch,)) if self.per_example else w

    def to_weight(self, matrices: Array) -> Array:
        w = self._unstacked(self.problem.geometry, matrices, "GO" + self.depth, "GOIK")
        return lax.collapse(w, 0, 2)

    def product(self, left: Array, right: Array, *, transposed: bool = False) -> Array:
        """Multiply two stacks, with the right matrices `transposed` or not."""
        stack = tuple(range(len(self.stack)))
        summed = ((left.ndim - 1,), (right.ndim - (1 if transposed else 2),))
        p = self.problem
        return lax.dot_general(left, right, (summed, (stack, stack)), p.precision, p.sum_dtype)

    def _oriented(self, other: str, by_rows: bool) -> tuple[str, str]:
        return (self.positions, other) if by_rows else (other, self.positions)

    def _with_groups_inside(self, order: str) -> str:
        return self.stack.replace("G", "") + order.replace("I", "GI")

    def _shape(self, g: Geometry, layout: str) -> list[int]:
        p = self.problem
        sizes = {"G": [g.groups], "I": [p.x_channels], "O": [p.y_channels], "N": [p.batch]}
        sizes |= {"S": list(g.grid), "K": list(g.kernel)}
        return [size for letter in layout for size in sizes[letter]]

    def _long_axes(self, g: Geometry, layout: str) -> list[str]:
        return [letter for letter in layout if prod(self._shape(g, letter)) != 1]

    def _stacked(
        self, g: Geometry, array: Array, layout: str, stack: str, rows: str, columns: str
    ) -> Array:
        shape = (*self._shape(g, stack), prod(self._shape(g, rows)), prod(self._shape(g, columns)))
        return permute(array, layout, stack + rows + columns).reshape(shape)

    def _unstacked(self, g: Geometry, matrices: Array, source: str, layout: str) -> Array:
        return permute(matrices.reshape(self._shape(g, source)), source, layout)
