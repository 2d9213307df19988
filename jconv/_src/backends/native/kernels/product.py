"""The microkernel of every dense product: a block of sums, fed by scalars and vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jconv._src.backends.native.codegen.integers import IntegerVectors, vectors_for
from jconv._src.backends.native.codegen.ir import WORD, Operand, Pointer, Value, Variable, itemsize
from jconv._src.backends.native.codegen.long_sums import LongSums, SumBlocks
from jconv._src.backends.native.codegen.routine import Body, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd, Vectors
from jconv._src.backends.native.kernels.byte_matrices import ByteMatrices
from jconv._src.backends.native.kernels.epilogues import Cell, Ending, Finish, Finisher, values_of
from jconv._src.backends.native.kernels.prefetch import Prefetcher
from jconv._src.backends.native.kernels.tiles import Offsets
from jconv._src.core import rates
from jconv._src.core.geometry import ceil_div, round_up
from jconv._src.core.target import Cpu

MAX_ROWS = 8  # Each takes a general register.
MAX_VECTORS = 4


@dataclass(frozen=True)
class Block:
    """The sums that stay in registers."""

    rows: int
    vectors: int

    @classmethod
    def widest(cls, registers: int, vectors: int) -> "Block":
        return cls(min(MAX_ROWS, (registers - vectors - 1) // vectors & ~1), vectors)

    @classmethod
    def best(cls, cpu: Cpu, simd: Simd, columns: int) -> "Block":
        vectors = ceil_div(columns, simd.lanes)
        blocks = [
            cls.widest(simd.free_registers(cpu), count)
            for count in ((4, 3, 2, 1) if cpu.registers > 16 else (2, 3, 1))
        ]
        return min(blocks, key=lambda b: ceil_div(vectors, b.vectors) * b.step_cycles / b.rows)

    @property
    def spare_rows(self) -> int:
        """What a short block lacks. With two rows fewer, a low one would wait for its sums."""
        return 1 if self.rows < MAX_ROWS else 2

    @property
    def step_cycles(self) -> float:
        loads = self.rows + self.vectors + 1
        return max(
            self.rows * self.vectors / rates.FMA_PER_CYCLE,
            loads / rates.LOADS_PER_CYCLE,
            rates.FMA_LATENCY,
        )

    def cycles(self, rows: int, depth: float) -> float:
        least = ceil_div(rows, self.rows) * (self.rows - self.spare_rows)
        blocks = max(round_up(rows, self.spare_rows), least) / self.rows
        per_block = rates.BLOCK_CYCLES + self.rows * self.vectors + depth * self.step_cycles
        return rates.KERNEL_CYCLES + blocks * per_block


@dataclass(frozen=True)
class Pattern:
    """What is known of a product's terms, which spares it loads."""

    # The terms come in groups of so many: neighbours in the scalars, `step` apart in the vectors.
    group: Static[int]
    is_one_run: Static[bool]  # They are all like that, from (0, 0) on.
    step: int

    @staticmethod
    def best_group(simd: Simd) -> int:
        """ARM multiplies by each lane of one load. With 16-bit pairs, the products take longer."""
        return simd.lanes if simd.width == 16 and simd.pack != 2 else 1

    @classmethod
    def run(cls, simd: Simd, step: int) -> "Pattern":
        return cls(cls.best_group(simd), True, step)


NO_PATTERN = Pattern(1, False, 0)


