"""Choose a tile by estimated cycles. Nothing is timed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Self

from jconv._src.backends.native.codegen.vectors import LINE_BYTES
from jconv._src.backends.native.kernels.prefetch import SPARE_BYTES
from jconv._src.backends.native.runtime.program import Program, Space
from jconv._src.backends.native.schedules.boxes import CHANNEL, GROUP, Box
from jconv._src.backends.native.schedules.form import SUMMED, Form
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item

USUAL_WORKERS = 2  # Whatever decides the order of a sum is planned for these, on any machine.
TASK_CYCLES = 500
WAKE_CYCLES = 60_000  # The work that repays waking one more thread.
# A kernel's call pays for its data beyond each of these shares of the second-level cache.
CACHE_SHARES, SPILLED_BYTES_PER_CYCLE = (0.4, 1.25), 24
MAX_PRIVATE_BYTES = 8 << 20
MAX_SHARED_BYTES = 24 << 20


def useful_workers(cycles: float, tasks: int, workers: int) -> int:
    return min(workers, tasks, 1 + int(cycles // WAKE_CYCLES))


def elapsed(cycles: float, tasks: int, workers: int) -> float:
    """At the end, each worker but one waits for about the time of a task."""
    busy = useful_workers(cycles, tasks, workers)
    return cycles / busy * (1 + (busy - 1) / tasks)


class Schedule(ABC):
    """A form with a tile: groups, made channels, positions on four axes, and summed channels."""

    def __init__(self, form: Form, tile: Ints) -> None:
        self.form, self.tile, self.view, self.simd = form, tile, form.view, form.simd
        self.grid = tuple(map(ceil_div, self.view.sizes, tile))
        self.panel = form.panel(tile)
        self.panels = ceil_div(tile[CHANNEL], self.panel)

    @property
    @abstractmethod
    def tasks(self) -> int: ...

    @property
    @abstractmethod
    def cycles(self) -> float:
        """Of all tasks together, if their data stays in cache."""

    @property
    @abstractmethod
    def cached_bytes(self) -> int:
        """What a task reads again and again."""

    @property
    @abstractmethod
    def private_bytes(self) -> int: ...

    @abstractmethod
    def program(self) -> Program: ...

    @cached_property
    def kernel_cycles(self) -> float:
        """Of all calls. A tile at the end of an axis may be shorter than the others."""
        axes = zip(self.view.sizes, self.tile, with_item(self.form.units, SUMMED, 1), strict=True)
        tiles = prod(ceil_div(size, unit) / ceil_div(tile, unit) for size, tile, unit in axes)
        return tiles * self.form.cycles(self.tile)

    def weight_box(self, taps: Ints) -> Box:
        counts = (self.tile[GROUP], self.panel, self.tile[SUMMED], *taps)
        return Box.packed(
            with_item(counts, GROUP, round_up(counts[0], self.form.units[GROUP])), self.form.order
        )

    @cached_property
    def prefetched_lines(self) -> int:
        """0 if the arrays may all be in the cache already."""
        size = sum(map(prod, self.view.problem.shapes)) * self.simd.itemsize
        return self.form.cpu.cache_bytes // 2 // LINE_BYTES * (size > self.form.cpu.cache_bytes)

    def private_space(self) -> Space:
        space = Space()
        space.take(8 * self.prefetched_lines + SPARE_BYTES)
        return space

    def time(self, workers: int) -> float:
        cache = self.form.cpu.cache_bytes
        spilled = sum(max(0, self.cached_bytes - share * cache) for share in CACHE_SHARES)
        cycles = self.cycles + prod(self.grid) * spilled / SPILLED_BYTES_PER_CYCLE
        too_large = max(1, self.private_bytes / MAX_PRIVATE_BYTES)
        return elapsed(cycles, self.tasks, workers) * too_large

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.form, tile)

    def halves(self, axes: range) -> Iterator[Self]:
        for axis in axes:
            half = round_up(ceil_div(self.tile[axis], 2), self.form.units[axis])
            if half < self.tile[axis]:
                yield self.with_tile(with_item(self.tile, axis, half))

    def refined(self, workers: int, axes: range) -> Self:
        """Halve the tile along its best axis, for as long as that saves time."""
        best = min([self, *self.halves(axes)], key=lambda option: option.time(workers))
        return self if best is self else best.refined(workers, axes)

    @abstractmethod
    def for_this_machine(self) -> Self:
        """More tasks for more threads, as far as no sum changes its order."""
