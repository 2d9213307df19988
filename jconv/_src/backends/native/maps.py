"""The native plan of a map: which axes become its columns and its rows, and its tiles.

The columns are the last axes. Where an operand has only some of them, XLA repeats it along the
others. So a few channels, or a group of them, still fill vectors.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from math import prod
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.backends.native.codegen.spelling import spelled
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.maps import (
    BLOCK,
    MAX_SUMMED_COLUMNS,
    Access,
    AddShares,
    Map,
    result_buffer,
)
from jconv._src.backends.native.pipeline.search import elapsed, useful_workers
from jconv._src.backends.native.runtime.program import Program, Space, Stage
from jconv._src.core import rates
from jconv._src.core.formula import Formula, Operand, Result
from jconv._src.core.geometry import Ints, ceil_div, round_up
from jconv._src.core.maps import MapProblem
from jconv._src.core.plan import Plan
from jconv._src.core.target import Cpu

TILE_CELLS = 1 << 14
MAX_FOLDED_ROWS = 32
MAX_TASKS = 256


@lru_cache(1024)
def plan(p: MapProblem, cpu: Cpu) -> Plan:
    possible = (s for s in _schedules(p, cpu) if all(map(s.column_runs, s.sums)))
    best = min(possible, key=lambda schedule: schedule.cycles)
    return Plan(
        "map", "native", best, "cheapest", elapsed(best.cycles, best.tiles, rates.USUAL_WORKERS)
    )


def _schedules(p: MapProblem, cpu: Cpu) -> Iterator["MapSchedule"]:
    for axis, size in enumerate(p.shape):
        yield MapSchedule(p, cpu, axis)
        if 1 < prod(p.shape[axis + 1 :]) < MAX_SUMMED_COLUMNS // 8:
            folds = [n for n in range(2, min(size, MAX_FOLDED_ROWS + 1)) if size % n == 0]
            yield from (MapSchedule(p.split(axis, n), cpu, axis + 1) for n in folds[-2:])


def _strides(shape: Ints, axes: Sequence[int]) -> list[int]:
    """Of an array that has only these axes, in this order."""
    strides = {axis: prod(shape[a] for a in axes[n + 1 :]) for n, axis in enumerate(axes)}
    return [strides.get(axis, 0) for axis in range(len(shape))]


class MapSchedule:
    """The same on every machine of one vector width, so threads change no sum's order.

    Its own `shape` has the problem's leading axes, one of size 1, and the columns.
    """

    def __init__(self, p: MapProblem, cpu: Cpu, leading: int) -> None:
        self.p, self.cpu, self.leading = p, cpu, leading
        self.shape = *p.shape[:leading], 1, prod(p.shape[leading:])
        self.last, columns = leading + 1, self.shape[-1]
        self.sums = [result for result in p.formula.results if result.summed]
        downward = [s for s in self.sums if self.last in self._own(p.kept(s))]
        summed = [a for a in range(leading) if all(a in result.summed for result in downward)]
        self.rows = max(summed, default=leading)
        self.outer = [axis for axis in range(leading) if axis != self.rows]
        self.simd = simd = Simd(cpu.vector_bytes, p.dtype.name)
        self.vectors = ceil_div(columns, simd.lanes)
        if columns % (2 * simd.lanes) == 0:  # Two vectors at once hide each other's latencies.
            self.simd = Simd(2 * simd.width, simd.dtype)
        across = ceil_div(columns, MAX_SUMMED_COLUMNS if downward else TILE_CELLS)
        width = min(columns, round_up(ceil_div(columns, across), self.simd.lanes))
        down = ceil_div(
            self.shape[self.rows], max(TILE_CELLS // width, 2 * BLOCK * bool(downward), 1)
        )
        self.tile = ceil_div(self.shape[self.rows], down), width
        self.sizes = self.shape[self.rows], columns
        self.grid = *(self.shape[a] for a in self.outer), *map(ceil_div, self.sizes, self.tile)
        self.tiles = prod(self.grid)

    def _own(self, axes: Ints) -> Ints:
        """An array's axes in the schedule's shape."""
        return tuple(dict.fromkeys(a if a < self.leading else self.last for a in axes))

    def _widened(self, axes: Ints) -> Ints:
        """An array's shape as the kernel has it, on the problem's axes."""
        axes = (
            (*axes, *range(self.leading, len(self.p.shape)))
            if self.last in self._own(axes)
            else axes
        )
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.p.shape))

    def column_runs(self, result: Result) -> Ints | None:
        """The sizes that a sum's shares end in: summed, kept and summed. None if there are more."""
        axes = enumerate(self._widened(self.p.kept(result)))
        long = [(axis in result.summed, size) for axis, size in axes if size > 1]
        runs = [
            prod(size for _, size in run) for _, run in groupby([(False, 1), *long], itemgetter(0))
        ]
        return None if len(runs) > 4 else (*runs, 1, 1, 1)[1:4]

    def _shares(self, result: Result) -> tuple[Ints, list[int]]:
        """The shape of a sum's shares, and their axes with the summed ones first."""
        kept, shape = self._own(self.p.kept(result)), list(self.shape)
        # A tile sums its rows if it keeps its columns, and otherwise its columns.
        axis, tiles = (
            (self.rows, self.grid[-2]) if self.last in kept else (self.last, self.grid[-1])
        )
        shape[axis] = tiles
        return tuple(shape), [*(a for a in range(len(shape)) if a not in kept), *kept]

    @cached_property
    def cycles(self) -> float:
        p, formula, rows = self.p, self.p.formula, self.p.size // self.shape[-1]
        arrays = len(formula.operands) + len(formula.results)
        moved = sum(16 * prod(self._shares(result)[0]) for result in self.sums)
        moved += sum(
            2 * p.size * jnp.dtype(r.dtype).itemsize for r in formula.results if not r.summed
        )
        by_xla = 0
        for axes, dtype in formula.operands:
            cells = prod(self._widened(axes))
            is_widened = cells != prod(p.shape[axis] for axis in axes)
            moved += cells * jnp.dtype(dtype).itemsize * (1 + 4 * is_widened)
            by_xla += is_widened * rates.CALL_CYCLES
        tails = arrays * rates.LOOP_CYCLES * (self.shape[-1] % self.simd.lanes > 0)
        per_row = rates.LOOP_CYCLES * (1 + len(self.sums)) + tails
        per_row += self.vectors * (formula.cycles + arrays / rates.LOADS_PER_CYCLE)
        fixed = by_xla + self.tiles * rates.COPY_CYCLES
        return fixed + rows * per_row + moved / rates.STREAMED_BYTES_PER_CYCLE

    def _walk(self, strides: Sequence[int], steps: Ints) -> Ints:
        rows, columns = strides[self.rows], strides[self.last]
        return *(strides[axis] for axis in self.outer), rows * steps[0], columns * steps[1], rows

    def _additions(self, shared: Space, wide: Simd) -> tuple[Ints, np.ndarray]:
        """Where each sum's shares start, and the table of the tasks that add them."""
        starts, tasks, formula = [], [], self.p.formula
        for index, result in enumerate(formula.results):
            if not result.summed:
                continue
            cells, length = prod(self._shares(result)[0]), prod(self._widened(self.p.kept(result)))
            starts.append(shared.take(8 * cells + wide.width))
            count, runs = cells // length, self.column_runs(result) or ()
            step = ceil_div(max(TILE_CELLS, cells // rates.MANY_WORKERS), count)
            step = round_up(step, prod(runs) if prod(runs) > 1 else wide.lanes)
            head = result_buffer(index, len(formula.operands)), starts[-1], count, length
            tasks += [(*head, at, min(at + step, length), *runs) for at in range(0, length, step)]
        return tuple(starts), np.array(tasks).reshape(-1, 9)

    def program(self) -> Program:
        p, (formula, numbers) = self.p, spelled(self.p.formula, self.p.dtype)
        walks: dict[tuple[Ints, bool], Ints] = {}

        def access(axes: Ints, dtype: str, summing: Result | None = None) -> Access:
            key = (own := self._own(axes)), summing is not None
            if summing is None:
                walks[key] = self._walk(_strides(self.shape, own), self.tile)
            else:
                steps = (1, self.tile[1]) if self.last in own else (self.tile[0], 1)
                walks[key] = self._walk(_strides(*self._shares(summing)), steps)
            return Access(dtype, list(walks).index(key), self.last in own, key[1])

        operands = tuple(access(*operand) for operand in formula.operands)
        results = tuple(
            access(p.kept(r), r.dtype, r if r.summed else None) for r in formula.results
        )
        shared, wide = Space(), Simd(2 * self.cpu.vector_bytes, "float64")
        starts, additions = self._additions(shared, wide)
        tiles_per_task = max(1, max(TILE_CELLS, p.size // MAX_TASKS) * self.tiles // p.size)
        routine = Map(
            simd=self.simd,
            formula=Formula(formula.terms, (), tuple(Result(r.value) for r in formula.results)),
            operands=operands,
            results=results,
            has_tail=self.shape[-1] % self.simd.lanes > 0,
            sizes=self.sizes,
            tile=self.tile,
            grid=self.grid,
            tiles=self.tiles,
            tiles_per_task=tiles_per_task,
            walks=tuple(walks.values()),
            shares=starts,
        )
        tasks, adding = (
            ceil_div(self.tiles, tiles_per_task),
            AddShares(wide, p.dtype.name, additions),
        )
        stages = Stage(tasks, routine), Stage(len(additions), adding)
        workers = useful_workers(self.cycles, tasks, self.cpu.threads)
        return Program(stages, shared.size, 0, workers, numbers)

    def _as_read(self, operand: Operand, array: Array) -> Array:
        if array.size == prod(shape := self._widened(operand.axes)):
            return array
        own = [size if axis in operand.axes else 1 for axis, size in enumerate(shape)]
        return jnp.broadcast_to(array.reshape(own), shape)

    def __call__(self, results: Sequence[jax.ShapeDtypeStruct], *arrays: Array) -> list[Array]:
        """Arrays may have any shape that holds their cells in order."""
        formula, wide = self.p.formula, self.p.dtype
        pairs = zip(formula.results, results, strict=True)
        kinds = [kind.update(dtype=wide) if result.summed else kind for result, kind in pairs]
        values = self.program().run(kinds, list(map(self._as_read, formula.operands, arrays)))
        return [value.astype(kind.dtype) for value, kind in zip(values, results, strict=True)]
