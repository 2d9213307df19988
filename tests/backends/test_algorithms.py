"""The suite that every algorithm must pass, forced by name."""

import re
from functools import partial
from unittest import mock

import jax
import numpy as np
import oracle
import pytest
from cases import (
    ALGORITHMS,
    assert_close,
    layer,
    normal,
    random_case,
    reorder_weight,
    to_layout,
)
from plans import plans_of, recorded_plans, steps

import jconv
from jconv._src.backends.xla import matmul
from jconv._src.compat import primitives
from jconv._src.core.target import Target
from jconv._src.primitives import linear_op

every_algorithm = pytest.mark.parametrize("algorithm", [*ALGORITHMS, None])


def check_all_three_ops(case, algorithm):
    """Compare with the oracle, and return the plan of each op."""
    last, layout = case.channels_last, case.weight_layout
    options = {**case.options, "channels_last": last, "weight_layout": layout}

    @jax.jit
    def run(x, w, dy):
        y, pullback = jax.vjp(lambda x, w: jconv.conv(x, w, algorithm=algorithm, **options), x, w)
        return y, *pullback(dy)

    with recorded_plans() as plans:
        y, dx, dw = run(
            to_layout(case.x, last), reorder_weight(case.w, "OIK", layout), to_layout(case.y, last)
        )
    assert_close(y, to_layout(oracle.conv(case.x, case.w, **case.options), last))
    assert_close(dx, to_layout(oracle.data_grad(case.y, case.w, case.size, **case.options), last))
    expected = oracle.weight_grad(case.x, case.y, case.kernel, **case.options)
    assert_close(dw, reorder_weight(expected, "OIK", layout))
    assert len(plans) >= 3 and all(algorithm in (None, plan.algorithm) for _, plan in plans)
    return dict(plans)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seed", range(24))
def test_random_geometries(algorithm, seed):
    check_all_three_ops(random_case(seed, unit_stride=algorithm == "winograd"), algorithm)


HARD_LAYERS = {
    "kernel below stride": {"x": (2, 2, 9, 8), "w": (3, 2, 2, 1), "stride": 3},
    "common factor": {"x": (2, 4, 23), "w": (6, 2, 3), "stride": 4, "dilation": 2, "groups": 2},
    "patchify": {"x": (2, 3, 9, 8), "w": (4, 3, 4, 4), "stride": 4, "last": True},
    "reads only padding": {"x": (1, 2, 2), "w": (2, 2, 1), "stride": 9, "padding": 3},
    "crops everything": {"x": (1, 2, 3), "w": (2, 2, 2), "stride": 2, "padding": (-4, 6)},
    "long kernel": {"x": (1, 2, 140), "w": (2, 1, 101), "padding": 3, "groups": 2},
    "long strided kernel": {"x": (1, 1, 400), "w": (2, 1, 203), "stride": 2, "last": True},
    "wide kernel": {"x": (1, 2, 12, 11), "w": (2, 1, 11, 9), "padding": 1, "groups": 2},
    "groups of 8": {
        "x": (2, 24, 6, 7),
        "w": (24, 8, 3, 2),
        "padding": (2, -1),
        "groups": 3,
        "last": True,
    },
    "heavy weight": {"x": (1, 16, 4, 3), "w": (16, 16, 3, 4), "stride": 2, "padding": (2, 1)},
    "few windows": {
        "x": (1, 8, 3, 3),
        "w": (12, 8, 2, 2),
        "stride": 2,
        "padding": 1,
        "layout": "KIO",
    },
}


@pytest.mark.parametrize("algorithm", ["lax", "matmul", "direct"])
@pytest.mark.parametrize("name", HARD_LAYERS)
def test_hard_layers(rng, algorithm, name):
    check_all_three_ops(layer(rng, **HARD_LAYERS[name]), algorithm)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "shapes"),
    [
        ("winograd", {"x": (2, 3, 21, 18), "w": (4, 3, 7, 7), "stride": 2, "padding": 3}),
        ("winograd", {"x": (2, 4, 47), "w": (6, 2, 14), "stride": 3, "padding": 2, "groups": 2}),
        (
            "winograd",
            {"x": (1, 2, 9, 8, 7), "w": (3, 2, 3, 1, 2), "stride": 2, "padding": (-1, -1)},
        ),
    ],
)
def test_strided_layers_in_phases(rng, algorithm, shapes, last):
    case = layer(rng, **shapes, last=last, layout="KIO" if last else "OIK")
    plan = check_all_three_ops(case, algorithm)["data_grad"]
    assert plan.recipe.schedule.view.phase_count > 1


@pytest.fixture
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(matmul, "TILE_BYTES", 600)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        {"x": (2, 3, 41), "w": (2, 3, 7), "stride": 2, "padding": (3, -2)},
        {"x": (1, 3, 13, 6), "w": (3, 3, 4, 3), "padding": 2, "dilation": 2},
        {"x": (1, 2, 4, 11, 5), "w": (2, 2, 2, 3, 3), "padding": (0, 1)},
    ],
)
def test_tiles(rng, shapes, last):
    case = layer(rng, **shapes, last=last)
    for plan in check_all_three_ops(case, "matmul").values():
        assert steps(plan)["Product"].tiles > 2


