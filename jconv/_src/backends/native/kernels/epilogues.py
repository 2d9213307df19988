"""Finish sums while they are in registers, and write them out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.elementwise import on_vectors
from jconv._src.backends.native.codegen.integers import requantize
from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, Variable, itemsize
from jconv._src.backends.native.codegen.routine import EXTRAS, NUMBERS, RESULT
from jconv._src.backends.native.codegen.vectors import Lanes, Vectors
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import round_up
from jconv._src.core.requantization import Requantization

MAX_UNROLLED_CYCLES = 8
TOGETHER = 4  # The vectors that go through a longer formula at once.


class Ending(NamedTuple):
    """A long sum is made in several passes. Each field is 0 or 1."""

    is_first: Value  # Later passes add to what is there.
    is_last: Value


class Finish(NamedTuple):
    """What becomes of finished sums. Only a dtype that is the sums' own can take several passes."""

    epilogue: Formula | Requantization
    dtype: str


class Cell(NamedTuple):
    """Where one vector of sums belongs."""

    pointer: Pointer
    channel: Operand  # Of its first lane.
    count: Operand  # Of the lanes that exist; None for all.
    pitch: Operand = 1


def _is_long(epilogue: Formula | Requantization) -> bool:
    """Whether its code is too long to repeat for every register of a block."""
    if isinstance(epilogue, Requantization):
        return epilogue.leaks or epilogue.rounding != "onnx"
    return epilogue.cycles > MAX_UNROLLED_CYCLES


class Finisher:
    def __init__(self, v: Vectors, finish: Finish, lanes_are_channels: bool) -> None:
        self.v, self.lanes_are_channels = v, lanes_are_channels
        self.epilogue, self.is_final = finish.epilogue, finish.dtype != v.simd.dtype
        # Found now: after a store, LLVM would have to look them up again.
        self.result = v.f.buffer(RESULT).as_word()
        self.numbers = v.f.buffer(NUMBERS, "int64")
        self.operands = [
            (len(operand.axes) > 1, v.f.buffer(EXTRAS + n, operand.dtype or v.simd.dtype))
            for n, operand in enumerate(self.epilogue.operands)
        ]

    def _read(self, pointer: Pointer, count: Operand, pitch: Operand = 1) -> Value:
        return self.v.read(pointer, None if count is None else Lanes(0, count), pitch)

    def _operands(self, cell: Cell) -> list[Value]:
        """If one is read per cell, the cell lies in the result."""

        def operand(is_per_cell: bool, start: Pointer) -> Value:
            if is_per_cell:
                index = (cell.pointer.as_word() - self.result) // itemsize(cell.pointer.dtype)
                return self._read(start + index, cell.count, cell.pitch)
            at = start + cell.channel
            return self._read(at, cell.count) if self.lanes_are_channels else self.v.broadcast(at)

        unread = 2 * isinstance(self.epilogue, Requantization)
        return [operand(*read) for read in self.operands[unread:]]

    def _apply(self, sums: Value, *operands: Value) -> Value:
        """To vectors of any length."""
        if isinstance(self.epilogue, Requantization):
            return requantize(self.epilogue, sums, list(operands))
        stored = ((self.numbers + n).to(self.v.simd.dtype) for n in itertools.count())
        numbers = (pointer.load().splat(sums.type.lanes) for pointer in stored)
        constant = partial(self.v.f.literal, sums.type)
        return self.epilogue.run(sums, operands, constant, on_vectors, numbers)[0]

    def finish(self, sums: Value, cell: Cell) -> Value:
        return self._apply(sums, *self._operands(cell))

    def _totals(
        self, values: Sequence[Value], cells: Sequence[Cell], ending: Ending
    ) -> list[Variable]:
        totals = list(map(Variable, values))
        if not self.is_final:
            with self.v.f.when(ending.is_first.equals(0)):
                for total, cell in zip(totals, cells, strict=True):
                    total.set(total.get() + self._read(cell.pointer, cell.count))
        return totals

    def _write(self, values: Sequence[Value], cells: Sequence[Cell], ending: Ending) -> None:
        """All is read before anything is written, so a cell may appear twice."""
        pairs = list(zip(self._totals(values, cells, ending), cells, strict=True))
        with self.v.f.when(self.is_final or ending.is_last > 0):
            for total, cell in pairs:
                total.set(self.finish(total.get(), cell))
        for total, cell in pairs:
            self.v.write(cell.pointer, total.get(), cell.count)

    def write_block(
        self,
        values: np.ndarray,
        ending: Ending,
        is_full: Operand,
        cell_at: Callable[[Sequence[Operand], bool], Cell],
    ) -> None:
        """Write an array of vectors, each to `cell_at(index, is_full)`.

        In a block that is not full, a cell may have no lanes.
        """
        f, lanes = self.v.f, self.v.lanes

        def spill() -> Pointer:
            spilled = f.array(self.v.simd.dtype, round_up(values.size, TOGETHER) * lanes)
            for n, value in enumerate(values.flat):
                (spilled + n * lanes).store(value)
            return spilled

        def full_cells() -> list[Cell]:
            return [cell_at(index, True) for index in np.ndindex(values.shape)]

        def each_cell() -> Iterator[tuple[Value, Cell]]:
            at = f.variable(0)
            for index in f.loops(values.shape):
                cell = cell_at(index, False)
                with f.when(cell.count > 0):
                    yield at.get(), cell
                at.set(at.get() + lanes)

        def in_a_loop() -> None:
            spilled = spill()
            for at, cell in each_cell():
                self._write([(spilled + at).load(lanes)], [cell], ending)

        def for_all(action: Callable[[Operand, Cell], object]) -> None:
            f.choose(
                is_full,
                lambda: [action(n * lanes, cell) for n, cell in enumerate(full_cells())],
                lambda: [action(at, cell) for at, cell in each_cell()],
            )

        if not _is_long(self.epilogue):
            f.choose(
                is_full, lambda: self._write(list(values.flat), full_cells(), ending), in_a_loop
            )
        elif isinstance(self.epilogue, Requantization):
            in_a_loop()
        else:
            self._finish_together(spill(), values.size, ending, for_all)

    def _finish_together(
        self, spilled: Pointer, count: int, ending: Ending, for_all: Callable[..., None]
    ) -> None:
        """A long formula is one chain of latencies. It runs on copies, with no addressing."""
        f, v = self.v.f, self.v
        arrays = [
            spilled,
            *(f.array(v.simd.dtype, round_up(count, TOGETHER) * v.lanes) for _ in self.operands),
        ]

        def gather(at: Operand, cell: Cell) -> None:
            (total,) = self._totals([v.read(spilled + at)], [cell], ending)
            for array, value in zip(arrays, (total.get(), *self._operands(cell)), strict=True):
                (array + at).store(value)

        for_all(gather)
        with f.when(self.is_final or ending.is_last > 0):
            for at in f.loop(0, count * v.lanes, TOGETHER * v.lanes):
                wide = [(array + at).load(TOGETHER * v.lanes) for array in arrays]
                (spilled + at).store(self._apply(*wide))
        for_all(lambda at, cell: v.write(cell.pointer, v.read(spilled + at), cell.count))


values_of: Any = np.vectorize(Variable.get, otypes=[object])
