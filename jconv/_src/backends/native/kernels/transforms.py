"""Winograd's transforms, with vectors along the channels.

A long kernel is cut into pieces, whose transforms lie side by side like more channels.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Annotated

import numpy as np

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot
from jconv._src.backends.native.codegen.minimal_filtering import Filter, matrices, transform
from jconv._src.backends.native.codegen.routine import Array2D, Body, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Simd, Vectors
from jconv._src.backends.native.kernels.epilogues import Cell, Ending, Finish, Finisher
from jconv._src.backends.native.kernels.guards import Patches
from jconv._src.backends.native.kernels.weight_guards import Panel
from jconv._src.core.geometry import Ints

Filters = tuple[Filter, ...]  # One for each spatial axis.
MISSING = -1  # The offset of a tap that a piece does not have.


def _read_grid(v: Vectors, start: Pointer, shape: Ints, strides: Sequence[Operand]) -> np.ndarray:
    values = [v.read(start + dot(index, strides)) for index in np.ndindex(shape)]
    return np.array(values, object).reshape(shape)


def _read_points(v: Vectors, start: Pointer, filters: Filters, stride: Operand) -> np.ndarray:
    shape = tuple(axis.points for axis in filters)
    return _read_grid(v, start, (prod(shape),), [stride]).reshape(shape)


@dataclass(frozen=True)
class Points:
    """The strides of transformed data."""

    point: int
    patch: int


@dataclass(frozen=True)
class ToPoints(Routine):
    """Transforms patches of the source; or for a gradient, of the target."""

    simd: Static[Simd]
    filters: Static[Filters]
    of_target: Static[bool]
    cell_strides: Ints
    points: Points
    channels: int

    def emit(
        self, f: Body, data: Pointer, to: Pointer, patches: Patches, pieces: Annotated[Table, 1]
    ) -> None:
        v, data, to = Vectors(f, self.simd), data.to(self.simd.dtype), to.to(self.simd.dtype)
        by_axis = [m.outputs if self.of_target else m.cells for m in map(matrices, self.filters)]
        shape = tuple(matrix.shape[1] for matrix in by_axis)
        for patch, piece, channel in f.loops(
            (patches.length, pieces.length, self.channels), (1, 1, v.lanes)
        ):
            start = data + (patches.row(patch)[self.of_target] + pieces.row(piece)[0] + channel)
            cells = _read_grid(v, start, shape, self.cell_strides)
            # The lanes beyond a piece's channels are overwritten by the next piece.
            first = to + (patch * self.points.patch + piece * self.channels + channel)
            for n, value in enumerate(transform(by_axis, cells).flat):
                v.write(first + n * self.points.point, value)


@dataclass(frozen=True)
class FromPoints(Routine):
    simd: Static[Simd]
    filters: Static[Filters]
    finish: Static[Finish]
    points: Points
    cell_strides: Ints
    spacing: Ints

    def emit(
        self,
        f: Body,
        products: Pointer,
        target: Pointer,
        patches: Patches,
        made: Value,
        channel: Value,
        ending: Ending,
    ) -> None:
        v = Vectors(f, self.simd)
        products, target = products.to(self.simd.dtype), target.to(self.finish.dtype)
        finisher = Finisher(v, self.finish, lanes_are_channels=True)

        def write(patch: Value, column: Value) -> None:
            _, offset, *left = patches.row(patch)

            def exists(index: Sequence[Operand]) -> Value:
                axes = zip(index, self.spacing, left, strict=True)
                return reduce(operator.and_, [i * spacing < n for i, spacing, n in axes])

            def cell_at(index: Sequence[Operand], is_full: bool) -> Cell:
                count = None if is_full else f.where(exists(index), made - column, 0)
                return Cell(
                    target + (offset + column) + dot(index, self.cell_strides),
                    channel + column,
                    count,
                )

            start = products + (patch * self.points.patch + column)
            points = _read_points(v, start, self.filters, self.points.point)
            outputs = transform([matrices(axis).outputs.T for axis in self.filters], points)
            is_full = exists([n - 1 for n in outputs.shape]) & (column + v.lanes <= made)
            finisher.write_block(outputs, ending, is_full, cell_at)

        for patch, column in f.loops((patches.length, made), (1, v.lanes)):
            write(patch, column)


@dataclass(frozen=True)
class WeightTransform(Routine):
    """A panel holds the packed taps, a limit for the data's magnitude, and the transformed taps."""

    simd: Static[Simd]
    filters: Static[Filters]
    pieces: Array2D  # Each one's offset among the points, then that of each of its taps.
    live_taps: Array2D
    channels: int
    channel_stride: int  # Among the taps.
    width: int
    point_stride: int
    limit_at: int

    def _each(self, f: Body, panel: Pointer) -> Iterator[tuple[Pointer, list[Value], Pointer]]:
        """For each vector: where its channel's taps start, their offsets, and its first point."""
        for start, *offsets in self.pieces.rows():
            for channel, column in f.loops((self.channels, self.width), (1, self.simd.lanes)):
                taps = panel + (channel * self.channel_stride + column)
                yield taps, offsets, panel + (start + channel * self.width + column)


@dataclass(frozen=True)
class WeightsToPoints(WeightTransform):
    def emit(self, f: Body, panel: Pointer, made: Value) -> None:
        v, panel = Vectors(f, self.simd), panel.to(self.simd.dtype)
        limit = Panel(v, panel, self.channels, self.channel_stride, self.live_taps, made).limit()
        (panel + self.limit_at).to("int64")[0] = limit
        with f.when(limit > 0):
            for taps, offsets, first in self._each(f, panel):
                values = [
                    f.where(at > MISSING, v.read(taps + f.maximum(at, 0)), 0) for at in offsets
                ]
                grid = np.array(values, object).reshape([axis.taps for axis in self.filters])
                for n, value in enumerate(
                    transform([matrices(a).taps for a in self.filters], grid).flat
                ):
                    v.write(first + n * self.point_stride, value)


@dataclass(frozen=True)
class WeightsFromPoints(WeightTransform):
    """Adds a gradient's sums at the points to those that were made directly."""

    def emit(self, f: Body, panel: Pointer, made: Value) -> None:
        v = Vectors(f, self.simd)
        for taps, offsets, first in self._each(f, panel.to(self.simd.dtype)):
            points = _read_points(v, first, self.filters, self.point_stride)
            values = transform([matrices(axis).taps.T for axis in self.filters], points)
            for at, value in zip(offsets, values.flat, strict=True):
                with f.when(at > MISSING):
                    v.write(taps + at, v.read(taps + at) + value)
