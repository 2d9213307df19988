"""The formulations of convolution, data gradient and weight gradient. Each says why it declines, or runs."""

from dataclasses import replace

import chex
import jax.numpy as jnp
from jax import Array

from jconv._src.backends.xla import direct, lax_conv, matmul, winograd
from jconv._src.core.problem import Problem
from jconv._src.errors import BadValueError
from jconv._src.planning.xla_rules import choose

ALGORITHMS = {"lax": lax_conv, "matmul": matmul, "direct": direct, "winograd": winograd}


def select(problem: Problem, name: str | None) -> str:
    if name is None:
        return choose(problem)
    if reason := ALGORITHMS[name].declines(problem):
        raise BadValueError(
            f"algorithm={name!r} cannot run this case: {reason}. Leave algorithm=None to choose."
        )
    return name


def run(problem: Problem, name: str | None, a: Array, b: Array) -> Array:
    *operand_shapes, result_shape = problem.shapes
    chex.assert_shape([a, b], operand_shapes)
    if 0 in (*a.shape, *b.shape, *result_shape):
        return jnp.zeros(result_shape, problem.out_dtype)
    algorithm = ALGORITHMS[select(problem, name)]
    if problem.platform == "cpu" and not problem.is_integer:
        # A CPU multiplies narrow floats in float32 anyway: convert once, not in every window.
        problem = replace(problem, dtype=problem.sum_dtype)
    result = algorithm.run(problem, a.astype(problem.dtype), b.astype(problem.dtype))
    chex.assert_shape(result, result_shape)
    return result.astype(problem.out_dtype)