@dataclass(frozen=True)
class Product(Routine):
    """sums[r + column] = the sum over (s, v) in `depth` of scalars[a + s] * vectors[v + column],

    for each (a, r) in `rows`. It reads whole blocks of columns from `vectors`.
    """

    simd: Static[Simd]
    block: Static[Block]
    finish: Static[Finish]
    sum_blocks: Static[SumBlocks | None]
    pattern: Pattern = NO_PATTERN

    def emit(
        self,
        f: Body,
        scalars: Pointer,
        vectors: Pointer,
        sums: Pointer,
        rows: Offsets,
        depth: Offsets,
        columns: Value,
        channel: Value,
        ending: Ending,
    ) -> None:
        v = vectors_for(f, self.simd)
        finisher = Finisher(v, self.finish, lanes_are_channels=True)
        scalars, vectors = scalars.to(self.simd.dtype), vectors.to(self.simd.dtype)
        sums = sums.to(self.finish.dtype)
        tall, width = self.block.rows, self.block.vectors * v.lanes
        # Blocks of two heights add up to all but the smallest numbers of rows.
        spare, short = self.block.spare_rows, tall - self.block.spare_rows
        even = round_up(rows.length, spare)
        in_tall_blocks = even - (round_up(even, tall) - even) // spare * short

        def block(column: Value, first: Value, height: int, start: np.ndarray) -> None:
            def row(r: Operand) -> list[Value]:
                return rows.row(f.minimum(first + r, rows.length - 1))

            def cell_at(index: Sequence[Operand], is_full: bool) -> Cell:
                r, n = index
                at = column + n * v.lanes
                count: Operand = f.where(first + r < rows.length, columns - at, 0)
                if is_full:
                    count = columns - at if n == self.block.vectors - 1 else None
                return Cell(sums + row(r)[1] + at, channel + at, count)

            for r in range(height):
                for at in range(0, width, LINE_BYTES // itemsize(sums.dtype)):
                    (sums + row(r)[1] + column + at).claim()
            starts = [scalars + row(r)[0] for r in range(height)]
            totals = self._multiply(v, starts, vectors + column, depth, start)
            finisher.write_block(totals, ending, column + width - v.lanes < columns, cell_at)

        for column in f.loop(0, columns, width):
            start = self._start(v, vectors + column, depth)
            for first in f.loop(0, in_tall_blocks, tall):
                block(column, first, tall, start)
            for first in f.loop(f.maximum(in_tall_blocks, 0), rows.length, short):
                block(column, first, short, start)

    def _start(self, v: Vectors, vectors: Pointer, depth: Table) -> np.ndarray:
        """Bytes are multiplied as they are, so their sums start without the zero point's share."""
        totals = v.sums(self.block.vectors)
        if isinstance(v, IntegerVectors) and self.simd.pack == 4:
            for _, offset in depth.rows():
                for n, total in enumerate(totals):
                    v.add_product(total, v.zero_point_bytes, v.read(vectors + offset + n * v.lanes))
            return np.array([0 - total.get() for total in totals])
        return values_of(totals)

    def _multiply(
        self, v: Vectors, starts: list[Pointer], vectors: Pointer, depth: Table, first: np.ndarray
    ) -> np.ndarray:
        totals = np.array([[Variable(value) for value in first] for _ in starts])
        f, prefetcher, pattern, group = v.f, Prefetcher(v.f), self.pattern, self.pattern.group

        def operands(index: Value) -> tuple[list[Pointer], Pointer]:
            one, other = (index, index * pattern.step) if pattern.is_one_run else depth.row(index)
            if group == 1:
                return [start + one for start in starts], vectors + other
            # Or LLVM gives each row an addition of its own.
            size = f.value(WORD, f'call i64 asm "", "=r,0"({one * self.simd.itemsize})')
            return [(start.to("int8") + size).to(start.dtype) for start in starts], vectors + other

        add = partial(self._add_group if group > 1 else self._add_term, v, totals)
        if has_matrices := group > 1 and ByteMatrices.suit(self.simd):
            matrices = ByteMatrices(v, len(starts), first, pattern.step)
            add = partial(matrices.add, group)
        # Each term fetches one line, which a shallow product outruns with what it writes.
        lines = len(starts) * (self.block.vectors * self.simd.width // LINE_BYTES + 1)
        prefetcher.fetch_about(lines - depth.length)
        fetching, grouped = prefetcher.left() & -group, depth.length & -group
        long_sums = LongSums(totals.flat, self.sum_blocks)
        for begin, end in long_sums.ranges(grouped):
            middle = f.clamp(fetching, begin, end)
            if self.sum_blocks:
                f.release_registers()  # Or the loop over blocks takes one from these two.
            for index in f.loop(begin, middle, group):
                prefetcher.fetch(group)
                add(*operands(index))
            prefetcher.close()
            for index in f.loop(middle, end, group):
                add(*operands(index))
            f.release_registers()
        if has_matrices:
            matrices.write_to(totals)
        for index in f.loop(grouped, depth.length) if group > 1 else ():
            self._add_term(v, totals, *operands(index))
        long_sums.close()
        return values_of(totals)

    def _add_term(
        self, v: Vectors, totals: np.ndarray, scalars: list[Pointer], vectors: Pointer
    ) -> None:
        loaded = [v.read(vectors + n * v.lanes) for n in range(self.block.vectors)]
        for at, line in zip(scalars, totals, strict=True):
            (scalar,), register = v.for_products(at, 1)
            for total, vector in zip(line, loaded, strict=True):
                v.add_product(total, scalar, vector)
            v.hold(register, *values_of(line))  # Or LLVM loads all scalars first, and spills.

    def _add_group(
        self, v: Vectors, totals: np.ndarray, scalars: list[Pointer], vectors: Pointer
    ) -> None:
        """The sums and each row's scalars leave two registers for the vectors."""
        rows = [v.for_products(at, self.pattern.group)[0] for at in scalars]
        for column, start in zip(
            zip(*rows, strict=True), vectors.walk(self.pattern.step), strict=False
        ):
            for first in range(0, self.block.vectors, 2):
                part = totals[:, first : first + 2]
                loaded = [v.read(start + n * v.lanes) for n in range(first, first + part.shape[1])]
                for scalar, line in zip(column, part, strict=True):
                    for total, vector in zip(line, loaded, strict=True):
                        v.add_product(total, scalar, vector)
                v.hold(*values_of(part).flat)
