"""The way into the XLA back end, whose formulations read and write weights in the order "OIK"."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from jconv._src.core.layouts import permute
from jconv._src.core.plan import Plan, Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target


@dataclass(frozen=True)
class Formulation:
    """Runs a recipe on operands as the caller stores them."""

    inner: Recipe

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        p = as_multiplied(p, target)
        a, b = a.astype(p.dtype), b.astype(p.dtype)
        if p.op == "weight_grad":
            return permute(self.inner(p, target, a, b), "OIK", p.weight_order)
        return self.inner(p, target, a, permute(b, p.weight_order, "OIK"))


def as_multiplied(p: Problem, target: Target) -> Problem:
    """A CPU multiplies narrow floats in float32 anyway: convert once, not in every window."""
    return replace(p, dtype=p.sum_dtype) if target.platform == "cpu" and not p.is_integer else p


def xla_plan(
    name: str, p: Problem, target: Target, recipe: Callable[[Problem, Target], Recipe]
) -> Plan:
    if p.is_empty:
        return Plan(name, "xla", Zeros())
    return Plan(name, "xla", Formulation(recipe(as_multiplied(p, target), target)))


@dataclass(frozen=True)
class Zeros:
    """The result where an array is empty."""

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        return jnp.zeros(p.shapes[2], p.out_dtype)
