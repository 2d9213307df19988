"""Kernels that keep a run of outputs in registers, and load each input once for all its taps.

Vectors run along the width, and weights are scalars; or along the groups, and weights are vectors.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot
from jconv._src.backends.native.codegen.routine import Array2D, Body, Routine, Table, static
from jconv._src.backends.native.codegen.vectors import Simd, Vectors
from jconv._src.backends.native.kernels.epilogues import Cell, Ending, Finisher, values_of
from jconv._src.backends.native.kernels.product import FMA_LATENCY, FMA_PER_CYCLE
from jconv._src.backends.native.kernels.tiles import Tile, Walk
from jconv._src.core.epilogue import Epilogue
from jconv._src.core.geometry import Ints, ceil_div


@dataclass(frozen=True)
class Slide:
    """A block of `rows` positions along `axis`, for each of `made` channels."""

    lanes_axis: int
    axis: int  # If this is the lanes' axis too, the block's rows are whole vectors.
    rows: int
    made: int
    step: int  # Staged cells from one row to the next.
    lengths: Ints  # Of the pieces: taps on neighbouring cells of the axis.

    def units(self, lanes: int) -> Ints:
        units = [1, self.made, 1, 1, 1, 1]
        units[self.axis] *= self.rows
        units[self.lanes_axis] *= lanes
        return tuple(units)

    def uses(self, length: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each cell that a piece reads, with the rows and taps that use it."""
        pairs = list(itertools.product(range(self.rows), range(length)))
        for cell in sorted({row * self.step + tap for row, tap in pairs}):
            yield cell, [(row, tap) for row, tap in pairs if row * self.step + tap == cell]


@dataclass(frozen=True)
class SlidingKernel(Routine):
    simd: Simd = static()
    slide: Slide = static()
    epilogue: Epilogue = static()
    walk: Walk
    cell_stride: int  # Along the block's axis, in the source.
    tap_stride: int  # From one tap of a piece to the next, in the weights.
    phases: Array2D  # Residues; target offset; first piece; the count of pieces of each length.
    pieces: Array2D  # Offsets in the source and the weights.

    def _strides(self) -> tuple[Operand, Operand]:
        """From row to row: in cells of the source, and in the target."""
        if self.slide.axis == self.slide.lanes_axis:
            return self.simd.lanes, self.simd.lanes
        return self.cell_stride, self.walk.target[self.slide.axis]

    def _by_length(self, first: Value, counts: Sequence[Value]) -> Iterator[tuple[int, Table]]:
        for length, count in zip(self.slide.lengths, counts, strict=True):
            yield length, self.pieces.part(first, count)
            first += count

    def _blocks(
        self, f: Body, axes: Sequence[int], counts: Sequence[Operand]
    ) -> Iterator[list[Operand]]:
        """The origin of each block along these axes, outermost first."""
        units = self.slide.units(self.simd.lanes)
        for index in f.loops([counts[axis] for axis in axes], [units[axis] for axis in axes]):
            yield [dict(zip(axes, index, strict=True)).get(axis, 0) for axis in range(6)]


