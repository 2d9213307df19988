"""The one search for a tile, by the estimated cycles of the steps that a task takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from jconv._src.backends.native.runtime.program import Program
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item
from jconv._src.core.target import Cpu


def useful_workers(cycles: float, tasks: int, workers: int) -> int:
    return min(workers, tasks, 1 + int(cycles // rates.WAKE_CYCLES))


def elapsed(cycles: float, tasks: int, workers: int) -> float:
    """At the end, each worker but one waits for about the time of a task."""
    busy = useful_workers(cycles, tasks, workers)
    return cycles / busy * (1 + (busy - 1) / tasks)


class Step(NamedTuple):
    """One thing that is done for each tile."""

    name: str
    part: Ints  # The shape of what it reads or writes for one tile.
    cycles: float  # For all tiles, if their data stays in cache.


class Schedule(ABC):
    """Work of some `sizes`, cut into tiles. A tile is a multiple of the `units` on each axis."""

    def __init__(self, cpu: Cpu, sizes: Ints, units: Ints, tile: Ints) -> None:
        self.cpu, self.sizes, self.units, self.tile = cpu, sizes, units, tile
        self.grid = tuple(map(ceil_div, sizes, tile))

    @abstractmethod
    def with_tile(self, tile: Ints) -> Self: ...

    @abstractmethod
    def steps(self) -> list[Step]: ...

    @property
    @abstractmethod
    def cached_bytes(self) -> int:
        """What a task reads again and again."""

    @property
    @abstractmethod
    def private_bytes(self) -> int:
        """A worker's scratch."""

    @abstractmethod
    def program(self) -> Program: ...

    @property
    def tasks(self) -> int:
        return prod(self.grid)

    @property
    def overhead(self) -> float:
        return self.tasks * rates.TASK_CYCLES

    @cached_property
    def cycles(self) -> float:
        return self.overhead + sum(step.cycles for step in self.steps())

    @property
    def workers(self) -> int:
        return useful_workers(self.cycles, self.tasks, self.cpu.threads)

    def time(self, workers: int) -> float:
        cached, cache = self.cached_bytes, self.cpu.cache_bytes
        spilled = sum(max(0, cached - share * cache) for share in rates.CACHE_SHARES)
        cycles = self.cycles + prod(self.grid) * spilled / rates.SPILLED_BYTES_PER_CYCLE
        too_large = max(1, self.private_bytes / rates.MAX_PRIVATE_BYTES)
        return elapsed(cycles, self.tasks, workers) * too_large

    def halves(self, axes: Iterable[int]) -> Iterator[Self]:
        for axis in axes:
            half = round_up(ceil_div(self.tile[axis], 2), self.units[axis])
            if half < self.tile[axis]:
                yield self.with_tile(with_item(self.tile, axis, half))

    def refined(self, workers: int, axes: range) -> Self:
        """Halve the tile along its best axis, for as long as that saves time."""
        best = min([self, *self.halves(axes)], key=lambda option: option.time(workers))
        return self if best is self else best.refined(workers, axes)

    def for_this_machine(self) -> Self:
        """More tasks for more threads, as far as no sum changes its order."""
        return self.refined(self.cpu.threads, range(len(self.tile)))

    def __str__(self) -> str:
        lines = [f"{self.tasks} tasks on tiles of {_shape(self.tile)}, {self.cycles:,.0f} cycles"]
        for name, part, cycles in self.steps():
            lines.append(f"  {name:<17}{cycles / self.cycles:>4.0%}  {_shape(part)}")
        return "\n".join(lines)


def _shape(sizes: Ints) -> str:
    return "x".join(str(size) for size in sizes if size > 1) or "1"
