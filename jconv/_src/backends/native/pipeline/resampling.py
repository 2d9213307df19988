"""Cut a resampling into tiles of its result, and order its passes."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.product import MAX_VECTORS
from jconv._src.backends.native.kernels.resampling import (
    LAST,
    AcrossLines,
    AlongRuns,
    Resample,
    Strides,
)
from jconv._src.backends.native.pipeline.search import Schedule, Step
from jconv._src.backends.native.runtime.program import Program, Space, Stage
from jconv._src.core import rates
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Ints, ceil_div, with_item
from jconv._src.core.resampling import MAX_AXES, ResampleProblem, Taps
from jconv._src.core.target import Cpu

LONG_RUN = 256  # So many inner elements count as an axis, which tiles may cut.


class _Pass(NamedTuple):
    axis: int
    source: Ints  # The shapes of a tile before and after it.
    target: Ints


def _strides(shape: Ints, inner: int) -> Ints:
    return tuple(prod(shape[axis + 1 :]) * inner for axis in range(len(shape)))


def _reads(taps: Taps | None, size: int, tile: int) -> np.ndarray:
    """The rows of `Resample.reads`."""
    firsts = np.arange(0, size, tile)
    if taps is None:
        return np.stack([firsts, np.minimum(tile, size - firsts)], 1)
    stops = np.maximum.reduceat(taps.starts + taps.lengths, firsts)
    starts = np.minimum.reduceat(np.where(taps.lengths > 0, taps.starts, taps.size), firsts)
    return np.stack([np.minimum(starts, stops), np.maximum(0, stops - starts)], 1)


def _words(values: np.ndarray) -> np.ndarray:
    padding = b"\0" * (8 - values.nbytes % 8)
    return np.frombuffer(values.tobytes() + padding, np.int64)[:, None]


class ResampleSchedule(Schedule):
    def __init__(self, p: ResampleProblem, cpu: Cpu, tile: Ints = ()) -> None:
        self.p, self.simd = p, Simd(cpu.vector_bytes, p.sum_dtype.name)
        start, stop = p.resampling.axes.start, p.resampling.axes.stop
        outer, self.inner = prod(p.source_shape[:start]), prod(p.source_shape[stop:])
        axes = [(p.source_shape[axis], p.resampling.taps.get(axis)) for axis in p.resampling.axes]
        if self.inner >= LONG_RUN and len(axes) < MAX_AXES:
            axes, self.inner = [*axes, (self.inner, None)], 1
        axes = [(outer, None), *[(1, None)] * (MAX_AXES - len(axes)), *axes]
        self.source_sizes, self.taps = zip(*axes, strict=True)
        sizes = tuple(size if taps is None else taps.count for size, taps in axes)
        lanes = self.simd.lanes
        super().__init__(cpu, sizes, (1, 1, 1, ceil_div(lanes, self.inner)), tile or sizes)
        self.reads = list(map(_reads, self.taps, sizes, self.tile))
        changed = tuple(axis for axis, taps in enumerate(self.taps) if taps)
        only_copies = all(self.taps[axis].copies for axis in changed)
        self.picked = (
            changed[:-1] if only_copies and (changed[-1] < LAST or self.inner >= lanes) else ()
        )
        # Chosen for the whole array, so that no tile changes the order of a sum.
        orders = itertools.permutations(changed[len(self.picked) :])
        self.order = min(
            orders,
            key=lambda order: sum(map(self._cycles, _passes(order, self.source_sizes, sizes))),
        )
        reads = enumerate(self.reads)
        cells = tuple(
            self.tile[n] if n in self.picked else int(rows[:, 1].max()) for n, rows in reads
        )
        self.passes = list(_passes(self.order, cells, self.tile))

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.p, self.cpu, tile)

    def _transposes(self, step: _Pass) -> bool:
        return step.axis == LAST and self.inner < self.simd.lanes

    def _run(self, step: _Pass) -> int:
        """The elements that vectors run along."""
        if self._transposes(step):
            return prod(step.target[:LAST])
        return self.inner * (1 if step.axis == LAST else step.target[LAST])

    def _vectors(self, step: _Pass) -> int:
        count = max(1, ceil_div(self._run(step), self.simd.lanes))
        return ceil_div(count, ceil_div(count, MAX_VECTORS))

    def _cycles(self, step: _Pass) -> float:
        taps, lanes, run = self.taps[step.axis], self.simd.lanes, max(1, self._run(step))
        vectors, made = self._vectors(step), prod(step.target) * self.inner
        blocks = made / run * ceil_div(run, vectors * lanes)
        per_tap = 1 + vectors / rates.LOADS_PER_CYCLE
        per_block = rates.LOOP_CYCLES + vectors + len(taps.weights) / taps.count * per_tap
        moved = (prod(step.source) * self.inner + made) / lanes * self._transposes(step)
        return rates.COPY_CYCLES + blocks * per_block + moved * 2 * rates.SHUFFLE_CYCLES

    def _memory_cycles(self, box: Ints, sizes: Ints, dtype: np.dtype) -> float:
        cut = max((axis for axis in range(len(box)) if box[axis] < sizes[axis]), default=0)
        size = prod(box) * self.inner * dtype.itemsize + prod(box[:cut]) * rates.RUN_START_BYTES
        return self.tasks * size / rates.BYTES_PER_CYCLE

    def steps(self) -> list[Step]:
        p, cells = self.p, self.passes[0].source
        names = {False: "along runs", True: "across lines"}
        return [
            Step(
                "read input", cells, self._memory_cycles(cells, self.source_sizes, p.source_dtype)
            ),
            *(
                Step(names[self._transposes(step)], step.target, self.tasks * self._cycles(step))
                for step in self.passes
            ),
            Step("store", self.tile, self._memory_cycles(self.tile, self.sizes, p.dtype)),
        ]

    def _transposing_bytes(self, step: _Pass) -> list[int]:
        if not self._transposes(step):
            return []
        lengths = (box[LAST] * self.inner + self.simd.lanes for box in (step.source, step.target))
        return [24 * self._run(step), *(n * self._vectors(step) * self.simd.width for n in lengths)]

    @cached_property
    def _between_bytes(self) -> list[int]:
        return [prod(step.target) * self.inner * self.simd.itemsize for step in self.passes[:-1]]

    @property
    def private_bytes(self) -> int:
        return sum(self._between_bytes) + sum(sum(self._transposing_bytes(s)) for s in self.passes)

    @property
    def cached_bytes(self) -> int:
        return 2 * self.private_bytes  # The source and the result pass through the cache too.

    @property
    def lanes_are_channels(self) -> bool:
        return self.p.channel_axis == len(self.p.source_shape) - 1

    @property
    def channel_operand_length(self) -> int:
        """It is repeated until it fills a row of the result, or has one value for each row."""
        return self.sizes[LAST] * self.inner if self.lanes_are_channels else self.sizes[0]

    @property
    def _channel_strides(self) -> Ints:
        return (0, 0, 0, self.inner) if self.lanes_are_channels else (1, 0, 0, 0)

    def _routine(self, step: _Pass, private: Space) -> AlongRuns | AcrossLines:
        p, simd, taps = self.p, self.simd, self.taps[step.axis]
        is_first, is_last = step is self.passes[0], step is self.passes[-1]

        def split(strides: Ints) -> Strides:
            return Strides(strides[:LAST], strides[step.axis])

        results = np.stack([np.append(taps.starts, 0), np.append(0, taps.ends)], 1)
        fields: dict[str, Any] = {
            "simd": simd,
            "source_dtype": p.source_dtype.name if is_first else simd.dtype,
            "finish": Finish(p.epilogue, p.dtype.name) if is_last else Finish(IDENTITY, simd.dtype),
            "lanes_are_channels": is_last and bool(p.epilogue) and self.lanes_are_channels,
            "vectors": self._vectors(step),
            "copies": taps.copies,
            "sum_blocks": SumBlocks.of(taps.longest, simd),
            "results": _words(results.astype(np.int32)),
            "weights": _words(taps.weights.astype(simd.dtype)),
            "source": split(_strides(self.source_sizes if is_first else step.source, self.inner)),
            "target": split(_strides(self.sizes if is_last else step.target, self.inner)),
            "channel": split(self._channel_strides),
        }
        if scratch := self._transposing_bytes(step):
            return AcrossLines(**fields, scratch=tuple(map(private.take, scratch)))
        return AlongRuns(**fields)

    def program(self) -> Program:
        p, private = self.p, Space()
        routine = Resample(
            axes=self.order,
            passes=tuple(self._routine(step, private) for step in self.passes),
            picked=self.picked,
            picks=tuple(self.taps[axis].starts[:, None] for axis in self.picked),
            reads=tuple(self.reads[1:]),
            sizes=self.sizes,
            inner=self.inner,
            tile=self.tile,
            grid=self.grid,
            source_bytes=_strides(self.source_sizes, self.inner * p.source_dtype.itemsize),
            result_bytes=_strides(self.sizes, self.inner * p.dtype.itemsize),
            channel_strides=self._channel_strides,
            scratch=tuple(map(private.take, self._between_bytes)),
        )
        return Program([Stage(self.tasks, routine)], 0, private.size, self.workers)


def _passes(order: Sequence[int], box: Ints, result: Ints) -> Iterator[_Pass]:
    for axis in order:
        yield _Pass(axis, box, box := with_item(box, axis, result[axis]))
