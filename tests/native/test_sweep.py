"""Every native algorithm against the oracle, on seeded layers, beside unreadable pages.

JCONV_SWEEP=first:end chooses other seeds.
"""

import os
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case, normal
from harness import Task, cpu_with, needs_native

from jconv._src.core.epilogue import Epilogue
from jconv._src.core.geometry import round_up

pytestmark = needs_native
SEEDS = range(*map(int, os.environ.get("JCONV_SWEEP", "0:90").split(":")))
NATIVE = ("blocked", "planar", "depthwise", "winograd")
TOLERANCES = {np.float32: 1e-5, np.float64: 1e-13, np.float16: 2**-10, jnp.bfloat16: 2**-7}


def random_axis(rng, rank):
    while True:
        size, kernel = rng.integers(1, (90, 22, 9)[rank - 1]), rng.integers(1, (12, 6, 4)[rank - 1])
        stride, dilation = rng.choice([1, 1, 1, 1, 2, 2, 3, 5]), rng.choice([1, 1, 1, 1, 2, 7])
        before, after = rng.integers(-2, 6, 2) if rng.random() < 0.5 else [kernel // 2] * 2
        if rng.random() < 0.15:
            kernel, before, after = 1, 0, 0
        slack = size + before + after - dilation * (kernel - 1) - 1
        if slack >= 0:
            return [
                int(n) for n in (size, slack // stride + 1, kernel, stride, dilation, before, after)
            ]


def random_layer(rng):
    rank = int(rng.integers(1, 4))
    axes = [random_axis(rng, rank) for _ in range(rank)]
    size, grid, kernel, stride, dilation, *padding = zip(*axes, strict=True)
    groups, (inputs, outputs) = 1, rng.choice([1, 2, 3, 5, 8, 16, 20, 33, 70], 2)
    if (kind := rng.random()) < 0.25:
        groups, inputs, outputs = rng.choice([1, 3, 16, 21, 40]), 1, 1
    elif kind < 0.5:
        groups, (inputs, outputs) = rng.choice([2, 3, 5]), rng.choice([1, 2, 4, 7, 18], 2)
    batch, groups = rng.integers(1, 4), int(groups)
    padding = tuple(zip(*padding, strict=True))
    return Case(
        x=normal(rng, batch, groups * inputs, *size),
        w=normal(rng, groups * outputs, inputs, *kernel),
        y=normal(rng, batch, groups * outputs, *grid),
        options={"stride": stride, "dilation": dilation, "padding": padding, "groups": groups},
        output_padding=(),
        channels_last=bool(rng.integers(2)),
        weight_layout=str(rng.choice(["OIK", "KIO", "OKI", "IOK", "KOI", "IKO"])),
    )


def with_random_tile(rng, recipe):
    """Small layers would be one task each, so cut them as large ones are."""
    schedule = recipe.schedule
    sizes = zip(schedule.tile, schedule.form.units, strict=True)
    tile = tuple(
        min(n, round_up(-(-n // int(rng.choice([1, 1, 2, 3]))), unit)) for n, unit in sizes
    )
    return replace(recipe, schedule=type(schedule)(schedule.form, tile))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    case, cpu = random_layer(rng), cpu_with((4, 8, 16)[seed % 3])
    dtype = list(TOLERANCES)[seed // 5 % 4] if seed % 5 == 0 else np.float32
    for op, made in [("conv", case.y), ("data_grad", case.x), ("weight_grad", None)]:
        task, floor = Task(case, op, dtype), -np.inf
        if made is not None and seed % 2:
            bias = normal(rng, made.shape[1]).astype(task.problem.sum_dtype)
            task = replace(task, epilogue=Epilogue(bias=True, activation="relu"), bias=bias)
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
