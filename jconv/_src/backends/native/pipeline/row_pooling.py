"""Cut a pooling into tiles of the result's rows. Each step works on whole rows as they lie."""

from collections.abc import Iterator
from math import log2, prod
from typing import Self

from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.row_pooling import CHANNELS, TAPS, WINDOWS, RowPool
from jconv._src.backends.native.pipeline.search import Schedule, Step
from jconv._src.backends.native.runtime.program import Program, Space, Stage
from jconv._src.backends.native.steps.boxes import MAX_SHUFFLED_PITCH
from jconv._src.core import rates
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.core.pooling import CELLS_PER_BLOCK, PoolProblem, Span
from jconv._src.core.target import Cpu


class RowPoolSchedule(Schedule):
    @classmethod
    def wholes(cls, p: PoolProblem, cpu: Cpu) -> Iterator[Self]:
        """None for a gradient, or for windows of several lengths."""
        spans, channels = p.pooling.three_spans, prod(p.image_shape[p.pooling.axes.stop :])
        if p.op == "pool" and all(span.shares == 1 for span in spans):
            yield cls(p, cpu, spans, channels)
            if channels > 1 and len(p.pooling.spans) < 3:  # The channels may count as a width.
                yield cls(p, cpu, (*spans[1:], Span(channels, channels, (0, channels))), 1)

    def __init__(
        self, p: PoolProblem, cpu: Cpu, spans: tuple[Span, ...], channels: int, tile: Ints = ()
    ) -> None:
        self.p, self.spans, self.width, self.channels = p, spans, spans[2], channels
        self.simd = Simd(cpu.vector_bytes, accumulation_dtype(p.dtype).name)
        sizes = prod(p.windows_shape) // (self.width.count * self.channels), self.width.count
        super().__init__(cpu, sizes, (1, 1), tile or sizes)
        self.cells = self.width.stop(self.tile[1] - 1) - self.width.start(0)
        self.row_taps = prod(min(span.kernel, span.size) for span in self.spans[:2])
        # Chosen for whole rows, so that no tile changes the order of a sum.
        self.along = min(self._ways(), key=lambda way: self._across_cycles(way, sizes[1]))
        is_padded = any(max(span.padding) > 0 for span in self.spans)
        self.in_place = self.along == TAPS and self.row_taps == 1 and not is_padded

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.p, self.cpu, self.spans, self.channels, tile)

    def _ways(self) -> list[str]:
        stride, is_plane = self.width.stride, self.channels == 1
        ways = [WINDOWS] if stride == 1 or (is_plane and stride <= MAX_SHUFFLED_PITCH) else []
        return [*ways, TAPS if is_plane and self.width.dilation == 1 else CHANNELS]

    def _vectors(self, count: int) -> int:
        return ceil_div(count, self.simd.lanes)

    def _across_cycles(self, along: str, windows: int) -> float:
        taps, pitch = self.width.kernel, self.width.stride
        if along == TAPS:
            halving = 2 * rates.SHUFFLE_CYCLES * log2(self.simd.lanes)
            return windows * (rates.LOOP_CYCLES + self._vectors(taps) + halving)
        if along == WINDOWS:
            per_vector = rates.LOOP_CYCLES + taps * pitch * rates.SHUFFLE_CYCLES
            return self._vectors(windows * self.channels) * per_vector
        return windows * self._vectors(self.channels) * (rates.LOOP_CYCLES + 2 * taps)

    def steps(self) -> list[Step]:
        rows, line = self.sizes[0] * self.grid[1], self.cells * self.channels
        results, itemsize = self.tile[1] * self.channels, self.p.dtype.itemsize
        new_rows = min(self.row_taps, prod(span.size / span.count for span in self.spans[:2]))
        jumps = rates.RUN_START_BYTES * (self.grid[1] > 1)
        reading = new_rows * (line * itemsize + jumps) / rates.BYTES_PER_CYCLE
        combining = self.row_taps * (
            2 * rates.LOOP_CYCLES + self._vectors(line) * (not self.in_place)
        )
        writing = 2 * rates.KERNEL_CYCLES + results * itemsize / rates.BYTES_PER_CYCLE
        return [
            Step("combine rows", (self.row_taps, line), rows * (reading + combining)),
            Step(
                f"along {self.along}", (line,), rows * self._across_cycles(self.along, self.tile[1])
            ),
            Step("store", (results,), rows * writing),
        ]

    def _blocks(self, terms: int) -> SumBlocks | None:
        """The two steps share the error of one block."""
        return SumBlocks.of(terms * self.p.pooling.is_long_sum, self.simd, CELLS_PER_BLOCK // 2)

    def _scratch_sizes(self) -> list[int]:
        """A vector may be read, or stored, from the last cell of each."""
        counts = self.cells * (not self.in_place), self.tile[1], self.tile[1]
        slack = (1 + MAX_SHUFFLED_PITCH) * self.simd.lanes
        sizes = [(count * self.channels + slack) * self.simd.itemsize for count in counts]
        return [*sizes, 2 * sizes[0] * bool(self._blocks(self.row_taps))]

    @property
    def private_bytes(self) -> int:
        return sum(self._scratch_sizes())

    @property
    def cached_bytes(self) -> int:
        return 4 * self.private_bytes  # It should leave most of the cache to the image's rows.

    def program(self) -> Program:
        private, pooling = Space(), self.p.pooling
        routine = RowPool(
            simd=self.simd,
            dtype=self.p.dtype.name,
            reduction="max" if pooling.is_max else pooling.reduction,
            along=self.along,
            pitch=self.width.stride if self.along == WINDOWS else 1,
            in_place=self.in_place,
            row_blocks=self._blocks(self.row_taps),
            tap_blocks=self._blocks(self.width.kernel),
            spans=self.spans,
            taps=self.width.kernel,
            channels=self.channels,
            rows=self.sizes[0],
            tile=self.tile,
            column_tiles=self.grid[1],
            scratch=tuple(map(private.take, self._scratch_sizes())),
        )
        return Program([Stage(self.tasks, routine)], 0, private.size, self.workers)
