"""Resample a tile one axis after the other.

The array is (outer, three axes, inner). Vectors run along all that follows the axis. Where that is
less than a vector, many lines are transposed, and vectors run across them.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot, unravel
from jconv._src.backends.native.codegen.long_sums import LongSums, SumBlocks
from jconv._src.backends.native.codegen.routine import (
    FIRST,
    RESULT,
    Array2D,
    Body,
    Child,
    Routine,
    Static,
    Table,
)
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors, transposed
from jconv._src.backends.native.kernels.epilogues import Cell, Finish, Finisher
from jconv._src.core.geometry import Ints, with_item

LAST = 3  # Of the four axes that a tile is cut along.


class Part(NamedTuple):
    """What a pass does for one tile."""

    source: Pointer
    target: Pointer
    loops: tuple[Value, Value, Value]  # The counts of the other axes that are not in a run.
    run: Value  # The elements after the axis.
    first: Value  # Of its results,
    count: Value  # type: ignore[assignment]
    first_cell: Value  # and of the cells that they read.
    cells: Value
    channel: Value


class Result(NamedTuple):
    """Where one cell of the axis finds its taps."""

    offset: Value
    stride: Operand
    first_weight: Value
    end: Value


class Strides(NamedTuple):
    loops: Ints
    axis: int


@dataclass(frozen=True)
class Pass(Routine):
    simd: Static[Simd]
    source_dtype: Static[str]
    finish: Static[Finish]
    lanes_are_channels: Static[bool]
    vectors: Static[int]  # Made at a time.
    copies: Static[bool]
    sum_blocks: Static[SumBlocks | None]
    results: Array2D  # One word for each, and one more: its first cell, and its first weight.
    weights: Array2D  # Packed.
    source: Strides
    target: Strides
    channel: Strides

    def _result(self, f: Body, part: Part, j: Value, stride: Operand) -> Result:
        row = self.results.start.to("int32") + 2 * (part.first + j)
        start, first, end = (f.word(row[index]) for index in (0, 1, 3))
        return Result((start - part.first_cell) * stride, stride, first, end)

    def _sums(
        self, v: Vectors, result: Result, read: Callable[[Value], list[Value]]
    ) -> list[Value]:
        """`read` gives the vectors at an offset in the source."""
        offset, stride, first, end = result
        if self.copies:
            return read(offset)
        totals, at = list(v.sums(self.vectors)), v.f.variable(offset)
        long_sums = LongSums(totals, self.sum_blocks)
        for index in v.f.loop(first, end):
            long_sums.make_room()
            weight = v.broadcast(self.weights.start.to(self.simd.dtype) + index)
            for total, value in zip(totals, read(at.get()), strict=False):
                v.add_product(total, weight, value)
            at.set(at.get() + stride)
        long_sums.close()
        return [total.get() for total in totals]

    def _put(
        self, finisher: Finisher, line: Pointer, channel: Value, at: Value, count: Operand, y: Value
    ) -> None:
        cell = Cell(line + at, channel + at if self.lanes_are_channels else channel, count)
        finisher.v.write(cell.pointer, finisher.finish(y, cell), count)


@dataclass(frozen=True)
class AlongRuns(Pass):
    def emit(self, f: Body, part: Part) -> None:
        v, lanes = Vectors(f, self.simd), self.simd.lanes
        finisher = Finisher(v, self.finish, self.lanes_are_channels)

        def run(places: list[Operand], count: Operand) -> None:
            """The last vectors overlap, rather than reach past the run."""
            span, part_of = places[-1] + lanes, None if count is None else Lanes(0, count)
            for index in f.loops((*part.loops, part.count)):
                source = part.source.to(self.source_dtype) + dot(index[:-1], self.source.loops)
                line, channel = (
                    dot(index, (*s.loops, s.axis)) for s in (self.target, self.channel)
                )
                target, result = (
                    part.target.to(self.finish.dtype) + line,
                    self._result(f, part, index[-1], self.source.axis),
                )
                for step in f.loop(0, part.run, span) if count is None else [None]:
                    first = 0 if step is None else f.minimum(step, part.run - span)
                    sums = self._sums(v, result, partial(read, source + first, places, part_of))
                    for at, y in zip(places, sums, strict=False):
                        self._put(
                            finisher,
                            target + first,
                            part.channel + channel + first * self.lanes_are_channels,
                            at,
                            count,
                            y,
                        )

        def read(
            start: Pointer, places: list[Operand], part: Lanes | None, at: Value
        ) -> list[Value]:
            return [v.read(start + at + place, part) for place in places]

        # Constant offsets cost no registers, so only the last vector of a block may move.
        before_last = [n * lanes for n in range(self.vectors - 1)]
        whole = partial(
            run, [*before_last, f.minimum(len(before_last) * lanes, part.run - lanes)], None
        )

        def short() -> None:
            for first in f.loop(0, part.run, lanes):
                run([first], part.run - first)

        f.choose(part.run >= max(1, self.vectors - 1) * lanes, whole, short)


@dataclass(frozen=True)
class AcrossLines(Pass):
    scratch: Ints  # The offsets of the list of lines, and of the transposed source and target.

    def emit(self, f: Body, part: Part) -> None:
        v, group = Vectors(f, self.simd), self.vectors * self.simd.lanes
        finisher = Finisher(v, self.finish, self.lanes_are_channels)
        lines, count = Table((f.private + self.scratch[0]).to("int64"), 0, 3), f.variable(0)
        source, target = ((f.private + at).to(self.simd.dtype) for at in self.scratch[1:])
        for index in f.loops(part.loops):
            offsets = (
                dot(index, array.loops) for array in (self.source, self.target, self.channel)
            )
            lines.set_row(count.get(), *offsets)
            count.set(count.get() + 1)

        def read(start: Pointer, at: Value) -> list[Value]:
            return [v.read(start + at + n * v.lanes) for n in range(self.vectors)]

        for first in f.loop(0, count.get(), group):
            some = f.minimum(group, count.get() - first)
            for n in f.loop(0, group, v.lanes):
                self._load(v, part, lines.part(first, some), n, source + n)
            for j, c in f.loops((part.count, part.run)):
                sums = self._sums(
                    v, self._result(f, part, j, part.run * group), partial(read, source + c * group)
                )
                for number, y in enumerate(sums):
                    (target + (j * part.run + c) * group + number * v.lanes).store(y)
            for n in f.loop(0, some, v.lanes):
                mine = lines.part(first + n, f.minimum(v.lanes, some - n))
                self._store(finisher, part, mine, target + n)

    def _blocks(self, f: Body, length: Value, block: Callable[[Value, Operand], None]) -> None:
        whole = length & -self.simd.lanes
        for at in f.loop(0, whole, self.simd.lanes):
            block(at, None)
        with f.when(whole < length):
            block(whole, length - whole)

    def _load(self, v: Vectors, part: Part, lines: Table, first: Value, to: Pointer) -> None:
        """Lanes beyond the last line repeat it."""
        numbers = (v.f.minimum(first + r, lines.length - 1) for r in range(v.lanes))
        starts = [part.source.to(self.source_dtype) + lines.row(n)[0] for n in numbers]

        def block(at: Value, count: Operand) -> None:
            rows = [v.read(s + at, None if count is None else Lanes(0, count)) for s in starts]
            for q, column in enumerate(transposed(rows)):
                (to + (at + q) * (self.vectors * v.lanes)).store(column)

        self._blocks(v.f, part.cells * part.run, block)

    def _store(self, finisher: Finisher, part: Part, lines: Table, sums: Pointer) -> None:
        v, target = finisher.v, part.target.to(self.finish.dtype)
        spilled = v.f.array(self.simd.dtype, v.lanes * v.lanes)

        def block(at: Value, count: Operand) -> None:
            columns = [v.read(sums + (at + q) * (self.vectors * v.lanes)) for q in range(v.lanes)]
            for lane, row in enumerate(transposed(columns)):
                (spilled + lane * v.lanes).store(row)
            for r in v.f.loop(0, lines.length):
                _, offset, channel = lines.row(r)
                y = v.read(spilled + r * v.lanes)
                self._put(finisher, target + offset, part.channel + channel, at, count, y)

        self._blocks(v.f, part.count * part.run, block)


@dataclass(frozen=True)
class Resample(Routine):
    axes: Static[Ints]  # In the order of the passes.
    passes: tuple[Child, ...]
    picked: Static[Ints]  # Axes that have no pass, since each result only picks a cell,
    picks: tuple[Array2D, ...]  # which is this one.
    reads: tuple[Array2D, ...]  # For each tile of the three axes: its first cell, and their count.
    sizes: Ints  # Of the result.
    inner: int
    tile: Ints
    grid: Ints
    source_bytes: Ints  # Strides.
    result_bytes: Ints
    channel_strides: Ints
    scratch: Ints  # The offset of what each pass but the last makes.

    def emit(self, f: Body, task: Value) -> None:
        index = unravel(task, self.grid)
        origin = list(map(operator.mul, index, self.tile))
        counts = list(map(f.minimum, self.tile, map(operator.sub, self.sizes, origin)))
        firsts, cells = zip(
            (origin[0], counts[0]), *map(Table.row, self.reads, index[1:]), strict=True
        )
        for steps in f.loops([counts[axis] for axis in self.picked]):
            place, start, box = tuple(origin), firsts, cells
            for axis, step, picks in zip(self.picked, steps, self.picks, strict=True):
                place, box = with_item(place, axis, origin[axis] + step), with_item(box, axis, 1)
                start = with_item(start, axis, picks.row(place[axis])[0])
            self._run_passes(f, place, counts, start, box)

    def _run_passes(
        self, f: Body, origin: Ints, counts: Sequence[Value], firsts: Ints, box: Ints
    ) -> None:
        source = f.buffer(FIRST) + dot(firsts, self.source_bytes)
        targets = [f.private + at for at in self.scratch]
        targets.append(f.buffer(RESULT) + dot(origin, self.result_bytes))
        for axis, run_pass, target in zip(self.axes, self.passes, targets, strict=True):
            loops = with_item(box, axis, 1)[:LAST]
            run = self.inner if axis == LAST else box[LAST] * self.inner
            places = origin[axis], counts[axis], firsts[axis], box[axis]
            run_pass(source, target, loops, run, *places, dot(origin, self.channel_strides))
            source, box = target, with_item(box, axis, counts[axis])
