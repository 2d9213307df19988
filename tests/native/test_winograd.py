"""Winograd keeps values in their place, for every rank, layout, stride and op."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from cases import assert_close, layer, normal
from harness import Task, cpu_with, needs_native
from plans import recorded_plans

import jconv
from jconv._src.core.target import Target
from jconv._src.options import Options
from jconv._src.planning.choice import choose

pytestmark = needs_native
SIZES = {1: (64,), 2: (22, 19), 3: (14, 9, 10)}
KINDS = list(itertools.product(SIZES, (False, True), (1, 2)))
FORWARD = ("conv", "data_grad")
OTHER = {"conv": "data_grad", "data_grad": "conv"}


@pytest.fixture(params=range(len(KINDS)), ids=[f"{rank}d-{last=}-{s=}" for rank, last, s in KINDS])
def setting(request, rng):
    """A layer, and a function that runs one of its ops by Winograd."""
    rank, last, stride = KINDS[request.param]
    kernel = (2 + stride,) * rank
    case = layer(rng, (2, 20, *SIZES[rank]), (24, 20, *kernel), stride, padding=1, last=last)

    def run(op, algorithm="winograd"):
        task = Task(case, op)
        return task.run(task.plan(algorithm, cpu_with((4, 8, 16)[request.param % 3])).recipe)

    return case, run


def source(case, op):
    return case.y if op == "data_grad" else case.x


@pytest.mark.parametrize("op", [*FORWARD, "weight_grad"])
def test_even_data_takes_the_fast_path(setting, op):
    case, run = setting
    result = run(op)
    assert_close(result, Task(case, op).expected())
    assert np.mean(result == run(op, "blocked")) < 0.3


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("op", [*FORWARD, "weight_grad"])
def test_a_window_of_zeros_gives_exactly_zero(setting, op, signed):
    case, run = setting
    for array in () if signed else (case.x, case.w, case.y):
        np.abs(array, out=array)
    data, row = source(case, op), 0 if op == "weight_grad" else 5
    data[:, :, :row] = data[:, :, row + 1 :] = 0
    result, expected = run(op), Task(case, op).expected()
    assert (expected == 0).any()
    np.testing.assert_array_equal(result == 0, expected == 0)
    assert signed or result.min() >= 0


@pytest.mark.parametrize("op", FORWARD)
def test_sparse_non_negative_values_give_no_negative_output(setting, rng, op):
    case, run = setting
    data = source(case, op)
    data[...] = np.moveaxis(
        np.eye(data.shape[1])[rng.integers(0, data.shape[1], data[:, 0].shape)], -1, 1
    )
    case.w[...] = np.abs(case.w) * (rng.random(case.w.shape) < 0.05)
    assert run(op).min() == 0


@pytest.mark.parametrize("op", FORWARD)
def test_a_window_of_padding_gives_exactly_zero(rng, op):
    case = layer(rng, (1, 16, 20, 20), (16, 16, 3, 3), padding=4 if op == "conv" else -3)
    task = Task(case, op)
    result, expected = task.run(task.plan("winograd", cpu_with(8)).recipe), task.expected()
    assert (expected == 0).any()
    np.testing.assert_array_equal(result == 0, expected == 0)


@pytest.mark.parametrize("fill", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("op", [*FORWARD, "weight_grad"])
def test_a_huge_value_spoils_only_its_windows(setting, op, fill):
    case, run = setting
    clean, cell = (
        Task(case, op).expected(),
        (1, 3, *[0 if op == "weight_grad" else 3] * len(case.size)),
    )
    source(case, op)[cell] += 1
    untouched = Task(case, op).expected() == clean
    source(case, op)[cell] = fill
    result = run(op)
    assert_close(result[untouched], clean[untouched])
    assert not (np.abs(result[~untouched]) < 1e20).any()


@pytest.mark.parametrize("fill", [-1e30, -9999])
@pytest.mark.parametrize("op", FORWARD)
def test_a_fill_value_cannot_hide_behind_an_ignored_channel(setting, op, fill):
    case, run = setting
    data, by_made = source(case, op), case.w if op == "conv" else case.w.swapaxes(0, 1)
    data[:, 0], by_made[::2, 0] = fill, 0
    clean = Task(case, op).expected()
    data[(1, 1, *[3] * len(case.size))] = fill
    untouched = (Task(case, op).expected() == clean) & (np.abs(clean) < 100)
    even_channels = Task(case, op).stored(
        "y", np.indices(source(case, OTHER[op]).shape)[1] % 2 == 0
    )
    untouched &= even_channels
    assert untouched.mean() > 0.4
    assert_close(run(op)[untouched], clean[untouched])


@pytest.mark.parametrize("op", FORWARD)
def test_large_data_takes_the_fast_path_if_no_channel_is_ignored(setting, op):
    case, run = setting
    source(case, op)[...] *= 1e6
    result = run(op)
    assert_close(result, Task(case, op).expected())
    assert np.mean(result == run(op, "blocked")) < 0.5


@pytest.mark.parametrize("steps", [1, 256])
@pytest.mark.parametrize("op", FORWARD)
def test_exact_sums_stay_exact(setting, rng, op, steps):
    case, run = setting
    source(case, op)[...] = rng.choice([-3, -1, 1, 2], source(case, op).shape)
    case.w[...] = rng.integers(-steps, steps + 1, case.w.shape) / steps
    np.testing.assert_array_equal(run(op), Task(case, op).expected())


def test_one_stencil_among_trained_channels_stays_exact(rng):
    case = layer(rng, (1, 32, 20, 20), (48, 32, 3, 3), padding=1)
    case.x[...], case.w[20] = np.sign(case.x), np.sign(case.w[20])
    task = Task(case, "conv")
    result, expected = task.run(task.plan("winograd", cpu_with(8)).recipe), task.expected()
    assert_close(result, expected)
    np.testing.assert_array_equal(result[:, 20], expected[:, 20])


def assert_ties_survive(task, result):
    """The oracle's float64 sums are equal only where the windows are."""
    expected = task.expected()
    _, first, inverse = np.unique(expected.round(11), return_index=True, return_inverse=True)
    assert len(first) < 0.99 * expected.size
    np.testing.assert_array_equal(result, result.flat[first][inverse].reshape(result.shape))