@pytest.mark.parametrize(
    ("shapes", "chosen"),
    [
        ({"x": (2, 64, 22, 21), "w": (64, 64, 3, 3), "padding": 1}, "lax"),
        ({"x": (1, 64, 700), "w": (64, 64, 7), "padding": 9, "dilation": 3}, "lax"),
        ({"x": (2, 32, 14, 14), "w": (32, 2, 3, 3), "padding": 1, "groups": 16}, "direct"),
        ({"x": (2, 48, 9, 9), "w": (48, 1, 5, 5), "stride": 2, "groups": 48}, "direct"),
        ({"x": (1, 3, 96, 96), "w": (32, 3, 8, 8), "stride": 8}, "matmul"),
        ({"x": (2, 24, 5, 4, 3), "w": (32, 24, 3, 3, 3), "padding": 1, "last": True}, "matmul"),
        ({"x": (3, 80, 9, 8), "w": (60, 40, 1, 1), "groups": 2}, "matmul"),
    ],
)
def test_automatic_choice_on_realistic_layers(rng, shapes, chosen):
    with jconv.options(native=False):
        assert check_all_three_ops(layer(rng, **shapes), None)["conv"].algorithm == chosen
        check_all_three_ops(layer(rng, **{**shapes, "last": "last" not in shapes}), None)


@pytest.mark.parametrize("algorithm", ["matmul", "winograd"])
def test_long_windows_take_bounded_memory(algorithm):
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(12, 512, 300), (512, 64, 128)])
    conv = jax.jit(lambda x, w: jconv.conv(x, w, padding=64, groups=8, algorithm=algorithm))
    assert conv.lower(x, w).compile().memory_analysis().temp_size_in_bytes < 256 << 20


@every_algorithm
def test_empty_batch(rng, algorithm):
    x, w = np.zeros((0, 2, 5), np.float32), normal(rng, 2, 2, 3)
    for op, length in [(jconv.conv, 3), (jconv.conv_transpose, 7)]:
        y, pullback = jax.vjp(lambda w, op=op: op(x, w, algorithm=algorithm), w)
        assert y.shape == (0, 2, length)
        np.testing.assert_array_equal(pullback(y)[0], np.zeros_like(w))


@every_algorithm
def test_adjoint_identity(algorithm):
    case = random_case(7, unit_stride=algorithm == "winograd")
    x, w, y, options = case.x, case.w, case.y, {**case.options, "algorithm": algorithm}
    forward = np.vdot(jconv.conv(x, w, **options), y)
    assert_close(np.vdot(jconv.conv_grad_input(y, w, case.size, **options), x), forward, 1e-4)
    assert_close(np.vdot(jconv.conv_grad_weight(x, y, case.kernel, **options), w), forward, 1e-4)


@every_algorithm
@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
def test_non_finite_values_stay_in_their_example_and_group(rng, algorithm, op):
    x, w = normal(rng, 2, 4, 9), normal(rng, 4, 2, 3)
    x[0, 0, 8] = np.nan
    y = np.array(op(x, w, padding=1, groups=2, algorithm=algorithm))
    assert np.isnan(y[0, :2, 8]).all()
    assert np.isfinite(y[1]).all() and np.isfinite(y[0, 2:]).all()


@pytest.mark.parametrize("algorithm", ["lax", "matmul", "direct", None])
@pytest.mark.parametrize(("op", "stride"), [(jconv.conv, 1), (jconv.conv_transpose, 2)])
def test_non_finite_values_never_flow_back_in_time(rng, algorithm, op, stride):
    channels = 64 if algorithm is None else 2
    x, w = normal(rng, 1, channels, 1000), normal(rng, channels, channels, 3)
    x[..., 10] = np.inf
    causal = partial(op, stride=stride, padding="causal", algorithm=algorithm)
    ((_, plan),) = plans_of(causal, x, w)
    assert plan.algorithm == algorithm if algorithm else plan.algorithm != "winograd"
    y = np.array(causal(x, w))
    assert np.isfinite(y[..., : 10 * stride]).all() and not np.isfinite(y[..., 10 * stride]).any()


@pytest.mark.parametrize("shapes", [((1, 2, 600), (2, 32, 7)), ((1, 64, 1200), (64, 64, 31))])
def test_highest_precision_spreads_no_nan_past_the_kernel(rng, shapes):
    x, w = (normal(rng, *shape) for shape in shapes)
    x[..., 50] = np.nan
    y = jconv.conv_transpose(x, w, stride=2, padding=3, precision="highest")
    assert np.flatnonzero(np.isnan(y).any((0, 1))).tolist() == list(range(97, 97 + w.shape[-1]))


