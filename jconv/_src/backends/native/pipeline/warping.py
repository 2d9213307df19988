"""Cut a warp or an unpooling into tasks: some examples, channels and points each."""

from dataclasses import replace
from math import prod
from typing import Any, Self

from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.product import MAX_VECTORS
from jconv._src.backends.native.kernels.warping import (
    Layout,
    Polynomials,
    Sample,
    Slopes,
    Spread,
    Unpool,
)
from jconv._src.backends.native.pipeline.search import Schedule, Step
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, with_item
from jconv._src.core.target import Cpu
from jconv._src.core.warping import IndexedProblem, Warp, WarpProblem

FEW_CHANNELS = 5  # For fewer, vectors run along the points in either layout.
LISTED_TAPS = 2048  # At a time, so that they stay in the first cache.


class UnpoolSchedule(Schedule):
    def __init__(self, p: IndexedProblem, cpu: Cpu, tile: Ints = ()) -> None:
        self.p, self.simd = p, Simd(cpu.vector_bytes, p.sum_dtype.name)
        sizes = p.source_shape[0], p.channels, self._points
        units = 1, self._channel_unit, self._points if self._writes_at_points else self.simd.lanes
        super().__init__(cpu, sizes, units, tile or sizes)

    @property
    def _points(self) -> int:
        return self.p.source_shape[self.p.cell_axis]

    @property
    def _writes_at_points(self) -> bool:
        return True

    @property
    def _channel_unit(self) -> int:
        """Two tasks that wrote to one cache line would slow each other down."""
        return LINE_BYTES // self.p.dtype.itemsize if self.p.channels_last else 1

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.p, self.cpu, tile)

    def _memory_cycles(self) -> float:
        size = (prod(self.p.source_shape) + prod(self.p.result_shape)) * self.p.dtype.itemsize
        pieces = self.grid[1] if self.p.channels_last else 1  # Each visits every page.
        return size * (1 + pieces) / 2 / rates.BYTES_PER_CYCLE

    def steps(self) -> list[Step]:
        return [Step("set cells", self.tile, 3 * prod(self.sizes) + self._memory_cycles())]

    @property
    def private_bytes(self) -> int:
        return 0

    @property
    def cached_bytes(self) -> int:
        return self.private_bytes

    @property
    def channel_operand_length(self) -> int:
        return self.p.channels

    def _fields(self) -> dict[str, Any]:
        p = self.p
        layouts = {"source": _layout(p, p.source_shape), "result": _layout(p, p.result_shape)}
        return {
            "sizes": self.sizes,
            "tile": self.tile,
            "grid": self.grid,
            "cells": p.cells,
        } | layouts

    def _routine(self) -> Routine:
        return Unpool(**self._fields(), dtype=self.p.dtype.name)

    def program(self) -> Program:
        routine = self._routine()
        stages = [Stage(self.tasks, routine)]
        return Program(stages, 0, self.private_bytes, self.workers)


class WarpSchedule(UnpoolSchedule):
    p: WarpProblem

    @property
    def _points(self) -> int:
        return self.p.points

    @property
    def _writes_at_points(self) -> bool:
        return self.p.warp.transposed

    @property
    def _vectors(self) -> int:
        """Along the channels."""
        has_few = not self.p.channels_last or self.p.channels < FEW_CHANNELS
        return 0 if has_few else min(MAX_VECTORS, max(1, self.tile[1] // self.simd.lanes))

    @property
    def _at_once(self) -> int:
        return max(LINE_BYTES, LISTED_TAPS // self.p.taps)

    @property
    def private_bytes(self) -> int:
        return self._at_once * self.p.taps * (8 + self.simd.itemsize)

    def steps(self) -> list[Step]:
        taps = self.sizes[0] * self.grid[1] * self.sizes[2] * self.p.taps
        reads = 1 + ceil_div(self.tile[1], self.simd.lanes) if self._vectors else self.tile[1]
        return [
            Step("list taps", (self.tile[2], self.p.taps), taps * 8 / self.simd.lanes),
            Step(
                "add",
                self.tile,
                taps * reads * (1 + self._writes_at_points) + self._memory_cycles(),
            ),
        ]

    def _fields(self) -> dict[str, Any]:
        p, warp = self.p, self.p.warp
        return super()._fields() | {
            "simd": self.simd,
            "source_dtype": p.source_dtype.name,
            "finish": Finish(p.epilogue, p.dtype.name),
            "polynomials": _polynomials(warp),
            "first_tap": warp.first_tap,
            "vectors": self._vectors,
            "is_planar": not p.channels_last or p.channels == 1,
            "at_once": self._at_once,
            "image_size": warp.size,
            "image_strides": tuple(
                n * (p.channels if p.channels_last else 1) for n in warp.strides
            ),
        }

    def _routine(self) -> Routine:
        return (Spread if self.p.warp.transposed else Sample)(**self._fields())


class SlopeSchedule(WarpSchedule):
    @property
    def _channel_unit(self) -> int:
        return self.p.channels

    def _routine(self) -> Routine:
        p, axes = self.p, range(len(self.p.warp.size))
        values = _layout(p, with_item(p.source_shape, p.cell_axis, p.points))
        derived = tuple(_polynomials(p.warp.derived(axis))[axis] for axis in axes)
        return replace(Slopes(**self._fields(), derived=derived), result=values)


def _layout(p: IndexedProblem, shape: Ints) -> Layout:
    return Layout(shape[1] * shape[2], *((1, shape[2]) if p.channels_last else (shape[2], 1)))


def _polynomials(warp: Warp) -> Polynomials:
    return tuple(tuple(map(tuple, warp.polynomials(axis))) for axis in range(len(warp.size)))
