"""See which plans a function gets, so that a test can assert the path that it is named for."""

import contextlib
from unittest import mock

import jax

from jconv._src.graph.compiler import Compilation
from jconv._src.primitives.convolutions import ConvCall


@contextlib.contextmanager
def recorded_plans():
    """Collects the plan of every op that is lowered in the block, by the op's name."""
    plans, plan, run = [], ConvCall.plan, Compilation.run

    def record(call, problem):
        plans.append((problem.op, plan(call, problem)))
        return plans[-1][1]

    def unrecorded(compilation, jaxpr):
        """The compiler asks for plans too, before anything is lowered."""
        with mock.patch.object(ConvCall, "plan", plan):
            return run(compilation, jaxpr)

    with (
        mock.patch.object(ConvCall, "plan", record),
        mock.patch.object(Compilation, "run", unrecorded),
    ):
        yield plans


def plans_of(function, *arrays):
    with recorded_plans() as plans:
        jax.jit(lambda *arrays: function(*arrays)).lower(*arrays)
    return plans


def steps(plan):
    """The recipes of a plan by the names of their classes, outermost first."""
    found, recipe = {}, plan.recipe
    while recipe is not None:
        found[type(recipe).__name__] = recipe
        recipe = getattr(recipe, "inner", None)
    return found
