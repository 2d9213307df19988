"""A map: elementwise work on arrays that may repeat along some axes, and sums of its values."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import OPERAND, Formula, Operand, Result, Term
from jconv._src.core.geometry import Ints


@dataclass(frozen=True)
class MapProblem:
    """The formula has no input but its operands, whose axes are in order. Each states its dtype."""

    shape: Ints
    formula: Formula
    dtype: np.dtype  # In which it computes.

    @classmethod
    def summing(cls, shape: Ints, dtype: np.dtype, axes: Ints) -> "MapProblem":
        operand, result = Operand(tuple(range(len(shape))), dtype.name), Result(1, axes, dtype.name)
        return cls(
            shape, Formula((Term(OPERAND),), (operand,), (result,)), accumulation_dtype(dtype)
        )

    @property
    def size(self) -> int:
        return prod(self.shape)

    def kept(self, result: Result) -> Ints:
        return tuple(axis for axis in range(len(self.shape)) if axis not in result.summed)

    def split(self, axis: int, inner: int) -> "MapProblem":
        """The same work, with one axis as two."""

        def moved(axes: Ints) -> Ints:
            return tuple(sorted({a + (a > axis) for a in axes} | {a + (a >= axis) for a in axes}))

        shape = *self.shape[:axis], self.shape[axis] // inner, inner, *self.shape[axis + 1 :]
        operands = tuple(o._replace(axes=moved(o.axes)) for o in self.formula.operands)
        results = tuple(r._replace(summed=moved(r.summed)) for r in self.formula.results)
        return MapProblem(
            shape, replace(self.formula, operands=operands, results=results), self.dtype
        )
