"""A decision as data, and the protocol of the algorithms that make one."""

from dataclasses import dataclass
from typing import Protocol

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
    recipe: Recipe
    reason: str = ""  # Why it was chosen, in one line.


class Algorithm(Protocol):
    """A module with these names is an algorithm."""

    NAME: str

    def plan(self, p: Problem, target: Target, /) -> Plan | str:
        """A plan for the problem, or the reason why this algorithm declines it."""
