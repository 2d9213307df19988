"""What every kernel is told about its task."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot
from jconv._src.backends.native.codegen.routine import Array2D, Table
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.epilogues import Ending
from jconv._src.core.geometry import Ints, ceil_div

# The axes of a tile of data. A weight has groups, output and summed channels, and taps.
GROUP, CHANNEL, BATCH, DEPTH, HEIGHT, WIDTH = range(6)
Six = tuple[Value, Value, Value, Value, Value, Value]
Offsets = Annotated[Table, 2]  # Into two arrays.


class Tile(NamedTuple):
    source: Pointer
    weights: Pointer
    target: Pointer
    workspace: Pointer
    origin: Six  # A group, a made channel, and a position on four axes.
    extent: (
        Six  # Groups, made channels and cells of the target. Those beyond the array are cut off.
    )
    summed: Value  # The channels in this pass.
    ending: Ending

    def arrays(self, simd: Simd, target_dtype: str) -> tuple[Pointer, Pointer, Pointer]:
        return self.source.to(simd.dtype), self.weights.to(simd.dtype), self.target.to(target_dtype)


@dataclass(frozen=True)
class Walk:
    """The strides of a tile's arrays, along the six axes of its origin."""

    source: Ints
    weights: Ints
    target: Ints
    channel: Ints
    spreads: Ints

    def counts(self, tile: Tile, residues: Sequence[Operand] = (0, 0, 0)) -> list[Operand]:
        """The tile's extent in the positions of one phase."""
        cells = zip(tile.extent[3:], residues, self.spreads[3:], strict=True)
        return [*tile.extent[:3], *(ceil_div(n - r, spread) for n, r, spread in cells)]

    def list_positions(self, tile: Tile, counts: Sequence[Operand]) -> Table:
        """Write each position's offsets in source and target to the workspace."""
        f = tile.workspace.f
        table, row = Table(tile.workspace.to("int64"), prod(counts[2:]), 2), f.variable(0)
        for index in f.loops(counts[2:]):
            table.set_row(row.get(), dot(index, self.source[2:]), dot(index, self.target[2:]))
            row.set(row.get() + 1)
        return table


@dataclass(frozen=True)
class Boxes:
    """Where a tile's source lies in scratch: one box for each combination of runs of cells."""

    starts: Array2D  # Of each box, on the three spatial axes.
    bytes: int  # Of one.
    steps: Ints

    def corners(self, origin: Sequence[Operand]) -> Iterator[tuple[Value, list[Operand]]]:
        """Each box's number, and the cell of the source at which it starts."""
        cells = [i * step for i, step in zip(origin, self.steps, strict=True)]
        for number in self.starts.start.f.loop(0, self.starts.length):
            starts = self.starts.row(number)
            yield number, [*cells[:DEPTH], *map(operator.add, cells[DEPTH:], starts)]


def combinations(*axes: np.ndarray) -> np.ndarray:
    """The sums of one row from each table, with the last table changing fastest."""
    total = axes[0]
    for rows in axes[1:]:
        total = (total[:, None] + rows).reshape(-1, *rows.shape[1:])
    return total
