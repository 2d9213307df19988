"""Like terms are the worst case for a float32 sum, since all its rounding errors have one sign."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, layer, normal, to_layout
from harness import Task, cpu_with, needs_native, run_program
from plans import plans_of, steps

import jconv
from jconv._src.backends.native import entry
from jconv._src.backends.native.pipeline.pooling import PoolSchedule
from jconv._src.backends.native.pipeline.row_pooling import RowPoolSchedule
from jconv._src.core.pooling import Pooling, PoolProblem, Span

VALUES = np.array([0.1, 0.7, 1.3337, 1.9], np.float32)
WINDOWS = [
    ((224, 224), (224, 224), (224, 224)),
    ((40, 300), (33, 211), (1, 7)),
    ((100_003,), (100_003,), (1,)),
    ((9000,), (4001,), (1,)),
    ((5000,), (1009,), (1500,)),
    ((31, 31, 31), (31, 31, 31), (1, 1, 1)),
]


@pytest.fixture(params=[True, False], ids=["native", "xla"])
def back_end(request):
    with jconv.options(native=request.param):
        yield


def flat(size, last=False):
    return to_layout(np.multiply.outer(VALUES, np.ones(size, np.float32))[None], last)


def assert_keeps_values(result, last, tolerance=2e-6):
    result = np.moveaxis(np.asarray(result, float), 0 if last else 1, 0 if last else -1)
    np.testing.assert_allclose(result, np.broadcast_to(VALUES, result.shape), tolerance)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("size", "kernel", "stride"), WINDOWS)
def test_a_large_mean(back_end, size, kernel, stride, last):
    assert_keeps_values(jconv.avg_pool(flat(size, last), kernel, stride, channels_last=last), last)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_large_adaptive_mean(back_end, count, last):
    means = jconv.adaptive_avg_pool(flat((512, 512), last), count, channels_last=last)
    assert_keeps_values(means, last)


def test_the_gradient_of_a_long_moving_mean(back_end):
    pool = partial(jconv.avg_pool, kernel_size=3001, stride=1)
    (dx,) = jax.vjp(pool, flat((9000,)))[1](flat((6000,)))
    assert_keeps_values(dx[..., 3000:6000], last=False)


@pytest.mark.parametrize("seed", range(12))
def test_long_windows_of_random_values(back_end, seed):
    rng = np.random.default_rng(seed)
    kernel, stride = int(rng.integers(33, 90)), int(rng.choice([1, 2, 7, 33, 100]))
    before, after = rng.integers(0, 20, 2).tolist()
    x = normal(rng, 2, 3, int(rng.integers(90, 400)))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (before, after)])
    expected = np.lib.stride_tricks.sliding_window_view(padded, kernel, 2)[:, :, ::stride].mean(3)
    y, pullback = jax.vjp(lambda x: jconv.avg_pool(x, kernel, stride, [(before, after)]), x)
    assert_close(y, expected)
    np.testing.assert_allclose(np.vdot(pullback(y)[0], x), np.vdot(expected, expected), 1e-5)


@needs_native
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("size", "kernel", "stride"), WINDOWS)
def test_each_pooling_kernel_sums_in_blocks(size, kernel, stride, lanes):
    spans = tuple(
        Span.regular(n, (n - k) // s + 1, k, s, 1, 0, counted=(0, n))
        for n, k, s in zip(size, kernel, stride, strict=True)
    )
    for last in (False, True):
        x = np.ascontiguousarray(flat(size, last))
        p = PoolProblem("pool", Pooling("mean", 2 - last, spans), x.shape, x.dtype)
        for whole in (
            PoolSchedule(p, cpu_with(lanes)),
            *RowPoolSchedule.wholes(p, cpu_with(lanes)),
        ):
            assert_keeps_values(run_program(whole.program(), p.result_shape, x.dtype, [x]), last)


@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
@pytest.mark.parametrize("kernel", [(8000,), (200_003,), (301, 301)])
def test_a_long_kernel(back_end, op, kernel):
    x, w = flat([n + 9 for n in kernel]), np.full((4, 1, *kernel), 0.7, np.float32)
    padding = 0 if op is jconv.conv else [n - 1 for n in kernel]
    sums = np.asarray(op(x, w, padding=padding, groups=4), float)
    assert_keeps_values(sums / w[0].sum(dtype=float), last=False, tolerance=1e-5)


@needs_native
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("algorithm", ["blocked", "planar", "depthwise"])
@pytest.mark.parametrize("op", ["conv", "data_grad", "weight_grad"])
def test_each_kernel_sums_in_blocks(rng, op, algorithm, lanes):
    size, taps = (60_000, 3) if op == "weight_grad" else (12_000, 6000)
    case = layer(rng, (1, 2, size), (2, 1, taps), groups=2)
    case.x[...], case.w[...], case.y[...] = 0.1, 0.7, 0.3
    task, (x, w, y) = Task(case, op), (float(array.flat[0]) for array in (case.x, case.w, case.y))
    expected = {"conv": x * w * taps, "data_grad": y * w * taps, "weight_grad": x * y * (size - 2)}
    result = task.run(task.plan(algorithm, cpu_with(lanes)).recipe)
    inside = result[..., taps : -taps + 1] if op == "data_grad" else result
    assert inside.size
    np.testing.assert_allclose(inside, expected[op], 1e-5)


@needs_native
def test_a_kernel_of_any_length_is_native():
    x, w = (jax.ShapeDtypeStruct((1, 1, n), np.float32) for n in (1_100_000, 1_000_003))
    ((_, plan),) = plans_of(jconv.conv, x, w)
    assert plan.backend == "native" and "Split" in steps(plan)


@needs_native
@pytest.mark.parametrize("seed", range(10))
def test_a_split_layer_and_its_gradients(monkeypatch, seed):
    monkeypatch.setattr(entry, "MAX_TAPS", 4)
    rng, rank = np.random.default_rng(seed), 1 + seed % 2
    stride, dilation, padding = (int(n) for n in rng.integers((1, 1, -1), (4, 3, 9)))
    kernel = rng.integers(5, (20, 7)[rank - 1], rank)
    case = layer(rng, (2, 4, *kernel * 2 + 3), (6, 2, *kernel), stride, padding, dilation, 2)
    bias, last = normal(rng, 6), seed % 4 > 1
    conv = partial(jconv.conv, bias=bias, channels_last=last, **case.options)
    x, dy = to_layout(case.x, last), to_layout(case.y, last)

    def all_three(x, w):
        y, pullback = jax.vjp(conv, x, w)
        return y, *pullback(dy)

    assert all("Split" in steps(plan) for _, plan in plans_of(all_three, x, case.w))
    y = oracle.conv(case.x, case.w, **case.options) + bias.reshape(-1, *[1] * rank)
    dx = oracle.data_grad(case.y, case.w, case.size, **case.options)
    dw = oracle.weight_grad(case.x, case.y, case.kernel, **case.options)
    assert_close(jax.jit(all_three)(x, case.w), (to_layout(y, last), to_layout(dx, last), dw))
