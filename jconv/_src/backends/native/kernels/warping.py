"""Read an image at points, add to it there, or set some of its cells.

A task lists the taps of some points once, and then uses them for each of its channels. A task that
writes at points has all the points of its channels, so the order of every sum is fixed.
"""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot, unravel
from jconv._src.backends.native.codegen.routine import (
    EXTRAS,
    FIRST,
    RESULT,
    SECOND,
    Body,
    Routine,
    Static,
)
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors, woven
from jconv._src.backends.native.kernels.epilogues import Cell, Finish, Finisher
from jconv._src.core.geometry import Ints

Polynomials = tuple[tuple[tuple[float, ...], ...], ...]  # The weight of each axis and tap.


class Layout(NamedTuple):
    """Strides."""

    example: int
    channel: int
    cell: int


class Place(NamedTuple):
    """Of a task: its example, its first channel and its first point, and the counts of those."""

    origin: list[Value]
    counts: list[Value]


@dataclass(frozen=True)
class Indexed(Routine):
    sizes: Ints  # Examples, channels and points.
    tile: Ints
    grid: Ints
    source: Layout
    result: Layout
    cells: int  # Of the result.

    def _places(self, f: Body, task: Value) -> Iterator[Place]:
        origin = list(map(operator.mul, unravel(task, self.grid), self.tile))
        counts = list(map(f.minimum, self.tile, map(operator.sub, self.sizes, origin)))
        for example in f.loop(origin[0], origin[0] + counts[0]):
            yield Place([example, *origin[1:]], counts)

    def _clear(self, f: Body, result: Pointer, channels: Value) -> None:
        """The task's channels, in one run or in one for each cell."""
        is_one_run = f.word(self.result.cell).equals(1) | channels.equals(self.sizes[1])
        for cell in f.loop(0, f.where(is_one_run, 1, self.cells)):
            (result + cell * self.result.cell).clear(channels * f.where(is_one_run, self.cells, 1))


@dataclass(frozen=True)
class Unpool(Indexed):
    dtype: Static[str]

    def emit(self, f: Body, task: Value) -> None:
        for origin, (_, channels, points) in self._places(f, task):
            result = f.buffer(RESULT, self.dtype) + dot(origin, self.result)
            self._clear(f, result, channels)
            # The inner loop follows the memory.
            is_planar = f.word(self.source.cell).equals(1)
            counts = f.where(is_planar, channels, points), f.where(is_planar, points, channels)
            for outer, inner in f.loops(counts):
                channel, point = f.where(is_planar, outer, inner), f.where(is_planar, inner, outer)
                at = dot((origin[0], origin[1] + channel, point), self.source)
                cell = f.buffer(SECOND, "int32")[at].cast("sext", "i64")
                with f.when(cell.is_below(self.cells)):
                    result[dot((channel, cell), self.result[1:])] = f.buffer(FIRST, self.dtype)[at]


class Listed(NamedTuple):
    """One tap of each point."""

    offsets: Pointer  # Negative for a cell outside the image.
    safe_offsets: Pointer
    weights: Pointer

    def cells(self, v: Vectors, image: Pointer, point: Value) -> Value:
        """For a vector of points."""
        values = v.gather(image, self.safe_offsets + point)
        return v.f.where((self.offsets + point).load(v.lanes) >= 0, values, 0)