@dataclass(frozen=True)
class SlidingSum(SlidingKernel):
    def emit(self, f: Body, tile: Tile) -> None:
        v, slide, walk = Vectors(f, self.simd), self.slide, self.walk
        source, weights, target = tile.arrays(self.simd)
        along_groups = slide.lanes_axis == 0
        finisher = Finisher(v, self.epilogue, lanes_are_channels=along_groups)
        axes = (2, 3, 4, 5, 0) if along_groups else (0, 2, 3, 4, 5, 1)
        for phase in self.phases.rows():
            counts, (offset, first, *pieces) = walk.counts(tile, phase[:3]), phase[3:]
            for index in self._blocks(f, axes, counts):
                totals = v.sums(slide.rows, slide.made)
                inputs, taps = source + dot(index, walk.source), weights + dot(index, walk.weights)
                for length, table in self._by_length(first, pieces):
                    for in_source, in_weights in table.rows():
                        self._add_piece(v, totals, length, inputs + in_source, taps + in_weights)
                channel = dot(tile.origin, walk.channel) + dot(index, walk.channel)
                start = Cell(target + offset + dot(index, walk.target), channel, None)
                left = list(map(operator.sub, counts, index))
                self._write(finisher, values_of(totals), start, left, tile.ending)

    def _add_piece(
        self, v: Vectors, totals: np.ndarray, length: int, inputs: Pointer, weights: Pointer
    ) -> None:
        read = v.read if self.slide.lanes_axis == 0 else v.broadcast
        taps = [
            [
                read(weights + (k * self.tap_stride + m * self.walk.weights[1]))
                for m in range(self.slide.made)
            ]
            for k in range(length)
        ]
        for cell, uses in self.slide.uses(length):
            value = v.read(inputs + cell * self._strides()[0])
            for row, tap in uses:
                for total, weight in zip(totals[row], taps[tap], strict=True):
                    v.add_product(total, value, weight)

    def _write(
        self, finisher: Finisher, values: np.ndarray, start: Cell, left: list[Value], ending: Ending
    ) -> None:
        f, slide, lanes = finisher.v.f, self.slide, self.simd.lanes
        per_row = lanes if slide.axis == slide.lanes_axis else 1

        def cell_at(index: Sequence[Operand], is_full: bool) -> Cell:
            row, made = index
            count = left[slide.lanes_axis] - (row * lanes if per_row > 1 else 0)
            if not is_full:
                count = f.where((left[slide.axis] > row * per_row) & (left[1] > made), count, 0)
            elif per_row > 1 and row < slide.rows - 1:
                count = None
            pointer = start.pointer + (row * self._strides()[1] + made * self.walk.target[1])
            return Cell(pointer, start.channel + made, count)

        is_full = (left[slide.axis] > (slide.rows - 1) * per_row) & (left[1] >= slide.made)
        finisher.write_block(values, ending, is_full, cell_at)


@dataclass(frozen=True)
class SlidingGradient(SlidingKernel):
    """The sums of one piece's taps stay in registers while the whole tile passes by."""

    def emit(self, f: Body, tile: Tile) -> None:
        v, walk = Vectors(f, self.simd), self.walk
        source, weights, target = tile.arrays(self.simd)
        first, *pieces = self.phases.row(0)[4:]
        for index in self._blocks(f, (0, 1), tile.extent):
            for length, table in self._by_length(first, pieces):
                for in_source, in_weights in table.rows():
                    inputs = source + dot(index, walk.source) + in_source
                    sums = self._sums(v, tile, length, inputs, target + dot(index, walk.target))
                    for tap, total in enumerate(sums):
                        at = weights + dot(index, walk.weights) + in_weights + tap * self.tap_stride
                        total = total if self.slide.lanes_axis == 0 else v.total(total)
                        at.store(at.load(total.type.lanes) + total)

    def _sums(
        self, v: Vectors, tile: Tile, length: int, inputs: Pointer, target: Pointer
    ) -> list[Value]:
        slide, (cell_stride, row_stride) = self.slide, self._strides()
        chains = min(slide.rows, ceil_div(FMA_PER_CYCLE * FMA_LATENCY, length))
        totals = v.sums(length, chains)
        for index in self._blocks(v.f, (2, 3, 4, 5), tile.extent):
            cells, rows = (
                inputs + dot(index, self.walk.source),
                target + dot(index, self.walk.target),
            )
            loaded: dict[int, Value] = {}
            for cell, uses in slide.uses(length):
                value = v.read(cells + cell * cell_stride)
                for row, tap in uses:
                    if row not in loaded:
                        loaded[row] = v.read(rows + row * row_stride)
                    v.add_product(totals[tap, row % chains], value, loaded[row])
        return [reduce(operator.add, line) for line in values_of(totals)]
