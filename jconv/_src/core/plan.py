"""A decision as data, and the protocol of the algorithms that make one."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from jconv._src.core.problem import Problem
from jconv._src.core.target import Target


class Recipe(Protocol):
    """Computes an op from its two operands. A frozen dataclass, whose fields are its decisions."""

    def __call__(self, p: Problem, target: Target, a: Array, b: Array, /) -> Array: ...


@dataclass(frozen=True)
class Plan:
    algorithm: str
    backend: str
    recipe: Callable[..., Any]  # Of the problem, the target and all operands. A map's has its own.
    reason: str = ""  # Why it was chosen, in one line.
    cost: float = inf  # Comparable within a back end. Infinite for a plan that must be named.

    def __str__(self) -> str:
        head, schedule = (
            f"{self.algorithm} ({self.backend})",
            getattr(self.recipe, "schedule", None),
        )
        return f"{head}: {self.reason}" + (f"\n{schedule}" if schedule else "")


class Algorithm(Protocol):
    """A module with these names is an algorithm."""

    NAME: str

    def plan(self, p: Problem, target: Target, /) -> Plan | str | None:
        """A plan, or the reason why it declines. With None, its name means the automatic choice."""


@dataclass(frozen=True)
class Zeros:
    """The recipe for a problem with an empty array."""

    def __call__(self, p: Problem, target: Target, *arrays: Array) -> Array:
        sums = jnp.zeros(p.shapes[2], p.sum_dtype)
        return p.epilogue.evaluate(sums, *arrays[2:])[0]
