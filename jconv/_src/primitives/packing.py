"""A native layer as two nodes: one packs its weight, and the other reads what that made."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.plan import Plan
from jconv._src.planning.targets import target_of
from jconv._src.primitives.linear_op import PREFIX, result_type
from jconv._src.primitives.regions import Product


@dataclass(frozen=True)
class PackedCall:
    layer: Product  # Whose weight is steady.
    types: tuple[Any, Any, Any]  # Of its data, its weight and its result.
    lowering: Lowering

    @cached_property
    def plan(self) -> Plan:
        call = replace(self.layer.call, target=target_of(self.lowering))
        return call.plan(call.problem(self.layer.op, *self.types[:2]))

    @property
    def packed_bytes(self) -> int:
        """0 if the plan does better without."""
        return getattr(self.plan.recipe, "packed_bytes", 0)


def _packed_type(weight: Any, *, call: PackedCall) -> Any:
    return result_type(weight, (call.packed_bytes,), np.dtype(np.uint8))


def _pack(_: Lowering, call: PackedCall, weight: Array) -> Array:
    recipe: Any = call.plan.recipe
    return recipe.pack(weight)


def _run(lowering: Lowering, call: PackedCall, *arrays: Array) -> Array:
    op, layer = call.layer
    return call.plan.recipe(layer.problem(op, *call.types[:2]), target_of(lowering), *arrays)


PACK = define_lowered(PREFIX + "pack", _packed_type, _pack)
PACKED_LAYER = define_lowered(PREFIX + "packed_layer", lambda *_, call: call.types[2], _run)
