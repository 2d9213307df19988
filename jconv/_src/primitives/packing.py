"""A native layer as two nodes: one packs its weight, and the other reads what that made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jax import Array

from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.problem import Problem
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.linear_op import PREFIX, result_type
from jconv._src.primitives.quantized import QuantizedCall, by_symmetry, kernel_calls
from jconv._src.primitives.regions import Product


@dataclass(frozen=True)
class PackedCall:
    layer: Product  # Whose weight is steady.
    types: tuple[Any, Any, Any]  # Of its data, its weight and its result.
    lowering: Lowering

    @cached_property
    def recipes(self) -> list[tuple[Any, Problem]]:
        """One, or for integers one for each of their `kernel_calls`."""
        (op, layer), types = self.layer, self.types[:2]
        calls: Sequence[ConvCall] = [call := replace(layer, target=target_of(self.lowering))]
        if isinstance(call, QuantizedCall):
            calls = kernel_calls(call, *types)
        problems = [one.problem(op, *types) for one in calls]
        return [(call.plan(problem).recipe, problem) for problem in problems]

    @property
    def packed_bytes(self) -> int:
        """0 if a plan does better without."""
        sizes = [getattr(recipe, "packed_bytes", 0) for recipe, _ in self.recipes]
        return max(sizes) * all(sizes)


def _packed_type(weight: Any, *_: Any, call: PackedCall) -> Any:
    return result_type(weight, (call.packed_bytes,), np.dtype(np.uint8))


def _pack(_: Lowering, call: PackedCall, *arrays: Array) -> Array:
    branches = [partial(recipe.pack, call.packed_bytes) for recipe, _ in call.recipes]
    if len(branches) == 1:
        return branches[0](*arrays)
    return by_symmetry(branches, call.types[1], arrays[1], *arrays)


def _run(lowering: Lowering, call: PackedCall, *arrays: Array) -> Array:
    branches = [partial(recipe, problem, target_of(lowering)) for recipe, problem in call.recipes]
    if len(branches) == 1:
        return branches[0](*arrays)
    return by_symmetry(branches, call.types[1], arrays[3], *arrays)


PACK = define_lowered(PREFIX + "pack", _packed_type, _pack)
PACKED_LAYER = define_lowered(PREFIX + "packed_layer", lambda *_, call: call.types[2], _run)