@pytest.mark.parametrize("op", FORWARD)
def test_windows_in_a_flat_region_and_along_its_edge_tie(setting, op):
    case, run = setting
    data = source(case, op)
    data[0, :, 2:] = data[(0, slice(None), *[slice(1)] * len(case.size))]
    data[1] = data[1, ..., :1] if len(case.size) > 1 else data[1]
    assert_ties_survive(Task(case, op), run(op))


@pytest.mark.parametrize("seed", range(12))
def test_the_smallest_flat_regions_tie(seed):
    rng = np.random.default_rng(seed)
    dilation, op = 1 + seed % 2, FORWARD[seed // 6]
    case = layer(rng, (4, 16, 21, 23), (16, 16, 3, 3), dilation=dilation, padding=dilation)
    data, side = source(case, op), 2 * dilation + 3
    for image, (top, left) in zip(data, rng.integers(0, 15, (4, 2)), strict=True):
        image[:, top : top + side, left : left + side] = case.x[0, :, :1, :1]
    task = Task(case, op)
    result = task.run(task.plan("winograd", cpu_with((4, 8, 16)[seed % 3])).recipe)
    assert_ties_survive(task, result)


def test_saturated_and_upsampled_data_takes_the_fast_path(rng):
    case = layer(rng, (1, 32, 24, 24), (32, 32, 3, 3), padding=1)
    case.x[...] = np.clip(9 * case.x[..., ::2, ::2], 0, 6).repeat(2, 2).repeat(2, 3)
    task = Task(case, "conv")
    fast, direct = (task.run(task.plan(n, cpu_with(8)).recipe) for n in ("winograd", "blocked"))
    assert np.mean(fast == direct) < 0.3


def test_a_max_pool_of_flat_regions_has_the_plain_gradient(rng):
    x = normal(rng, 2, 32, 5, 5).repeat(7, 2).repeat(7, 3)[..., :33, :33]
    w = normal(rng, 32, 32, 3, 3)

    def gradient(algorithm):
        conv = partial(jconv.conv, weight=w, padding=1, algorithm=algorithm)
        return jax.grad(lambda x: jconv.max_pool(conv(x), 2, ceil_mode=True).sum())(x)

    assert_close(gradient("winograd"), gradient("blocked"))


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("kernel", [(3,), (7,), (1, 7)])
def test_a_layer_that_is_padded_and_cropped_is_causal(rng, kernel, accelerated):
    padding, ones = [(2 * (k - 1),) * 2 for k in kernel], (1,) * len(kernel)
    x, w = normal(rng, 1, 64, *ones[1:], 600), normal(rng, 64, 64, *kernel)

    def in_lax(x):
        return jax.lax.conv_general_dilated(x, w, ones, padding, ones, (2,) * len(kernel))

    own = partial(jconv.conv, weight=w, padding=padding, dilation=2)
    conv, changed = jconv.accelerate(in_lax) if accelerated else own, x.copy()
    changed[..., 301:] = normal(rng, *changed[..., 301:].shape)
    np.testing.assert_array_equal(conv(x)[..., :301], conv(changed)[..., :301])


@pytest.mark.parametrize("op", FORWARD)
def test_a_masked_layer_is_causal_bit_for_bit(setting, rng, op):
    case, run = setting
    taps = case.w.reshape(*case.w.shape[:2], -1)
    taps[..., slice(taps.shape[-1] // 2, None) if op == "conv" else slice(taps.shape[-1] // 2)] = 0
    before, clean = run(op), Task(case, op).expected()
    later = source(case, op)[:, :, 5:]
    later[...] = normal(rng, *later.shape)
    untouched = Task(case, op).expected() == clean
    assert 0.05 < untouched.mean() < 0.9
    np.testing.assert_array_equal(run(op)[untouched], before[untouched])


@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
@pytest.mark.parametrize(("rank", "last", "stride"), KINDS)
def test_under_highest_an_example_has_the_same_bits_in_any_batch(rng, op, rank, last, stride):
    size = {1: (200,), 2: (14, 14), 3: (5, 6, 7)}[rank]
    x = normal(rng, 16, *size, 64) if last else normal(rng, 16, 64, *size)
    w = normal(rng, *((128, 64) if op is jconv.conv else (64, 128)), *[3] * rank)
    options = {"stride": stride, "padding": 1, "channels_last": last, "precision": "highest"}
    with recorded_plans() as plans:
        together, alone = op(x, w, **options), op(x[3:4], w, **options)
    assert [plan.backend for _, plan in plans] == ["native"] * 2
    assert plans[0][1].algorithm == plans[1][1].algorithm != "winograd"
    np.testing.assert_array_equal(together[3:4], alone)


@pytest.mark.parametrize(
    "shapes",
    [
        *({"x": (1, 64, 200), "w": (32, 64, taps), "padding": 1} for taps in (2, 3, 4, 5, 7, 16)),
        *({"x": (1, 64, 30, 30), "w": (32, 64, taps, taps), "padding": 1} for taps in (2, 3, 4, 5)),
    ],
)
def test_the_error_is_small_with_an_offset_and_uneven_positions(rng, shapes):
    case = layer(rng, **shapes)
    case.x[...] = np.abs(case.x + 1) * 2 ** rng.uniform(0, 4, case.x[:, :1].shape)
    task = Task(case, "conv")
    assert_close(task.run(task.plan("winograd", cpu_with(8)).recipe), task.expected())


def test_it_is_chosen_only_where_it_is_allowed(rng):
    def chosen(x, w, **changes):
        problem = replace(
            Task(layer(rng, x, w, padding=changes.pop("padding", 1)), "conv").problem, **changes
        )
        return choose(
            problem, Target("cpu", True, native=cpu_with(8)), None, Options(None, True)
        ).algorithm

    image, signal = ((4, 64, 56, 56), (64, 64, 3, 3)), ((1, 128, 4000), (128, 128, 7))
    assert chosen(*image) == chosen(*signal) == "winograd"
    assert chosen(*image, causal=True) != "winograd"
    assert chosen(*image, precision=(jax.lax.Precision.HIGHEST,) * 2) != "winograd"
    assert chosen((4, 3, 56, 56), (64, 3, 3, 3)) != "winograd"
    assert chosen(*signal, padding=0) != "winograd"
    assert chosen(*signal, padding=6) != "winograd"
