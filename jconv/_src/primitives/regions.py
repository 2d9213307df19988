"""A region of a finished program: a kernel and its epilogue, which run together, tile by tile.

The compiler makes regions after differentiation, so they need no derivative and no batching rule.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import Array

from jconv._src import compat
from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.formula import Formula
from jconv._src.core.problem import Op
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import ConvCall, run
from jconv._src.primitives.linear_op import PREFIX, result_type
from jconv._src.primitives.sampling import SamplingCall

REGION = PREFIX + "region"


class Product(NamedTuple):
    """A step that sums the products of two operands."""

    op: Op
    call: ConvCall


@dataclass(frozen=True)
class Region:
    """A kernel's sums, and the formula that finishes each tile of them."""

    head: Product | SamplingCall
    formula: Formula
    result: jax.ShapeDtypeStruct

    def __call__(self, *arrays: Array) -> Array:
        return _primitive.bind(*compat.vary_alike(arrays), call=self)

    @property
    def whole(self) -> Product | SamplingCall:
        """The head with the formula as its epilogue."""
        changes: dict[str, Any] = {"epilogue": self.formula, "dtype": self.result.dtype}
        if isinstance(self.head, Product):
            return Product(self.head.op, replace(self.head.call, **changes))
        return replace(self.head, **changes)


def _result_type(*types: Any, call: Region) -> Any:
    return result_type(types[0], call.result.shape, call.result.dtype)


def _lower(lowering: Lowering, region: Region, *arrays: Array) -> Array:
    whole, target = region.whole, target_of(lowering)
    if isinstance(whole, Product):
        return run(whole.op, replace(whole.call, target=target), *arrays)
    return replace(whole, target=target).run(*arrays)


_primitive = define_lowered(REGION, _result_type, _lower)
