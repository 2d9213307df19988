"""Cut a pooling into tasks. Each sees its tile channels last, whatever the array's layout."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, SECOND
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.pooling import Access, Pool
from jconv._src.backends.native.kernels.prefetch import SPARE_BYTES
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, DEPTH
from jconv._src.backends.native.pipeline.search import Schedule, Step
from jconv._src.backends.native.runtime.program import Program, Space, Stage
from jconv._src.backends.native.steps.boxes import (
    CHANNELS_LAST,
    PLANES,
    Box,
    Strided,
    Transfer,
    plan_transfer,
)
from jconv._src.core import rates
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints, ceil_div, round_up
from jconv._src.core.pooling import CELLS_PER_BLOCK, PoolProblem, Span
from jconv._src.core.target import Cpu

MAX_OVERLAP = 128  # A float32 sum of so many like terms drifts by 2e-6.


def _tiles(span: Span, length: int, spreads: bool) -> tuple[np.ndarray, int]:
    """The rows of `Pool.tiles`, and the most cells that a tile touches."""
    results = np.arange(0, span.size if spreads else span.count, length)
    first, end = results, np.minimum(results + length, span.count)
    if spreads:  # These invert Span.stop and Span.start.
        first = np.clip(
            (results + span.before - span.overhang) * span.shares // span.stride, 0, span.count
        )
        end = np.clip(
            ceil_div((results + length + span.before) * span.shares, span.stride), first, span.count
        )
    low, high = (np.clip(cells, 0, span.size) for cells in (span.start(first), span.stop(end - 1)))
    return np.stack([first, end - first, low, results], 1), max(1, int((high - low).max()))


class PoolSchedule(Schedule):
    """A tile of the result has a group, channels, examples and three axes."""

    def __init__(self, p: PoolProblem, cpu: Cpu, tile: Ints | None = None) -> None:
        self.p, self.spreads, axes = p, p.op == "spread", p.pooling.axes
        # A gradient is summed in memory, where it has no blocks.
        drifts = self.spreads and not p.pooling.is_max and p.pooling.overlap > MAX_OVERLAP
        dtype = "float64" if drifts else accumulation_dtype(p.dtype).name
        self.simd = simd = Simd(cpu.vector_bytes, dtype)
        self.spans = p.pooling.three_spans
        outer, inner = prod(p.image_shape[: axes.start]), prod(p.image_shape[axes.stop :])
        lead, order = ((1, inner, outer), CHANNELS_LAST) if inner > 1 else ((1, outer, 1), PLANES)
        image, windows = (
            Strided(p.dtype.name, *Box.packed((*lead, *sizes), order)[:2])
            for sizes in zip(*((span.size, span.count) for span in self.spans), strict=True)
        )
        if p.op == "find":  # Indices are moved as the floats that have their bits.
            windows = windows._replace(dtype=simd.dtype)
        self.in_place = inner % simd.lanes == 0 and p.dtype == simd.dtype
        sizes = (image if self.spreads else windows).sizes
        self.vectors = next(n for n in (4, 3, 2, 1) if ceil_div(lead[CHANNEL], simd.lanes) % n == 0)
        units = 1, self.vectors * simd.lanes, 1, 1, 1, 1
        super().__init__(cpu, sizes, units, tile or tuple(map(round_up, sizes, units)))
        lengths = zip(self.spans, self.tile[DEPTH:], strict=True)
        self.tables, cells = zip(*(_tiles(*axis, self.spreads) for axis in lengths), strict=True)
        self.counts = [max(1, int(table[:, 1].max())) for table in self.tables]
        self.arrays: dict[str, tuple[int, Box, Transfer]] = {}
        if p.pooling.is_max or not self.spreads:
            self._reach("image", SECOND if self.spreads else FIRST, image, cells)
        self._reach("windows", FIRST if self.spreads else RESULT, windows, self.counts)
        if self.spreads:
            self._reach("gradient", RESULT, image, self.tile[DEPTH:])

    def _reach(self, name: str, buffer: int, array: Strided, spatial: Sequence[int]) -> None:
        box = Box.packed((*self.tile[:DEPTH], *spatial), CHANNELS_LAST)
        shifted = [count > 1 for count in self.grid]
        transfer = plan_transfer(
            self.simd, array, box, is_load=buffer != RESULT, shifted=tuple(shifted)
        )
        self.arrays[name] = buffer, box, transfer

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.p, self.cpu, tile)

    @cached_property
    def _tile_bytes(self) -> int:
        return sum(box.size for _, box, _ in self.arrays.values()) * self.simd.itemsize

    @property
    def cached_bytes(self) -> int:
        return 2 * self._tile_bytes  # With the next tile, which is being prefetched.

    @property
    def private_bytes(self) -> int:
        return 16 * self.p.pooling.taps + self._tile_bytes * (not self.in_place)

    def steps(self) -> list[Step]:
        steps = []
        for name, (buffer, box, transfer) in self.arrays.items():
            cycles = transfer.streaming_cycles if self.in_place else transfer.cycles
            verb = "store" if buffer == RESULT else "load"
            steps.append(Step(f"{verb} {name}", box.counts, self.tasks * cycles))
        # Each turn through a window's taps reads their list, and then some vectors for each.
        turns = (len(steps) - 1) * ceil_div(self.tile[CHANNEL], self.units[CHANNEL])
        taps = turns * self.p.pooling.taps * (2 + 2 * self.vectors)
        windows = self.tile[BATCH] * prod(self.counts) * (rates.BLOCK_CYCLES + taps)
        return [*steps[:-1], Step("pool", self.tile, self.tasks * windows), steps[-1]]

    def _access(self, name: str, private: Space) -> Any:
        if name not in self.arrays:
            return None
        buffer, box, transfer = self.arrays[name]
        if self.in_place:
            return Access(buffer, None, transfer.lines(), transfer.array.strides, 0)
        copy = transfer.load() if transfer.is_load else transfer.store()
        scratch = private.take((box.size + self.simd.lanes) * self.simd.itemsize)
        return Access(buffer, copy, transfer.lines(), box.strides, scratch)

    def program(self) -> Program:
        private, tasks, pooling = Space(), self.tasks, self.p.pooling
        lines = self.cpu.cache_bytes // 2 // LINE_BYTES
        private.take(8 * lines + SPARE_BYTES)
        summed = 0 if pooling.is_max or self.spreads else pooling.taps
        routine = Pool(
            simd=self.simd,
            reduction="max" if pooling.is_max and not self.spreads else pooling.reduction,
            finds=self.p.op == "find",
            vectors=self.vectors,
            sum_blocks=SumBlocks.of(summed, self.simd, CELLS_PER_BLOCK),
            spans=self.spans,
            tiles=self.tables,
            tile=self.tile,
            sizes=self.sizes,
            grid=(self.grid[BATCH], self.grid[CHANNEL], *self.grid[DEPTH:]),
            image=self._access("image", private),
            windows=self._access("windows", private),
            gradient=self._access("gradient", private),
            taps_at=private.take(16 * pooling.taps),
            prefetched_lines=lines,
        )
        return Program([Stage(tasks, routine)], 0, private.size, self.workers)