@dataclass(frozen=True)
class Warping(Indexed):
    simd: Static[Simd]
    source_dtype: Static[str]
    finish: Static[Finish]
    polynomials: Static[Polynomials]
    first_tap: Static[int]
    vectors: Static[int]  # Along the channels. With none, vectors run along the points.
    is_planar: Static[bool]
    at_once: Static[int]  # The points that are listed.
    image_size: Ints
    image_strides: Ints

    def _lists(self, f: Body) -> list[Listed]:
        taps, size = len(self.polynomials[0]) ** len(self.polynomials), 8 + self.simd.itemsize
        starts = [f.private + tap * self.at_once * size for tap in range(taps)]
        return [
            Listed(
                at.to("int32"),
                at.to("int32") + self.at_once,
                (at + 8 * self.at_once).to(self.simd.dtype),
            )
            for at in starts
        ]

    def _axis_taps(
        self, v: Vectors, axis: int, places: Value, polynomials: Polynomials
    ) -> Iterator[tuple[Value, ...]]:
        """Each tap's offset, whether it exists, and its weight. A NaN lies outside the image."""
        f, reach, size = v.f, len(self.polynomials[axis]) + 1, self.image_size[axis]
        beyond = f.word(size + reach).cast("sitofp", places.type.element)
        places = f.minimum(f.maximum(places, -reach), beyond)
        below = places.apply("floor")
        count, stride = (f.word(n).cast("trunc", "i32") for n in (size, self.image_strides[axis]))
        for tap, (first, *others) in enumerate(polynomials[axis], self.first_tap):
            cell, weight = below.cast("fptosi", "i32") + tap, v.constant(first)
            for coefficient in others:
                weight = weight.apply("fma", places - below, coefficient)
            yield cell * stride, cell.is_below(count), weight

    def _places_from(self, v: Vectors, example: Value, first: Value, count: Value) -> list[Value]:
        """A vector of points, on each axis."""
        rank = len(self.polynomials)
        start = v.f.buffer(SECOND, self.simd.dtype) + (example * self.sizes[2] + first) * rank
        return [v.read(start + axis, Lanes(0, count), rank) for axis in range(rank)]

    def _list(self, v: Vectors, example: Value, first: Value, count: Value) -> None:
        f = v.f
        for at in f.loop(0, count, v.lanes):
            places = enumerate(self._places_from(v, example, first + at, count - at))
            axes = [self._axis_taps(v, *axis, self.polynomials) for axis in places]
            for listed, tap in zip(self._lists(f), itertools.product(*axes), strict=True):
                offsets, exists, weights = zip(*tap, strict=True)
                offset, is_there = reduce(operator.add, offsets), reduce(operator.and_, exists)
                (listed.offsets + at).store(f.where(is_there, offset, -1))
                (listed.safe_offsets + at).store(f.where(is_there, offset, 0))
                (listed.weights + at).store(reduce(operator.mul, weights))

    def _chunks(self, v: Vectors, place: Place) -> Iterator[tuple[Value, Value]]:
        """Lists some points in turn, and gives the first and their count."""
        f, (example, _, start) = v.f, place.origin
        for first in f.loop(start, start + place.counts[2], self.at_once):
            count = f.minimum(self.at_once, start + place.counts[2] - first)
            self._list(v, example, first, count)
            yield first, count

    def _taps_inside(self, f: Body, point: Value) -> Iterator[tuple[Value, Value]]:
        for listed in self._lists(f):
            with f.when((offset := listed.offsets[point]) >= 0):
                yield f.word(offset), listed.weights[point]

    def _channel_blocks(self, f: Body, channels: Value) -> Iterator[list[tuple[Value, Operand]]]:
        """Each vector's first channel, and its lanes if it may lack some."""
        lanes = self.simd.lanes
        whole = channels // (self.vectors * lanes) * (self.vectors * lanes)
        for first in f.loop(0, whole, self.vectors * lanes):
            yield [(first + n * lanes, None) for n in range(self.vectors)]
        for first in f.loop(whole, channels, lanes):
            yield [(first, channels - first)]


def _part(count: Operand) -> Lanes | None:
    return None if count is None else Lanes(0, count)


@dataclass(frozen=True)
class Sample(Warping):
    def emit(self, f: Body, task: Value) -> None:
        v = Vectors(f, self.simd)
        finisher = Finisher(v, self.finish, lanes_are_channels=bool(self.vectors))
        for place in self._places(f, task):
            (_, channel, _), channels = place.origin, place.counts[1]
            image = f.buffer(FIRST, self.source_dtype) + dot(place.origin[:2], self.source[:2])
            for first, count in self._chunks(v, place):
                result = f.buffer(RESULT, self.finish.dtype) + dot(
                    (*place.origin[:2], first), self.result
                )
                along = self._along_channels if self.vectors else self._along_points
                for cell, y in along(v, image, Cell(result, channel, None), channels, count):
                    v.write(cell.pointer, finisher.finish(y, cell), cell.count, cell.pitch)

    def _along_channels(
        self, v: Vectors, image: Pointer, start: Cell, channels: Value, count: Value
    ) -> Iterator[tuple[Cell, Value]]:
        for point in v.f.loop(0, count):
            for block in self._channel_blocks(v.f, channels):
                totals = v.sums(len(block))
                for offset, weight in self._taps_inside(v.f, point):
                    for total, (at, lanes) in zip(totals, block, strict=True):
                        v.add_product(total, v.read(image + offset + at, _part(lanes)), weight)
                for total, (at, lanes) in zip(totals, block, strict=True):
                    pointer = start.pointer + point * self.result.cell + at
                    yield Cell(pointer, start.channel + at, lanes), total.get()

    def _along_points(
        self, v: Vectors, image: Pointer, start: Cell, channels: Value, count: Value
    ) -> Iterator[tuple[Cell, Value]]:
        f, pitch = v.f, 1 if self.is_planar else self.result.cell
        for channel, at in f.loops((channels, count), (1, v.lanes)):
            total = v.constant(0)
            for listed in self._lists(f):
                cells = listed.cells(v, image + channel * self.source.channel, at)
                total = cells.apply("fma", v.read(listed.weights + at), total)
            pointer = start.pointer + channel * self.result.channel + at * pitch
            yield Cell(pointer, start.channel + channel, count - at, pitch), total


