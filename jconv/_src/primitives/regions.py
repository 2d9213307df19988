"""A region of a finished program: steps that run together, tile by tile.

The compiler makes regions after differentiation, so they need no derivative and no batching rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jconv._src import compat
from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import Formula, Result
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.core.pooling import Pooling, PoolProblem, Span
from jconv._src.core.problem import Op
from jconv._src.core.target import Target
from jconv._src.options import Options
from jconv._src.planning.choice import choose_row_sums
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import ConvCall, run
from jconv._src.primitives.linear_op import PREFIX, result_type
from jconv._src.primitives.sampling import SamplingCall

REGION = PREFIX + "region"
ROWS_PER_SUM = 64


class Product(NamedTuple):
    """A step that sums the products of two operands."""

    op: Op
    call: ConvCall


@dataclass(frozen=True)
class Region:
    """Each step reads the one before it and operands of its own. The last makes the results."""

    steps: tuple[Product | SamplingCall | Formula, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    options: Options

    @classmethod
    def summing(cls, array: Any, axes: Ints, options: Options) -> "Region":
        shape = tuple(size for axis, size in enumerate(array.shape) if axis not in axes)
        formula = Formula(results=(Result(0, axes),))
        return cls((formula,), (jax.ShapeDtypeStruct(shape, array.dtype),), options)

    def __call__(self, *arrays: Array) -> list[Array]:
        return _primitive.bind(*compat.vary_alike(arrays), call=self)

    def as_layer(self) -> Product | None:
        """The product with the formula as its epilogue, if these are all the steps."""
        match self.steps:
            case (Product(op, call), Formula(results=(Result(summed=()),)) as formula):
                return Product(op, replace(call, epilogue=formula, dtype=self.results[0].dtype))
        return None

    def as_sampling(self) -> SamplingCall | None:
        """Likewise."""
        match self.steps:
            case (SamplingCall() as call, Formula(results=(Result(summed=()),)) as formula):
                return replace(call, epilogue=formula, dtype=self.results[0].dtype)
        return None

    def run(self, target: Target, *arrays: Array) -> list[Array]:
        """Steps that no kernel joins run one after the other."""
        if layer := self.as_layer():
            return [run(layer.op, replace(layer.call, target=target), *arrays)]
        if sampling := self.as_sampling():
            return [replace(sampling, target=target).run(*arrays)]
        values, unread = [arrays[0]], list(arrays[1:])
        for step in self.steps:
            if isinstance(step, Product):
                values = [run(step.op, replace(step.call, target=target), values[0], unread.pop(0))]
            elif isinstance(step, SamplingCall):
                others = [unread.pop(0) for _ in range(1, step.arity)]
                values = [replace(step, target=target).run(values[0], *others)]
            else:
                operands = [unread.pop(0) for _ in step.operands]
                values = self._evaluate(step, target, values[0], operands)
        return [value.astype(kind.dtype) for value, kind in zip(values, self.results, strict=True)]

    def _evaluate(
        self, formula: Formula, target: Target, first: Array, operands: Sequence[Array]
    ) -> list[Array]:
        unsummed = replace(formula, results=tuple(Result(r.value) for r in formula.results))
        values = unsummed.evaluate(first.astype(accumulation_dtype(first.dtype)), *operands)
        sums = []
        for value, (_, axes) in zip(values, formula.results, strict=True):
            kernel = partial_sums(value.shape, first.dtype, axes, target, self.options)
            sums.append(kernel(value) if kernel else value.sum(axes))
        return sums


def partial_sums(
    shape: Ints, dtype: np.dtype, axes: Ints, target: Target, options: Options
) -> Callable[[Array], Array] | None:
    """A sum over all axes but the last that begins in a kernel. XLA's own is 3 times slower."""
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    is_channels_last = bool(kept) and len(shape) - 1 not in axes and prod(kept) == shape[-1]
    if not (target.is_one_cpu and is_channels_last and dtype == accumulation_dtype(dtype)):
        return None
    if (rows := prod(shape[:-1])) <= ROWS_PER_SUM or shape[-1] <= 1:
        return None
    span = Span(rows, ceil_div(rows, ROWS_PER_SUM), (0, 0), ROWS_PER_SUM)
    p = PoolProblem("pool", Pooling("sum", 0, (span,)), (rows, shape[-1]), dtype)
    if (plan := choose_row_sums(p, target, options)) is None:
        return None
    return lambda array: plan.recipe(p, target, array.reshape(p.image_shape)).sum(0).reshape(kept)


def _result_types(*types: Any, call: Region) -> list[Any]:
    return [result_type(types[0], kind.shape, kind.dtype) for kind in call.results]


def _lower(lowering: Lowering, region: Region, *arrays: Array) -> list[Array]:
    return region.run(target_of(lowering), *arrays)


_primitive = define_lowered(REGION, _result_types, _lower, multiple_results=True)
