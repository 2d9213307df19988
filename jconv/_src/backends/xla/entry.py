"""The way into the XLA back end, whose formulations read and write weights in the order "OIK"."""

from dataclasses import dataclass, replace

from jax import Array

from jconv._src.core.formula import IDENTITY
from jconv._src.core.layouts import permute
from jconv._src.core.plan import Plan, Recipe, Zeros
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target


@dataclass(frozen=True)
class Formulation:
    """Runs a recipe on operands as the caller stores them."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, *arrays: Array) -> Array:
        bare = as_multiplied(p, target)
        a, b = (array.astype(bare.dtype) for array in arrays[:2])
        if p.op == "weight_grad":
            return permute(self.inner(bare, target, a, b), "OIK", p.weight_order)
        sums = self.inner(bare, target, a, permute(b, p.weight_order, "OIK"))
        sums = sums.astype(bare.out_dtype)
        return p.epilogue.evaluate(sums.astype(p.sum_dtype), *arrays[2:])[0] if p.epilogue else sums


def as_multiplied(p: Problem, target: Target) -> Problem:
    """Without the epilogue, for which the sums stay unrounded, but on a GPU."""
    if p.epilogue:
        is_rounded = target.platform == "gpu" and p.out_dtype == p.dtype and not p.is_integer
        p = replace(p, epilogue=IDENTITY, out_dtype=p.dtype if is_rounded else p.sum_dtype)
    # A CPU multiplies narrow floats in float32 anyway: convert once, not in every window.
    return replace(p, dtype=p.sum_dtype) if target.platform == "cpu" and not p.is_integer else p


def xla_plan(name: str, p: Problem, recipe: Recipe, cost: float) -> Plan:
    return Plan(name, "xla", Zeros() if p.is_empty else Formulation(recipe), cost=cost)