@dataclass(frozen=True)
class Spread(Warping):
    """Its result has the dtype of the sums."""

    def emit(self, f: Body, task: Value) -> None:
        v = Vectors(f, self.simd)
        for place in self._places(f, task):
            image, channels = f.buffer(RESULT, self.simd.dtype), place.counts[1]
            image += dot(place.origin[:2], self.result[:2])
            self._clear(f, image, channels)
            for first, count in self._chunks(v, place):
                values = f.buffer(FIRST, self.source_dtype) + dot(
                    (*place.origin[:2], first), self.source
                )
                along = self._along_channels if self.vectors else self._one_by_one
                along(v, values, image, channels, count)

    def _along_channels(
        self, v: Vectors, values: Pointer, image: Pointer, channels: Value, count: Value
    ) -> None:
        for point in v.f.loop(0, count):
            for block in self._channel_blocks(v.f, channels):
                shares = [
                    v.read(values + point * self.source.cell + at, _part(n)) for at, n in block
                ]
                for offset, weight in self._taps_inside(v.f, point):
                    for share, (at, lanes) in zip(shares, block, strict=True):
                        before = v.read(image + offset + at, _part(lanes))
                        v.write(image + offset + at, share.apply("fma", weight, before), lanes)

    def _one_by_one(
        self, v: Vectors, values: Pointer, image: Pointer, channels: Value, count: Value
    ) -> None:
        for channel, point in v.f.loops((channels, count)):
            share = v.widen(values[dot((channel, point), self.source[1:])], self.source_dtype)
            plane = image + channel * self.result.channel
            for offset, weight in self._taps_inside(v.f, point):
                plane[offset] = share.apply("fma", weight, plane[offset])


@dataclass(frozen=True)
class Slopes(Warping):
    """Makes the cotangent of the points. `result` is the layout of the values' cotangent.

    In the place of each tap's weight, it first sums the tap's cell times that over the channels.
    """

    derived: Static[Polynomials]

    def emit(self, f: Body, task: Value) -> None:
        v = Vectors(f, self.simd)
        for place in self._places(f, task):
            example = place.origin[0]
            image = f.buffer(FIRST, self.source_dtype) + example * self.source.example
            for first, count in self._chunks(v, place):
                values = f.buffer(EXTRAS, self.simd.dtype) + dot((example, 0, first), self.result)
                (self._along_channels if self.vectors else self._along_points)(
                    v, image, values, count
                )
                for at in f.loop(0, count, v.lanes):
                    self._weigh(v, example, first + at, at, count - at)

    def _along_channels(self, v: Vectors, image: Pointer, values: Pointer, count: Value) -> None:
        f, lists = v.f, self._lists(v.f)
        for point in f.loop(0, count):
            totals = v.sums(len(lists))
            for block in self._channel_blocks(f, f.word(self.sizes[1])):
                for at, lanes in block:
                    share = v.read(values + point * self.result.cell + at, _part(lanes))
                    for total, listed in zip(totals, lists, strict=True):
                        cells = image + f.word(listed.safe_offsets[point]) + at
                        v.add_product(total, v.read(cells, _part(lanes)), share)
            for total, listed in zip(totals, lists, strict=True):
                listed.weights[point] = v.total(total.get())

    def _along_points(self, v: Vectors, image: Pointer, values: Pointer, count: Value) -> None:
        f, pitch = v.f, 1 if self.is_planar else self.result.cell
        for channel, at in f.loops((self.sizes[1], count), (1, v.lanes)):
            share = v.read(
                values + channel * self.result.channel + at * pitch, Lanes(0, count - at), pitch
            )
            for listed in self._lists(f):
                cells = v.gather(image + channel * self.source.channel, listed.safe_offsets + at)
                before = f.where(channel > 0, v.read(listed.weights + at), 0)
                (listed.weights + at).store(cells.apply("fma", share, before))

    def _weigh(self, v: Vectors, example: Value, point: Value, at: Value, count: Value) -> None:
        f, places = v.f, self._places_from(v, example, point, count)
        sums = [
            f.where((listed.offsets + at).load(v.lanes) >= 0, v.read(listed.weights + at), 0)
            for listed in self._lists(f)
        ]
        slopes = []
        for moved in range(rank := len(places)):
            axes = [
                [
                    weight
                    for *_, weight in self._axis_taps(
                        v, a, p, self.derived if a == moved else self.polynomials
                    )
                ]
                for a, p in enumerate(places)
            ]
            slopes.append(
                dot((reduce(operator.mul, tap) for tap in itertools.product(*axes)), sums)
            )
        result = f.buffer(RESULT, self.simd.dtype) + (example * self.sizes[2] + point) * rank
        for n, vector in enumerate(woven(slopes)):
            v.write(result + n * v.lanes, vector, count * rank - n * v.lanes)
