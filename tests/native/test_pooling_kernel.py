"""The pooling kernel beside guard pages, in every vector width, and cut into many tiles."""

from functools import partial

import jax
import numpy as np
import pytest
from cases import to_layout
from harness import cpu_with, needs_native, run_program
from layers import SEEDS
from poolings import assert_matches, random_pooling

import jconv
from jconv._src.backends.native.pooling import PoolSchedule
from jconv._src.compat.jaxprs import live_equations
from jconv._src.core.geometry import round_up
from jconv._src.core.pooling import PoolProblem

pytestmark = needs_native


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_poolings(seed):
    case, rng = random_pooling(seed), np.random.default_rng(seed)
    last, cpu = bool(rng.integers(2)), cpu_with(int(rng.choice([4, 8, 16])))
    x, dy, y, dx = (np.ascontiguousarray(to_layout(array, last)) for array in case[2:])
    equations = live_equations(
        partial(getattr(jconv, case.op), **case.options, channels_last=last), x
    )
    (pooling,) = [e.params["call"].pooling for e in equations if "call" in e.params]
    for op, operands, expected in [("pool", [x], y), ("spread", [dy, x][: 1 + pooling.is_max], dx)]:
        problem = PoolProblem(op, pooling, x.shape, x.dtype)
        whole = PoolSchedule(problem, cpu)
        sizes = zip(whole.tile, whole.units, strict=True)
        tile = tuple(round_up(int(rng.integers(1, n + 1)), unit) for n, unit in sizes)
        results = [
            run_program(schedule.program(), expected.shape, x.dtype, operands, at_end)
            for schedule, at_end in [(whole, True), (PoolSchedule(problem, cpu, tile), seed % 4)]
        ]
        assert_matches(results[0], expected)
        np.testing.assert_array_equal(*results)


def test_a_window_far_larger_than_the_image_visits_only_its_cells():
    pool = partial(jconv.max_pool, kernel_size=10**9, padding=10**9 // 2)
    x = np.float32([[[1, 3, 2]]])
    assert jconv.explain(pool, x)[0].backend == "native" and pool(x).tolist() == [[[3]]]


def test_a_window_too_large_for_scratch_goes_to_xla():
    x = jax.ShapeDtypeStruct((1, 2, 2000, 2000), np.float32)
    (record,) = jconv.explain(jconv.adaptive_avg_pool, x, 1)
    assert (record.backend, record.reason) == ("xla", "a window is larger than a kernel's scratch")
