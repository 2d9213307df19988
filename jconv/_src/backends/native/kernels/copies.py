"""Copy a box of an array into a tile of scratch, or back.

On the way a copy pads with zeros, skips cells, transposes and converts, so that the kernels see
one dtype, one layout and no borders.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jconv._src.backends.native.codegen.integers import Packing, vectors_for
from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value
from jconv._src.backends.native.codegen.routine import Body, Routine, Static
from jconv._src.backends.native.codegen.vectors import (
    LINE_BYTES,
    Lanes,
    Simd,
    Vectors,
    transposed,
    woven,
)
from jconv._src.backends.native.kernels.epilogues import Cell, Finish, Finisher
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import round_up
from jconv._src.core.requantization import Requantization

AXES = 6


class Axis(NamedTuple):
    """One loop. Cell i of the tile is cell `origin[coordinate] * scale + i * step` of the array."""

    coordinate: int
    scale: int  # Above 1 where inner axes have been merged into this one.
    size: int  # Of the array.
    count: int  # type: ignore[assignment]  # Of the tile.
    step: int
    array_stride: int
    tile_stride: int
    channel_stride: int  # For the epilogue.
    is_across: int = 0  # 1 for the axis that a transposing copy swaps with the innermost.

    @property
    def strides(self) -> tuple[int, ...]:
        return self.array_stride, self.tile_stride, self.channel_stride


class Row(NamedTuple):
    """A run of the innermost axis; in a transposing copy, as many runs as a vector has lanes."""

    array: Pointer
    tile: Pointer
    channel: Value
    inside: Lanes  # The cells of the run that the array has.
    across: Axis
    inside_across: Lanes


@dataclass(frozen=True)
class Copy(Routine):
    simd: Static[Simd]
    dtype: Static[str]  # Of the array.
    pitch: Static[int]  # The array's elements from lane to lane, or 0 if it is not compiled in.
    transposes: Static[bool]
    axes: tuple[Axis, ...]  # Outermost first.

    def _pitch(self) -> Operand:
        return self.pitch or self.axes[-1].array_stride * self.axes[-1].step

    def _rows(self, f: Body, array: Pointer, tile: Pointer, origin: Pointer) -> Iterator[Row]:
        array, tile, channel = array.to(self.dtype), tile.to(self.simd.dtype), f.word(0)
        spans = []
        for axis in self.axes:
            start = origin.to("int64")[axis.coordinate] * axis.scale
            array, channel = (
                array + start * axis.array_stride,
                channel + start * axis.channel_stride,
            )
            bounds = (f.ceil_div(f.maximum(0, end - start), axis.step) for end in (0, axis.size))
            spans.append(Lanes(*(f.minimum(bound, axis.count) for bound in bounds)))
        whole = Row(array, tile, channel, spans[-1], self.axes[-1], spans[-1])
        return self._within(f, whole, list(zip(self.axes[:-1], spans, strict=False)))

    def _within(self, f: Body, block: Row, axes: list[tuple[Axis, Lanes]]) -> Iterator[Row]:
        """Each loop does its own share of the addressing, since a row may be one cache line."""
        if not axes:
            yield block
            return
        (axis, (low, high)), is_across = axes[0], axes[0][0].is_across > 0
        step = f.where(is_across, self.simd.lanes, 1) if self.transposes else 1
        for i in f.loop(0, self._stop(axis, Lanes(low, high)), step):
            exists, across, inside_across = (
                (i >= low) & (i < high),
                block.across,
                block.inside_across,
            )
            if self.transposes:
                pick = partial(f.where, is_across)
                exists |= is_across
                across = Axis._make(map(pick, axis._replace(count=axis.count - i), across))
                inside_across = Lanes(*map(pick, (low - i, high - i), inside_across))
            part = Row(
                block.array + i * (axis.step * axis.array_stride),
                block.tile + i * axis.tile_stride,
                block.channel + i * axis.channel_stride,
                Lanes(block.inside.low, f.where(exists, block.inside.high, 0)),
                across,
                inside_across,
            )
            yield from self._within(f, part, axes[1:])

    def _stop(self, axis: Axis, inside: Lanes) -> Operand:
        raise NotImplementedError


@dataclass(frozen=True)
class Load(Copy):
    """Fills the whole tile, with zeros where the array has no cell."""

    packing: Static[Packing]
    channel_stride: int  # Between the integers that share a lane.

    def _stop(self, axis: Axis, inside: Lanes) -> Operand:
        return axis.count

    def emit(self, f: Body, array: Pointer, tile: Pointer, origin: Pointer) -> None:
        v = vectors_for(f, self.simd, self.packing, self.channel_stride)
        for row in self._rows(f, array, tile, origin):
            (self._transposed if self.transposes else self._straight)(v, row)

    def _whole_until(self, row: Row) -> Value:
        """A read of whole vectors also touches the gap after its last lane."""
        return row.inside.high - int(self.pitch > self.packing.run)

    def _straight(self, v: Vectors, row: Row) -> None:
        f, lanes, pitch, count = v.f, v.lanes, self._pitch(), self.axes[-1].count
        low, high = row.inside

        def at_the_edge(first: Operand, end: Operand) -> None:
            for j in f.loop(first, end, lanes):
                value = v.read(row.array + j * pitch, Lanes(low - j, high - j), pitch)
                v.write(row.tile + j, value, count - j)

        def inside(first: Operand, end: Operand) -> None:
            for j in f.loop(first, end, lanes):
                v.write(row.tile + j, v.read(row.array + j * pitch, None, pitch))

        def with_edges() -> None:
            start = f.minimum(round_up(low, lanes), count)
            stop = f.maximum(start, self._whole_until(row) & -lanes)
            at_the_edge(0, start)
            inside(start, stop)
            at_the_edge(stop, count)

        # The next panel or tile goes on from here, which no hardware foresees for short rows.
        ((row.array + count * pitch).to("int8") + (LINE_BYTES - 1)).prefetch()
        least = f.where((low < 1) & f.word(count % lanes).equals(0), count, 1 << 62)
        f.choose(self._whole_until(row) >= least, partial(inside, 0, count), with_edges)

    def _transposed(self, v: Vectors, row: Row) -> None:
        f, lanes, pitch, inner = v.f, v.lanes, self._pitch(), self.axes[-1]
        (low, high), (first, end) = row.inside, row.inside_across
        gap = row.across.array_stride * row.across.step

        def block(j: Value, is_whole: bool) -> None:
            runs = []
            for r in range(lanes):
                part = None if is_whole else Lanes(low - j, high - j)
                exists = None if is_whole else (first <= r) & (end > r)
                at = row.array + j * pitch + r * gap
                if not is_whole:  # Even with no lanes, a load from an unmapped page is slow.
                    at = Pointer(f.where(exists, at.address, f.zeros()), at.dtype)
                runs.append(v.read(at, part, pitch, exists))
            for q, value in enumerate(transposed(runs)):
                with f.when(is_whole or j + q < inner.count):
                    count = None if is_whole else row.across.count
                    v.write(row.tile + (j + q) * inner.tile_stride, value, count)

        for j in f.loop(0, inner.count, lanes):
            is_whole = (j >= low) & (j + lanes <= self._whole_until(row))
            is_whole &= (first <= 0) & (end >= lanes)
            f.choose(is_whole, partial(block, j, True), partial(block, j, False))


@dataclass(frozen=True)
class Store(Copy):
    """Writes the cells that the array has, through the epilogue. Reads up to a vector too far."""

    epilogue: Static[Formula | Requantization]
    lanes_are_channels: Static[bool]
    planes: Static[int]  # The cells of a run come from this many planes of the tile in turn.
    plane_stride: int

    def _stop(self, axis: Axis, inside: Lanes) -> Operand:
        return inside.high

    def emit(self, f: Body, array: Pointer, tile: Pointer, origin: Pointer) -> None:
        v = vectors_for(f, self.simd)
        finisher = Finisher(v, Finish(self.epilogue, self.dtype), self.lanes_are_channels)
        lanes, pitch, inner = v.lanes, self._pitch(), self.axes[-1]

        def put(row: Row, j: Value, value: Value, is_whole: bool) -> None:
            count = None if is_whole else row.inside.high - j
            cell = Cell(row.array + j * pitch, row.channel + j * inner.channel_stride, count, pitch)
            v.write(cell.pointer, finisher.finish(value, cell), count, pitch)

        def straight(row: Row, j: Value, is_whole: bool) -> None:
            starts = [
                row.tile + j // self.planes + n * self.plane_stride for n in range(self.planes)
            ]
            for n, value in enumerate(woven([start.load(lanes) for start in starts])):
                put(row, j + n * lanes, value, is_whole)

        def across(row: Row, j: Value, is_whole: bool) -> None:
            cells = [
                j + q if is_whole else f.minimum(j + q, row.inside.high - 1) for q in range(lanes)
            ]
            runs = transposed([(row.tile + q * inner.tile_stride).load(lanes) for q in cells])
            spilled = f.array(self.simd.dtype, lanes * lanes)
            for r, run in enumerate(runs):
                (spilled + r * lanes).store(run)
            for n in f.loop(0, f.minimum(row.inside_across.high, lanes)):
                moved = row._replace(
                    array=row.array + n * (row.across.array_stride * row.across.step),
                    channel=row.channel + n * row.across.channel_stride,
                )
                put(moved, j, (spilled + n * lanes).load(lanes), is_whole)

        step, width = across if self.transposes else straight, lanes * self.planes
        for row in self._rows(f, array, tile, origin):
            whole = row.inside.high // width * width
            for j in f.loop(0, whole, width):
                step(row, j, True)
            with f.when(whole < row.inside.high):
                step(row, whole, False)
