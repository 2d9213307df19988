"""Cut a warp or an unpooling into tasks: some examples, channels and points each."""

from math import prod
from typing import Any, Self

from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.product import MAX_VECTORS
from jconv._src.backends.native.kernels.warping import Layout, Sample, Spread, Unpool
from jconv._src.backends.native.pipeline.search import Schedule, Step
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.core.target import Cpu
from jconv._src.core.warping import IndexedProblem, WarpProblem

LISTED_TAPS = 2048  # At a time, so that they stay in the first cache.


class UnpoolSchedule(Schedule):
    def __init__(self, p: IndexedProblem, cpu: Cpu, tile: Ints = ()) -> None:
        self.p, self.simd = p, Simd(cpu.vector_bytes, p.sum_dtype.name)
        sizes = p.source_shape[0], p.channels, self._points
        # Two tasks that wrote to one cache line would slow each other down.
        channels = LINE_BYTES // p.dtype.itemsize if p.channels_last else 1
        units = 1, channels, self._points if self._writes_at_points else self.simd.lanes
        super().__init__(cpu, sizes, units, tile or sizes)

    @property
    def _points(self) -> int:
        return self.p.source_shape[self.p.cell_axis]

    @property
    def _writes_at_points(self) -> bool:
        return True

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

        def layout(shape: Ints) -> Layout:
            inner = (1, shape[2]) if p.channels_last else (shape[2], 1)
            return Layout(shape[1] * shape[2], *inner)

        layouts = {"source": layout(p.source_shape), "result": layout(p.result_shape)}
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
        stages = Stage(self.tasks, routine), Stage(0, routine)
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
        has_few = not self.p.channels_last or self.p.channels == 1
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

    def _routine(self) -> Routine:
        p, warp = self.p, self.p.warp
        polynomials = (tuple(map(tuple, warp.polynomials(axis))) for axis in range(len(warp.size)))
        return (Spread if warp.transposed else Sample)(
            **self._fields(),
            simd=self.simd,
            source_dtype=p.source_dtype.name,
            finish=Finish(p.epilogue, p.dtype.name),
            polynomials=tuple(polynomials),
            first_tap=warp.first_tap,
            vectors=self._vectors,
            is_planar=not p.channels_last or p.channels == 1,
            at_once=self._at_once,
            image_size=warp.size,
            image_strides=tuple(n * (p.channels if p.channels_last else 1) for n in warp.strides),
        )
