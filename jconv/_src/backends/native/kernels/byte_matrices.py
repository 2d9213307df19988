"""A product's sums as ARM's smmla keeps them: two rows by two columns in each register."""

from collections.abc import Sequence

import numpy as np

from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, Variable
from jconv._src.backends.native.codegen.vectors import Simd, Vectors


class ByteMatrices:
    """Takes two terms at a time, in the layouts that sdot reads."""

    @staticmethod
    def suit(simd: Simd) -> bool:
        return (simd.width, simd.pack) == (16, 4) and machine.current().has("i8mm")

    def __init__(self, v: Vectors, rows: int, first: np.ndarray, step: Operand) -> None:
        """Each row's sums start from `first`. From term to term, the vectors move by `step`."""
        self.v, self.step = v, step
        halves = [value.shuffle([n, n + 1] * 2) for value in first for n in (0, 2)]
        self.sums = [list(map(Variable, halves)) for _ in range(0, rows, 2)]

    def add(self, count: int, scalars: Sequence[Pointer], vectors: Pointer) -> None:
        """An even count of terms, which are neighbours in each row. An odd row is taken twice."""
        pairs = list(zip(scalars[::2], [*scalars[1::2], scalars[-1]], strict=False))
        starts = vectors.walk(self.step)
        for n in range(0, count, 2):
            rows = [(a + n).load(2).shuffle(range(4), (b + n).load(2)) for a, b in pairs]
            self._add_two(rows, next(starts), next(starts))

    def _add_two(self, rows: Sequence[Value], one: Pointer, other: Pointer) -> None:
        v, name = self.v, "llvm.aarch64.neon.smmla.v4i32.v16i8"
        for half in range(0, len(self.sums[0]), 2):
            a, b = v.read(one + 2 * half), v.read(other + 2 * half)
            for n in range(2):
                columns = a.shuffle([2 * n, 2 * n + 4, 2 * n + 1, 2 * n + 5], b).view("i8")
                totals = [line[half + n] for line in self.sums]
                for total, data in zip(totals, rows, strict=True):
                    total.set(v.f.call(total.type, name, total.get(), data.view("i8"), columns))
                v.hold(*map(Variable.get, totals))

    def write_to(self, totals: np.ndarray) -> None:
        for (row, n), total in np.ndenumerate(totals):
            left, right = map(Variable.get, self.sums[row // 2][2 * n : 2 * n + 2])
            total.set(left.shuffle([2 * (row % 2) + lane for lane in (0, 1, 4, 5)], right))
