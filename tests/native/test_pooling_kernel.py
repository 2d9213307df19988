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
from jconv._src.backends.native.pipeline.pooling import PoolSchedule
from jconv._src.backends.native.pipeline.row_pooling import RowPoolSchedule
from jconv._src.compat.jaxprs import all_equations, live_jaxpr
from jconv._src.core.geometry import round_up
from jconv._src.core.pooling import Pooling, PoolProblem, Span

pytestmark = needs_native


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_poolings(seed):
    case, rng = random_pooling(seed), np.random.default_rng(seed)
    last, cpu = bool(rng.integers(2)), cpu_with(int(rng.choice([4, 8, 16])))
    x, dy, y, dx = (np.ascontiguousarray(to_layout(array, last)) for array in case[2:])
    equations = all_equations(
        live_jaxpr(partial(getattr(jconv, case.op), **case.options, channels_last=last), x)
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


@pytest.mark.parametrize("seed", range(60))
def test_random_poolings_by_rows(seed):
    """With long windows, and with windows of nothing but padding, as lax allows."""
    rng, rank, dtype = np.random.default_rng(seed), 1 + seed % 3, ("f4", "f8", "f2")[seed // 3 % 3]
    reduction, longest = ("lax_max", "sum", "mean", "max")[seed % 4], (80, 20, 6)[rank - 1]
    spans = []
    for _ in range(rank):
        kernel, dilation = int(rng.integers(1, longest)), int(rng.choice([1, 1, 1, 2]))
        stride, (before, after) = int(rng.choice([1, 2, 3, kernel])), rng.choice([0, 0, 3], 2)
        size = kernel * dilation + int(rng.integers(longest))
        count = int(size + before + after - (kernel - 1) * dilation - 1) // stride + 1
        spans.append(
            Span.regular(size, count, kernel, stride, dilation, int(before), counted=(0, size))
        )
    x = rng.integers(-9, 9, (2, *(span.size for span in spans), rng.choice([1, 1, 3, 20]))).astype(
        dtype
    )
    x.flat[rng.integers(x.size)] = np.nan
    expected, divisor = x.astype(float), np.ones(1)
    for axis, span in enumerate(spans, 1):
        windows, counts = [], []
        for start in range(-span.before, span.count * span.stride - span.before, span.stride):
            cells = np.arange(start, start + span.kernel * span.dilation, span.dilation)
            values = expected.take(cells[(cells >= 0) & (cells < span.size)], axis)
            counts.append(max(1, min(cells[-1] + 1, span.size) - max(start, 0)))
            windows.append(
                values.max(axis, initial=-np.inf) if "max" in reduction else values.sum(axis)
            )
        expected, divisor = np.stack(windows, axis), np.multiply.outer(divisor, counts)
    expected /= divisor[..., None] if reduction == "mean" else 1
    problem = PoolProblem("pool", Pooling(reduction, 1, tuple(spans)), x.shape, x.dtype)
    for whole in RowPoolSchedule.wholes(problem, cpu_with(int(rng.choice([4, 8, 16])))):
        cut = whole.with_tile(tuple(int(rng.integers(1, n + 1)) for n in whole.tile))
        for schedule, at_end in [(whole, True), (cut, False), (cut, True)]:
            result = run_program(schedule.program(), expected.shape, x.dtype, [x], at_end)
            np.testing.assert_allclose(result, expected.astype(dtype), 2 * np.finfo(dtype).eps)


def test_a_window_far_larger_than_the_image_visits_only_its_cells():
    pool = partial(jconv.max_pool, kernel_size=10**9, padding=10**9 // 2)
    x = np.float32([[[1, 3, 2]]])
    assert jconv.explain(pool, x)[0].backend == "native" and pool(x).tolist() == [[[3]]]


def test_a_window_too_large_for_scratch_goes_to_xla():
    x = jax.ShapeDtypeStruct((1, 2, 10**7), np.float32)
    (record,) = jconv.explain(jconv.adaptive_avg_pool, x, 3)
    assert (record.backend, record.reason) == ("xla", "a window is larger than a kernel's scratch")
