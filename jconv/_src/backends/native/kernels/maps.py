"""Run a formula on tiles of rows and columns, store some of its values, and sum others.

A sum is taken in short blocks, whose totals are added in float64. Each tile leaves its share of a
sum in scratch, and a second stage adds those shares in a fixed order.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jconv._src.backends.native.codegen.elementwise import on_vectors
from jconv._src.backends.native.codegen.ir import (
    Operand,
    Pointer,
    Type,
    Value,
    Variable,
    dot,
    unravel,
)
from jconv._src.backends.native.codegen.routine import (
    FIRST,
    NUMBERS,
    RESULT,
    SCRATCH,
    Array2D,
    Body,
    Routine,
    Static,
)
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors
from jconv._src.core.formula import NUMBER, Formula
from jconv._src.core.geometry import Ints

BLOCK = 32  # The terms that are added in the formula's own dtype.
MAX_SUMMED_COLUMNS = 1024  # Of a tile that sums its rows.


class Access(NamedTuple):
    """How the kernel reaches an operand or a result."""

    dtype: str
    walk: int  # Which of the strides are its own.
    along_columns: bool  # If not, it has one value for a whole row.
    is_sum: bool = False


def result_buffer(index: int, operands: int) -> int:
    return FIRST + operands + index - 1 if index else RESULT


def _read(v: Vectors, at: Pointer, count: Operand, is_bool: bool) -> Value:
    value = v.read(at, None if count is None else Lanes(0, count))
    return value > 0 if is_bool else value


@dataclass(frozen=True)
class Map(Routine):
    simd: Static[Simd]
    formula: Static[Formula]  # Only its terms, and its results' values.
    operands: Static[tuple[Access, ...]]
    results: Static[tuple[Access, ...]]
    has_tail: Static[bool]  # Whether a row ends in part of a vector.
    sizes: Ints  # The rows and the columns.
    tile: Ints
    grid: Ints  # The outer axes, then the tiles of rows and of columns.
    tiles: int
    tiles_per_task: int
    walks: tuple[Ints, ...]  # Strides for each axis of the grid, and then from row to row.
    shares: Ints  # Where each sum's start in scratch.

    def emit(self, f: Body, task: Value) -> None:
        first = task * self.tiles_per_task
        for number in f.loop(first, f.minimum(first + self.tiles_per_task, self.tiles)):
            _Tile(self, f, unravel(number, self.grid)).run()


class _Tile:
    def __init__(self, routine: Map, f: Body, index: list[Value]) -> None:
        self.routine, self.f, self.v = routine, f, Vectors(f, routine.simd)
        self.rows, self.columns = (
            f.minimum(tile, size - at * tile)
            for size, tile, at in zip(routine.sizes, routine.tile, index[-2:], strict=True)
        )
        corners, shares = [dot(index, walk[:-1]) for walk in routine.walks], iter(routine.shares)
        count, dtype = len(routine.operands), routine.simd.dtype

        def start(access: Access, buffer: int) -> Pointer:
            if access.is_sum:
                return (f.buffer(SCRATCH) + next(shares)).to("float64") + corners[access.walk]
            stored = {"bool": "int8", "int32": "float32"}.get(access.dtype, access.dtype)
            return f.buffer(buffer, stored) + corners[access.walk]

        self.sources = [start(a, FIRST + n) for n, a in enumerate(routine.operands)]
        self.targets = [start(a, result_buffer(n, count)) for n, a in enumerate(routine.results)]
        numbers = [term for term in routine.formula.terms if term.op == NUMBER]
        self.numbers = [
            self.v.broadcast((f.buffer(NUMBERS, "int64") + n).to(dtype))
            for n, _ in enumerate(numbers)
        ]
        sums = [n for n, access in enumerate(routine.results) if access.is_sum]
        self.of_rows = [n for n in sums if not routine.results[n].along_columns]
        self.of_columns = {
            n: f.array(dtype, MAX_SUMMED_COLUMNS) for n in sums if n not in self.of_rows
        }

    def run(self) -> None:
        f, wide = self.f, Vectors(self.f, Simd(8 * self.v.lanes, "float64"))
        for n in self.of_columns:
            self.targets[n].clear(self.columns)
        for first in f.loop(0, self.rows, BLOCK):
            for block in self.of_columns.values():
                for column in f.loop(0, self.columns, wide.lanes):
                    (block + column).store(self.v.constant(0))
            for row in f.loop(first, f.minimum(first + BLOCK, self.rows)):
                self._row(row)
            for n, block in self.of_columns.items():
                self._add_block(wide, block, self.targets[n])

    def _add_block(self, wide: Vectors, block: Pointer, share: Pointer) -> None:
        whole = self.columns - self.columns % wide.lanes
        for at in self.f.loop(0, whole, wide.lanes):
            (share + at).store(wide.read(share + at) + wide.read(block + at))
        for at in self.f.loop(whole, self.columns) if self.routine.has_tail else ():
            share[at] = share[at] + block[at].cast("fpext", "double")

    def _row(self, row: Value) -> None:
        f, v, routine = self.f, self.v, self.routine
        steps = [row * walk[-1] for walk in routine.walks]
        sources: list[Pointer | Value] = []
        for access, start in zip(routine.operands, self.sources, strict=True):
            at = start + steps[access.walk]
            if access.along_columns:
                sources.append(at)
            else:
                value = v.widen(at.load(1), at.dtype).shuffle([0] * v.lanes)
                sources.append(value > 0 if access.dtype == "bool" else value)
        targets = [
            self.of_columns.get(n) or start + steps[access.walk]
            for n, (access, start) in enumerate(zip(routine.results, self.targets, strict=True))
        ]
        totals = {n: Variable(f.literal(Type("double"), 0)) for n in self.of_rows}
        span = BLOCK * v.lanes
        for first in f.loop(0, self.columns, span) if totals else [0]:
            end = f.minimum(first + span, self.columns) if totals else self.columns
            whole = end - end % v.lanes if routine.has_tail else end
            blocks = {n: Variable(v.constant(0)) for n in totals}
            for column in f.loop(first, whole, v.lanes):
                self._vector(sources, targets, blocks, column, None)
            if routine.has_tail:
                with f.when(whole < end):
                    self._vector(sources, targets, blocks, whole, end - whole)
            for n, total in totals.items():
                total.set(total.get() + v.total(blocks[n].get()).cast("fpext", "double"))
        for n, total in totals.items():
            targets[n].store(total.get())

    def _vector(
        self,
        sources: list[Pointer | Value],
        targets: list[Pointer],
        blocks: dict[int, Variable],
        column: Value,
        count: Operand,
    ) -> None:
        f, v, routine = self.f, self.v, self.routine
        operands = [
            _read(v, at + column, count, access.dtype == "bool") if isinstance(at, Pointer) else at
            for access, at in zip(routine.operands, sources, strict=True)
        ]
        values = routine.formula.run(v.constant(0), operands, v.constant, on_vectors, self.numbers)
        for n, (value, start) in enumerate(zip(values, targets, strict=True)):
            at = start + column
            if n in blocks:
                is_there = None if count is None else v.mask(Lanes(0, count), v.lanes)
                blocks[n].set(
                    blocks[n].get() + (value if count is None else f.where(is_there, value, 0))
                )
            elif n in self.of_columns:
                at.store(v.read(at) + value)
            else:
                v.write(at, value, count)


@dataclass(frozen=True)
class AddShares(Routine):
    """A task adds up a range of cells in all shares of one sum.

    Where the sum also runs along some of the columns, it goes on to add those.
    """

    simd: Static[Simd]  # Of float64.
    dtype: Static[str]
    # The result; its shares' start in scratch, count and length; the range; and the three sizes
    # of the cells that are left: summed, kept, and summed.
    tasks: Array2D

    def emit(self, f: Body, task: Value) -> None:
        buffer, offset, count, length, first, end, before, kept, after = self.tasks.row(task)
        v, result = Vectors(f, self.simd), f.buffer(buffer, self.dtype)
        shares, repeats = (f.buffer(SCRATCH) + offset).to("float64"), before * after
        for cell in f.loop(first, end, v.lanes):
            total = Variable(v.constant(0))
            for share in f.loop(0, count):  # Scratch has room for a vector past its last cell.
                total.set(total.get() + v.read(shares + share * length + cell))
            for is_its_place, start in [(repeats < 2, result), (repeats > 1, shares)]:
                with f.when(is_its_place):
                    v.write(start + cell, total.get(), end - cell)
        with f.when(repeats > 1):
            for start in f.loop(first, end, repeats * kept):
                made = result + start // repeats
                for n in f.loop(0, kept):
                    total = Variable(f.literal(Type("double"), 0))
                    for i, j in f.loops((before, after)):
                        total.set(total.get() + shares[start + (i * kept + n) * after + j])
                    made[n] = total.get().cast("fptrunc", made.element)
