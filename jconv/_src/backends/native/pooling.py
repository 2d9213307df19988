"""Cut a pooling into tasks. Each sees its tile channels last, whatever the array's layout."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array

from jconv._src.backends.native.codegen.routine import FIRST, RESULT, SECOND
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.pooling import Access, Pool
from jconv._src.backends.native.kernels.prefetch import SPARE_BYTES
from jconv._src.backends.native.runtime.program import Program, Space, Stage
from jconv._src.backends.native.schedules.boxes import (
    BATCH,
    CHANNEL,
    CHANNELS_LAST,
    DEPTH,
    PLANES,
    Box,
    Strided,
    Transfer,
)
from jconv._src.backends.native.schedules.search import (
    CACHE_SHARES,
    MAX_PRIVATE_BYTES,
    SPILLED_BYTES_PER_CYCLE,
    TASK_CYCLES,
    elapsed,
    useful_workers,
)
from jconv._src.compat import is_symbolic
from jconv._src.core.dtypes import FLOATS, accumulation_dtype
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item
from jconv._src.core.plan import Plan
from jconv._src.core.pooling import PoolProblem, Span
from jconv._src.core.target import Cpu, Target

WINDOW_CYCLES = 20


def plan(p: PoolProblem, target: Target) -> Plan | str:
    if isinstance(target.native, str):
        return target.native
    if is_symbolic(*p.image_shape):
        return "a size is symbolic"
    if p.dtype.name not in FLOATS:
        return f"there is no native kernel for {p.dtype}"
    if p.op == "pick" or len(p.pooling.spans) > 3 or 0 in (*p.image_shape, *p.windows_shape):
        return "there is no native kernel for an empty array, over three axes, or forward mode"
    schedule = _cheapest(p, target.native)
    if schedule.private_bytes > MAX_PRIVATE_BYTES:
        return "a window is larger than a kernel's scratch"
    return Plan("windows", "native", schedule, "it has one native form")


@lru_cache(256)
def _cheapest(p: PoolProblem, cpu: Cpu) -> "PoolSchedule":
    schedule = PoolSchedule(p, cpu)
    while (best := min([schedule, *schedule.halves()], key=lambda s: s.time)) is not schedule:
        schedule = best
    return schedule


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


class PoolSchedule:
    """A tile of the result has a group, channels, examples and three axes."""

    def __init__(self, p: PoolProblem, cpu: Cpu, tile: Ints | None = None) -> None:
        self.p, self.cpu, self.spreads, axes = p, cpu, p.op == "spread", p.pooling.axes
        self.simd = simd = Simd(cpu.vector_bytes, accumulation_dtype(p.dtype).name)
        self.spans = (Span(1, 1, (0, 1)),) * (3 - len(axes)) + p.pooling.spans
        outer, inner = prod(p.image_shape[: axes.start]), prod(p.image_shape[axes.stop :])
        lead, order = ((1, inner, outer), CHANNELS_LAST) if inner > 1 else ((1, outer, 1), PLANES)
        image, windows = (
            Strided(p.dtype.name, *Box.packed((*lead, *sizes), order)[:2])
            for sizes in zip(*((span.size, span.count) for span in self.spans), strict=True)
        )
        self.in_place = inner % simd.lanes == 0 and p.dtype == simd.dtype
        self.sizes = (image if self.spreads else windows).sizes
        self.vectors = next(n for n in (4, 3, 2, 1) if ceil_div(lead[CHANNEL], simd.lanes) % n == 0)
        self.units = 1, self.vectors * simd.lanes, 1, 1, 1, 1
        self.tile = tile or tuple(map(round_up, self.sizes, self.units))
        self.grid = tuple(map(ceil_div, self.sizes, self.tile))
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
        transfer = Transfer(self.simd, array, box, is_load=buffer != RESULT, shifted=shifted)
        self.arrays[name] = buffer, box, transfer

    def halves(self) -> Iterator["PoolSchedule"]:
        for axis, (length, unit) in enumerate(zip(self.tile, self.units, strict=True)):
            if (half := round_up(ceil_div(length, 2), unit)) < length:
                yield PoolSchedule(self.p, self.cpu, with_item(self.tile, axis, half))

    @property
    def cached_bytes(self) -> int:
        return sum(box.size for _, box, _ in self.arrays.values()) * self.simd.itemsize

    @property
    def private_bytes(self) -> int:
        return 16 * self.p.pooling.taps + self.cached_bytes * (not self.in_place)

    @cached_property
    def cycles(self) -> float:
        copies = [
            t.streaming_cycles if self.in_place else t.cycles for *_, t in self.arrays.values()
        ]
        taps = self.p.pooling.taps * len(copies) * self.tile[CHANNEL] / self.simd.lanes
        windows = self.tile[BATCH] * prod(self.counts) * (WINDOW_CYCLES + taps)
        spilled = max(0, 2 * self.cached_bytes - CACHE_SHARES[0] * self.cpu.cache_bytes)
        return prod(self.grid) * (
            TASK_CYCLES + sum(copies) + windows + spilled / SPILLED_BYTES_PER_CYCLE
        )

    @property
    def time(self) -> float:
        too_large = max(1, self.cached_bytes / self.cpu.cache_bytes)
        return elapsed(self.cycles, prod(self.grid), self.cpu.threads) * too_large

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
        private, tasks, pooling = Space(), prod(self.grid), self.p.pooling
        lines = self.cpu.cache_bytes // 2 // LINE_BYTES
        private.take(8 * lines + SPARE_BYTES)
        routine = Pool(
            simd=self.simd,
            reduction="max" if pooling.is_max and not self.spreads else pooling.reduction,
            vectors=self.vectors,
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
        workers = useful_workers(self.cycles, tasks, self.cpu.threads)
        return Program((Stage(tasks, routine), Stage(0, routine)), 0, private.size, workers)

    def __call__(self, p: PoolProblem, target: Target, *arrays: Array) -> Array:
        return self.program()(jax.ShapeDtypeStruct(p.result_shape, p.dtype), *arrays)
