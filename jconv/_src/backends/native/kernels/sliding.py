"""Kernels that keep a run of outputs in registers, and load each input once for all its taps.

Vectors run along the width, and weights are scalars; or along the groups, and weights are vectors.
These kernels do too little with each value to repay a copy. So where the layout allows, they read
the arrays in place, and mask the borders themselves.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.integers import vectors_for
from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot
from jconv._src.backends.native.codegen.long_sums import LongSums, SumBlocks
from jconv._src.backends.native.codegen.routine import Array2D, Body, Routine, Static
from jconv._src.backends.native.codegen.vectors import Cells, Simd, Vectors
from jconv._src.backends.native.kernels.epilogues import Cell, Ending, Finish, Finisher, values_of
from jconv._src.backends.native.kernels.prefetch import Prefetcher
from jconv._src.backends.native.kernels.tiles import Tile, Walk
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div


class InPlace(NamedTuple):
    source_dtype: str
    target_dtype: str
    pitch: int  # The source's cells from lane to lane.


@dataclass(frozen=True)
class Slide:
    """A block of `rows` positions along `axis`, for each of `made` channels."""

    lanes_axis: int
    axis: int  # If this is the lanes' axis too, the block's rows are whole vectors.
    rows: int
    made: int
    step: int  # Cells from one row to the next.
    lengths: Ints  # Of the pieces: taps on neighbouring cells of the axis.

    @property
    def is_one_run(self) -> bool:
        return self.axis == self.lanes_axis

    def units(self, lanes: int) -> Ints:
        units = [1, self.made, 1, 1, 1, 1]
        units[self.axis] *= self.rows
        units[self.lanes_axis] *= lanes
        return tuple(units)

    def chains(self, length: int) -> int:
        """The sums that a gradient keeps for each tap of a piece, to hide the latency."""
        return min(self.rows, ceil_div(rates.FMA_PER_CYCLE * rates.FMA_LATENCY, length))

    def uses(self, length: int) -> list[list[tuple[int, int]]]:
        """For each cell from the first that a piece reads: the rows and taps that use it."""
        pairs = list(itertools.product(range(self.rows), range(length)))
        cells = range((self.rows - 1) * self.step + length)
        return [
            [(row, tap) for row, tap in pairs if row * self.step + tap == cell] for cell in cells
        ]


class Strip(NamedTuple):
    """Some vectors of an array, and which of their cells it has."""

    start: Pointer
    stride: Operand
    count: int  # type: ignore[assignment]
    pitch: int = 1
    lanes: Cells | None = None  # Of the first vector. None in scratch, which has no borders.
    rows: Cells | None = None  # None if the vectors are one run.
    row_gap: Operand = 1

    def is_clear(self, v: Vectors) -> Operand:
        """Whether it can be read the quick way."""
        if self.lanes is None:
            return True
        if self.rows is None:
            return _fits(self.lanes, self.count * v.lanes * self.pitch)
        whole = v.simd.has_free_masks or _fits(self.lanes, v.lanes * self.pitch)
        return _fits(self.rows, (self.count - 1) * self.row_gap + 1) & whole

    def read(self, v: Vectors, is_clear: bool) -> Iterator[Value]:
        f, lanes, rows, pitch = v.f, self.lanes, self.rows, self.pitch
        for n, pointer in zip(range(self.count), self.start.walk(self.stride), strict=False):
            if lanes is None or (is_clear and not (rows and v.simd.has_free_masks)):
                yield v.read(pointer, None, pitch)
            elif rows is None:
                yield v.read_cells(pointer, Cells(lanes.first + n * self.stride, lanes.size), pitch)
            else:
                if not is_clear:
                    exists = f.word(rows.first + n * self.row_gap).is_below(rows.size)
                    pointer = Pointer(f.where(exists, pointer.address, v.padding()), pointer.dtype)
                yield v.read_cells(pointer, lanes, pitch)


def _fits(cells: Cells, count: Operand) -> Value:
    return (cells.first >= 0) & (cells.first + count <= cells.size)


@dataclass(frozen=True)
class SlidingKernel(Routine):
    simd: Static[Simd]
    slide: Static[Slide]
    in_place: Static[InPlace | None]
    finish: Static[Finish]
    sum_blocks: Static[SumBlocks | None]
    walk: Walk
    sizes: Ints  # Of the source.
    reach: tuple[Ints, ...]  # The least and the greatest offset on each spatial axis.
    steps: Ints  # Its cells from position to position.
    cell_stride: int  # Along the block's axis, in the source.
    tap_stride: int  # From one tap of a piece to the next, in the weights.
    piece_count: int  # The times that a call adds a piece to a block.
    channels: int  # That the pieces are listed for.
    phases: Array2D  # Residues; target offset; first piece; the pieces per channel of each length.
    pieces: Array2D  # Offsets in the source and the weights; the offset on each spatial axis.

    def _pieces(
        self, tile: Tile, first: Value, counts: Sequence[Value]
    ) -> Iterator[tuple[int, list[Value]]]:
        for length, count in zip(self.slide.lengths, counts, strict=True):
            for piece in self.pieces.part(first, count * tile.summed).rows():
                yield length, piece
            first += count * self.channels

    def _blocks(
        self, f: Body, axes: Sequence[int], counts: Sequence[Operand]
    ) -> Iterator[list[Operand]]:
        """The origin of each block along these axes, outermost first."""
        units = self.slide.units(self.simd.lanes)
        for index in f.loops([counts[axis] for axis in axes], [units[axis] for axis in axes]):
            yield [dict(zip(axes, index, strict=True)).get(axis, 0) for axis in range(6)]

    def _inputs(
        self, tile: Tile, index: Sequence[Operand], length: int, piece: Sequence[Operand]
    ) -> tuple[Strip, Operand]:
        """What a piece reads for a block, and whether the source has that line at all."""
        slide = self.slide
        dtype, _, pitch = self.in_place or (self.simd.dtype, "", 1)
        start = tile.source.to(dtype) + dot(index, self.walk.source) + piece[0]
        stride = self.simd.lanes * pitch if slide.is_one_run else self.cell_stride
        strip = Strip(start, stride, len(slide.uses(length)), pitch)
        if not self.in_place:
            return strip, True
        axes = zip(tile.origin, index, self.steps, (0, 0, 0, *piece[2:]), self.sizes, strict=True)
        cells = [
            Cells((origin + i) * step + offset, size) for origin, i, step, offset, size in axes
        ]
        others = {3, 4, 5} - {slide.axis, slide.lanes_axis}
        exists = reduce(operator.and_, [_fits(cells[axis], 1) for axis in others])
        rows, gap = (
            None if slide.is_one_run else cells[slide.axis],
            self.steps[slide.axis] // slide.step,
        )
        return strip._replace(lanes=cells[slide.lanes_axis], rows=rows, row_gap=gap), exists


@dataclass(frozen=True)
class SlidingSum(SlidingKernel):
    def emit(self, f: Body, tile: Tile) -> None:
        v, slide, walk = vectors_for(f, self.simd), self.slide, self.walk
        _, weights, target = tile.arrays(self.simd, self.finish.dtype)
        along_groups = slide.lanes_axis == 0
        finisher = Finisher(v, self.finish, lanes_are_channels=along_groups)
        axes = (2, 3, 4, 5, 0) if along_groups else (0, 2, 3, 4, 5, 1)
        prefetcher = Prefetcher(f)
        fetch = partial(prefetcher.fetch_about, ceil_div(prefetcher.left(), self.piece_count))
        for phase in self.phases.rows():
            counts, (offset, first, *pieces) = walk.counts(tile, phase[:3]), phase[3:]
            for index in self._blocks(f, axes, counts):
                totals = v.sums(slide.rows, slide.made)
                taps = weights + dot(index, walk.weights)
                add = partial(
                    self._add_pieces, v, tile, index, totals, taps, (first, pieces), fetch
                )
                if self.in_place:
                    ends = [
                        self._inputs(tile, index, 1, (0, 0, *offsets)) for offsets in self.reach
                    ]
                    first_end, last_end = (exists & strip.is_clear(v) for strip, exists in ends)
                    f.choose(first_end & last_end, partial(add, True), partial(add, False))
                else:
                    add(True)
                channel = dot(tile.origin, walk.channel) + dot(index, walk.channel)
                start = Cell(target + offset + dot(index, walk.target), channel, None)
                left = list(map(operator.sub, counts, index))
                self._write(finisher, values_of(totals), start, left, tile.ending)
        prefetcher.close()

    def _add_pieces(
        self,
        v: Vectors,
        tile: Tile,
        index: Sequence[Operand],
        totals: np.ndarray,
        weights: Pointer,
        pieces: tuple[Value, Sequence[Value]],
        fetch: Callable[[], None],
        is_clear: bool,
    ) -> None:
        long_sums = LongSums(totals.flat, self.sum_blocks)
        for length, piece in self._pieces(tile, *pieces):
            fetch()
            long_sums.make_room(length)
            inputs, exists = self._inputs(tile, index, length, piece)
            with v.f.when(is_clear or exists):
                self._add_piece(v, totals, length, inputs, weights + piece[1], is_clear)
        long_sums.close()

    def _add_piece(
        self,
        v: Vectors,
        totals: np.ndarray,
        length: int,
        inputs: Strip,
        weights: Pointer,
        is_clear: bool,
    ) -> None:
        read = v.read if self.slide.lanes_axis == 0 else v.broadcast
        taps = [
            [read(at) for at in itertools.islice(tap.walk(self.walk.weights[1]), self.slide.made)]
            for tap in itertools.islice(weights.walk(self.tap_stride), length)
        ]
        for value, uses in zip(inputs.read(v, is_clear), self.slide.uses(length), strict=True):
            for row, tap in uses:
                for total, weight in zip(totals[row], taps[tap], strict=True):
                    v.add_product(total, value, weight)

    def _write(
        self, finisher: Finisher, values: np.ndarray, start: Cell, left: list[Value], ending: Ending
    ) -> None:
        f, slide, lanes = finisher.v.f, self.slide, self.simd.lanes
        per_row, stride = (lanes, lanes) if slide.is_one_run else (1, self.walk.target[slide.axis])

        def cell_at(index: Sequence[Operand], is_full: bool) -> Cell:
            row, made = index
            count = left[slide.lanes_axis] - (row * lanes if slide.is_one_run else 0)
            if not is_full:
                count = f.where((left[slide.axis] > row * per_row) & (left[1] > made), count, 0)
            elif slide.is_one_run and row < slide.rows - 1:
                count = None
            pointer = start.pointer + (row * stride + made * self.walk.target[1])
            return Cell(pointer, start.channel + made, count)

        is_full = (left[slide.axis] > (slide.rows - 1) * per_row) & (left[1] >= slide.made)
        finisher.write_block(values, ending, is_full, cell_at)


@dataclass(frozen=True)
class SlidingGradient(SlidingKernel):
    """The sums of one piece's taps stay in registers while the whole tile passes by."""

    def emit(self, f: Body, tile: Tile) -> None:
        v, weights = Vectors(f, self.simd), tile.weights.to(self.simd.dtype)
        first, *pieces = self.phases.row(0)[4:]
        prefetcher = Prefetcher(f)
        rate = ceil_div(prefetcher.left(), self.piece_count)
        for channels in self._blocks(f, (0, 1), tile.extent):
            for length, piece in self._pieces(tile, first, pieces):
                chains = self.slide.chains(length)
                totals = v.sums(length, chains)
                long_sums = LongSums(totals.flat, self.sum_blocks)
                for position in self._blocks(f, (2, 3, 4, 5), tile.extent):
                    long_sums.make_room(ceil_div(self.slide.rows, chains))
                    prefetcher.fetch_about(rate)
                    index = [*channels[:2], *position[2:]]
                    inputs, exists = self._inputs(tile, index, length, piece)
                    factors = self._factors(tile, index)
                    add = partial(self._add_block, v, totals, inputs, factors)
                    with f.when(exists):
                        is_clear = inputs.is_clear(v) & factors.is_clear(v)
                        f.choose(is_clear, partial(add, True), partial(add, False))
                long_sums.close()
                taps = (weights + dot(channels, self.walk.weights) + piece[1]).walk(self.tap_stride)
                for line, at in zip(values_of(totals), taps, strict=False):
                    total = reduce(operator.add, line)
                    total = total if self.slide.lanes_axis == 0 else v.total(total)
                    at.store(at.load(total.type.lanes) + total)
        prefetcher.close()

    def _factors(self, tile: Tile, index: Sequence[Operand]) -> Strip:
        slide, dtype = self.slide, self.in_place.target_dtype if self.in_place else self.simd.dtype
        stride = self.simd.lanes if slide.is_one_run else self.walk.target[slide.axis]
        strip = Strip(tile.target.to(dtype) + dot(index, self.walk.target), stride, slide.rows)
        if not self.in_place:
            return strip
        lanes, rows = (Cells(index[a], tile.extent[a]) for a in (slide.lanes_axis, slide.axis))
        return strip._replace(lanes=lanes, rows=None if slide.is_one_run else rows)

    def _add_block(
        self, v: Vectors, totals: np.ndarray, inputs: Strip, factors: Strip, is_clear: bool
    ) -> None:
        (length, chains), unread = totals.shape, factors.read(v, is_clear)
        rows: list[Value] = []
        for value, uses in zip(inputs.read(v, is_clear), self.slide.uses(length), strict=True):
            for row, tap in uses:
                if row == len(rows):
                    rows.append(next(unread))
                v.add_product(totals[tap, row % chains], value, rows[row])
