"""Finish sums while they are in registers, and write them out."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.elementwise import TRANSCENDENTAL, on_vectors
from jconv._src.backends.native.codegen.integers import requantize
from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, Variable, itemsize
from jconv._src.backends.native.codegen.routine import EXTRAS, NUMBERS, RESULT
from jconv._src.backends.native.codegen.vectors import Lanes, Vectors
from jconv._src.core.formula import Formula
from jconv._src.core.requantization import Requantization

MAX_UNROLLED_TERMS = 8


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
    ops = [term.op for term in epilogue.terms if term.inputs]
    return len(ops) > MAX_UNROLLED_TERMS or any(op in TRANSCENDENTAL for op in ops)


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

    def finish(self, sums: Value, cell: Cell) -> Value:
        """If an operand is read per cell, the cell lies in the result."""

        def operand(is_per_cell: bool, start: Pointer) -> Value:
            if is_per_cell:
                index = (cell.pointer.as_word() - self.result) // itemsize(cell.pointer.dtype)
                return self._read(start + index, cell.count, cell.pitch)
            at = start + cell.channel
            return self._read(at, cell.count) if self.lanes_are_channels else self.v.broadcast(at)

        if isinstance(self.epilogue, Requantization):
            return requantize(self.epilogue, sums, [operand(*read) for read in self.operands[2:]])
        operands = [operand(*read) for read in self.operands]
        numbers = (
            self.v.broadcast((self.numbers + n).to(self.v.simd.dtype)) for n in itertools.count()
        )
        return self.epilogue.run(sums, operands, self.v.constant, on_vectors, numbers)[0]

    def _write(self, values: Sequence[Value], cells: Sequence[Cell], ending: Ending) -> None:
        """All is read before anything is written, so a cell may appear twice."""
        pairs = [(Variable(value), cell) for value, cell in zip(values, cells, strict=True)]
        if not self.is_final:
            with self.v.f.when(ending.is_first.equals(0)):
                for total, cell in pairs:
                    total.set(total.get() + self._read(cell.pointer, cell.count))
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

        def unrolled() -> None:
            cells = [cell_at(index, True) for index in np.ndindex(values.shape)]
            self._write(list(values.flat), cells, ending)

        def in_a_loop() -> None:
            spilled, at = f.array(self.v.simd.dtype, values.size * lanes), f.variable(0)
            for n, value in enumerate(values.flat):
                (spilled + n * lanes).store(value)
            for index in f.loops(values.shape):
                cell = cell_at(index, False)
                with f.when(cell.count > 0):
                    self._write([(spilled + at.get()).load(lanes)], [cell], ending)
                at.set(at.get() + lanes)

        if _is_long(self.epilogue):
            in_a_loop()
        else:
            f.choose(is_full, unrolled, in_a_loop)


values_of: Any = np.vectorize(Variable.get, otypes=[object])