@pytest.mark.parametrize(
    ("op", "x", "w", "options", "convolutions"),
    [
        (jconv.conv, (8, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}, (1, 2)),
        (jconv.conv, (8, 64, 14, 14), (64, 1, 3, 3), {"groups": 64}, (1, 0)),
        (jconv.conv, (8, 64, 99), (64, 1, 3), {"groups": 64, "dilation": 8}, (0, 0)),
        (jconv.conv, (8, 3, 32, 32), (64, 3, 16, 16), {"stride": 16}, (1, 1)),
        (jconv.conv_transpose, (8, 64, 99), (64, 32, 4), {"stride": 2}, (0, 2)),
        (jconv.conv_transpose, (1, 64, 4, 4, 4), (64, 1, 3, 3, 3), {"stride": 2}, (0, 2)),
    ],
)
def test_cuda_keeps_lax_but_for_the_reported_cliffs(op, x, w, options, convolutions):
    def forward(x, w):
        return op(x, w, **options)

    operands = [jax.ShapeDtypeStruct(shape, "float32") for shape in (x, w)]
    for function, expected in zip(
        (forward, jax.grad(lambda *a: forward(*a).sum(), (0, 1))), convolutions, strict=True
    ):
        text = jax.export.export(jax.jit(function), platforms=["cuda"])(*operands).mlir_module()
        assert text.count("stablehlo.convolution") == expected
        assert "stablehlo.while" not in text


@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
@pytest.mark.parametrize("activation", [None, "relu", "silu", jax.nn.gelu])
@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_cuda_keeps_a_16_bit_layer_with_a_bias_in_16_bits(op, activation, dtype, name):
    layer = partial(op, padding=1, activation=activation)
    step = jax.value_and_grad(lambda *arrays: layer(*arrays).sum(), (0, 1, 2))
    shapes = [(8, 64, 14, 14), (64, 64, 3, 3), (64,)]
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    for function, count in [(layer, 1), (step, 3)]:
        text = jax.export.export(jax.jit(function), platforms=["cuda"])(*operands).mlir_module()
        types = re.findall(r"convolution.*x(\w+)>, tensor<\S*x(\w+)>\) -> \S*x(\w+)>", text)
        assert types == [(name,) * 3] * count


@pytest.mark.parametrize("activation", [None, "silu", jax.nn.gelu])
def test_the_values_of_a_gpus_16_bit_layer(monkeypatch, rng, activation):
    monkeypatch.setitem(primitives._PLATFORMS, "cpu", "gpu")
    x, w = (rng.integers(-40, 40, shape) / 16 for shape in [(1, 17, 23), (5, 17, 3)])
    bias, finish = np.arange(5) / 8, jax.nn.silu if activation == "silu" else activation or np.copy
    sums = oracle.conv(x, w, (1,), ((0, 0),), (1,))
    y = jconv.conv(*(array.astype("bfloat16") for array in (x, w, bias)), activation=activation)
    assert y.dtype == "bfloat16"
    assert_close(y, finish(sums + bias[None, :, None]), 2**-7)  # Two roundings.


@pytest.mark.parametrize(
    ("op", "x", "w", "options"),
    [
        (jconv.conv_transpose, (1, 1026, 224), (1026, 1, 1024), {"stride": 256}),
        (jconv.conv_transpose, (1, 64, 32, 32, 16), (64, 1, 3, 3, 3), {"stride": 2}),
        (jconv.conv_transpose, (1, 192, 8192), (192, 1, 12), {"stride": 2, "groups": 192}),
        (jconv.conv, (4, 96, 56, 56), (96, 1, 7, 7), {"padding": 3, "groups": 96}),
    ],
)
def test_cuda_makes_no_large_array(op, x, w, options):
    def step(x, w):
        y, pullback = jax.vjp(partial(op, **options), x, w)
        return y, *pullback(y)

    operands = [jax.ShapeDtypeStruct(shape, "float32") for shape in (x, w)]
    exported = jax.export.export(jax.jit(step), platforms=["cuda"])(*operands)
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", exported.mlir_module())
    largest = max(np.prod(list(map(int, shape.split("x")))) for shape in shapes)
    assert largest <= 4 * (np.prod(x) + np.prod(w) + exported.out_avals[0].size)
    assert "stablehlo.while" not in exported.mlir_module()


@pytest.mark.parametrize("last", [False, True])
def test_off_a_cpu_a_product_takes_one_row_of_the_kernel(rng, last):
    case = layer(
        rng, (2, 4, 7, 6, 5), (6, 2, 3, 2, 2), padding=(2, 1), dilation=2, groups=2, last=last
    )
    conv = partial(jconv.conv, **case.options, channels_last=last, algorithm="matmul")
    with (
        mock.patch.object(linear_op, "target_of", lambda _: Target("gpu")),
        recorded_plans() as plans,
    ):
        y = conv(to_layout(case.x, last), case.w)
    assert "RowByRow" in steps(plans[0][1])
    assert_close(y, to_layout(oracle.conv(case.x, case.w, **case.options), last))
