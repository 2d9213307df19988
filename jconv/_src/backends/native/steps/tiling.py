"""From a task's number to its tile."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from jconv._src.backends.native.codegen.ir import Operand, Value
from jconv._src.backends.native.codegen.routine import Body
from jconv._src.backends.native.steps.product import SUMMED
from jconv._src.core.geometry import Ints


@dataclass(frozen=True)
class Tiling:
    sizes: Ints  # Of the target.
    spreads: Ints
    tile: Ints
    grid: Ints
    summed: int

    def place(self, f: Body, index: Sequence[Operand]) -> tuple[list[Value], list[Value]]:
        """The origin and the extent of a Tile."""
        origin = list(map(operator.mul, index, self.tile))
        axes = zip(origin, self.tile, self.sizes, self.spreads, strict=False)
        return origin, [f.minimum(n * spread, size - i * spread) for i, n, size, spread in axes]

    def summed_from(self, f: Body, channel: Value) -> Value:
        return f.minimum(self.tile[SUMMED], self.summed - channel)
