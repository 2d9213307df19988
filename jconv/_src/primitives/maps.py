"""A map in a finished program. Like a region, it needs no derivative and no batching rule."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.maps import MapProblem
from jconv._src.core.plan import Plan
from jconv._src.options import Options
from jconv._src.planning.choice import plan_map
from jconv._src.planning.targets import target_of
from jconv._src.primitives.linear_op import PREFIX


@dataclass(frozen=True)
class MapCall:
    """Made only where the native back end runs."""

    problem: MapProblem
    types: tuple[Any, ...]  # Of the values that it stands for.
    options: Options

    def plan(self, lowering: Lowering) -> Plan:
        plan = plan_map(self.problem, target_of(lowering), self.options)
        assert plan is not None
        return plan


def _lower(lowering: Lowering, call: MapCall, *arrays: Array) -> Any:
    kinds = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in call.types]
    return call.plan(lowering).recipe(kinds, *arrays)


MAP = define_lowered(PREFIX + "map", lambda *_, call: call.types, _lower, multiple_results=True)
