"""Every native algorithm against the oracle, on seeded layers, beside unreadable pages."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, integers, layer, normal
from harness import NATIVE, Task, cpu_with, native_recipes, needs_native, run_program
from layers import SEEDS, random_layer, with_random_tile

from jconv._src.backends.native.pipeline.forward import WeightSource
from jconv._src.core.formula import Formula

pytestmark = needs_native
TOLERANCES = {np.float32: 1e-5, np.float64: 1e-13, np.float16: 2**-10, jnp.bfloat16: 2**-7}


@pytest.mark.parametrize("seed", sorted({*SEEDS, 1372}))  # In that one, no tap reads the source.
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    case, cpu = random_layer(rng), cpu_with((4, 8, 16)[seed % 3])
    dtype = list(TOLERANCES)[seed // 5 % 4] if seed % 5 == 0 else np.float32
    for op, made in [("conv", case.y), ("data_grad", case.x), ("weight_grad", None)]:
        task, floor = Task(case, op, dtype), -np.inf
        if made is not None and seed % 2:
            bias = normal(rng, made.shape[1]).astype(task.problem.sum_dtype)
            task = replace(task, epilogue=Formula.of(1, "relu"), bias=bias)
            floor = 0
        sums = task.expected()
        expected, scale = np.maximum(sums, floor), np.abs(sums).max()
        plans = {name: plan for name in NATIVE if (plan := task.plan(name, cpu))}
        assert {"blocked", "planar"} <= plans.keys()
        for name, plan in plans.items():
            assert (plan.algorithm, plan.backend) == (name, "native")
            for recipe in (plan.recipe, with_random_tile(rng, plan.recipe)):
                for at_end in (False, True):
                    actual = task.run(recipe, at_end).astype(float)
                    np.testing.assert_allclose(
                        actual, expected, 0, TOLERANCES[dtype] * scale, err_msg=f"{name} {op}"
                    )


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_float_data_with_8_bit_weights(seed):
    rng = np.random.default_rng(seed)
    case, cpu = random_layer(rng), cpu_with((4, 8, 16)[seed % 3])
    steps = integers(rng, case.w.shape, ("int8", "uint8")[seed % 2])
    groups, ones = case.options["groups"], [1] * len(case.size)
    for op, shape in [("conv", (len(steps) // groups, 1)), ("data_grad", (1, steps.shape[1]))]:
        zero, scale = (rng.integers(1, 9, (groups, *shape, *ones)).astype("f") for _ in range(2))
        case.w = ((steps.reshape(groups, -1, *steps.shape[1:]) - zero) * scale).reshape(steps.shape)
        task = Task(case, op)
        dtypes = np.dtype("f"), steps.dtype
        problem = replace(task.problem, operand_dtypes=dtypes, dequantizes=True)
        data = task.stored("x", case.x if op == "conv" else case.y)
        operands = data, task.stored("w", steps), zero.ravel(), scale.ravel()
        for recipe in native_recipes(problem, cpu):
            program = with_random_tile(rng, recipe).program()
            for at_end in (False, True):
                assert_close(
                    run_program(program, problem.shapes[2], "f", operands, at_end), task.expected()
                )


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(
    ("name", "w", "options"),
    [
        ("blocked", (96, 40, 1, 1), {}),
        ("blocked", (96, 20, 3, 3), {"stride": 2, "padding": (2, -1), "groups": 2}),
        ("depthwise", (48, 1, 3, 3), {"padding": 1, "groups": 48}),
    ],
)
def test_weights_that_are_read_in_place(rng, name, w, options, lanes):
    x = (1, w[1] * options.get("groups", 1), 5, 6)
    task = Task(layer(rng, x, w, **options, last=True, layout="KIO"), "conv")
    recipe = task.plan(name, cpu_with(lanes)).recipe
    assert recipe.schedule.weights_from == WeightSource.IN_PLACE
    for variant, at_end in [(recipe, True), (recipe, False), (with_random_tile(rng, recipe), True)]:
        assert_close(task.run(variant, at_end), task.expected())


@pytest.mark.parametrize("lanes", [8, 16])
def test_weights_that_many_positions_read_are_packed(rng, lanes):
    case = layer(rng, (2, 48, 61, 61), (96, 48, 3, 3), stride=2, last=True, layout="KIO")
    schedule = Task(case, "conv").plan("blocked", cpu_with(lanes)).recipe.schedule
    assert schedule.form.reads_weights_in_place and schedule.weights_from == WeightSource.SHARED
