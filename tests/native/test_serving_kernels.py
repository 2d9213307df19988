"""Joins, digests and weights that are packed beforehand, beside unreadable pages."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import assert_close, layer, normal
from harness import NATIVE, Task, cpu_with, needs_native, run_program

from jconv._src.backends.native import digests, joins
from jconv._src.backends.native.runtime.program import Program
from jconv._src.core.target import Target
from jconv._src.planning.algorithms import by_name

pytestmark = [
    needs_native,
    pytest.mark.parametrize("lanes", [4, 8, 16]),
    pytest.mark.parametrize("at_end", [False, True]),
]


@pytest.fixture(autouse=True)
def guarded_programs(monkeypatch, at_end):
    def run(program, result, *operands):
        return run_program(program, result.shape, result.dtype, operands, at_end)

    monkeypatch.setattr(Program, "__call__", run)


@pytest.mark.parametrize("axis", range(3))
def test_a_join(rng, axis, lanes):
    shapes = ([n if a == axis else 37 for a in range(3)] for n in (1, 30, 7))
    arrays = [normal(rng, *shape) for shape in shapes]
    expected = np.concatenate(arrays, axis)
    kind = jax.ShapeDtypeStruct(expected.shape, expected.dtype)
    np.testing.assert_array_equal(joins.join(cpu_with(lanes), axis, kind, *arrays), expected)


@pytest.mark.parametrize("size", [1, 256, 1001, 2 * digests.TASK_BYTES, digests.TASK_BYTES + 77])
def test_a_digest(rng, size, lanes):
    values = rng.integers(0, 256, size, np.uint8)
    first = digests._digest(cpu_with(lanes), values).tobytes()
    values[-1] ^= 1
    assert digests._digest(cpu_with(lanes), values).tobytes() != first


@pytest.mark.parametrize("name", NATIVE)
def test_a_packed_weight(rng, name, lanes):
    groups, shape = (37, (37, 1, 3, 3)) if name == "depthwise" else (1, (43, 37, 3, 3))
    task = Task(layer(rng, (2, 37, 13, 11), shape, padding=1, groups=groups), "conv")
    target = Target("cpu", True, native=cpu_with(lanes))
    problem = replace(task.problem, is_steady=True)
    recipe = by_name()[name].plan(problem, target).recipe
    assert recipe.packed_bytes
    x, w = (task.stored(array, task.array(array)) for array in "xw")
    packed = np.asarray(recipe.pack(recipe.packed_bytes, w))
    assert_close(recipe(problem, target, x, packed), task.expected(), 2e-5)
