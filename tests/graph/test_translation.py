"""Each convolution that lax or its differentiation emits gets the right op, in every way in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal, random_case
from compiled import lax_ops
from harness import needs_native
from jax import lax
from plans import plans_of

import jconv


@pytest.fixture
def enabled():
    jconv.enable()
    yield
    jconv.disable()


def random_convolution(seed):
    """With any order of axes, strides or input dilation, and feature or batch groups."""
    case, rng = random_case(seed, min_padding=-1), np.random.default_rng(seed)
    o, ndim, x = case.options, case.x.ndim, case.x
    specs = [tuple(range(ndim)) if seed // 2 % 2 else (0, ndim - 1, *range(1, ndim - 1))] * 3
    if seed % 5 == 0:
        specs = [tuple(rng.permutation(ndim).tolist()) for _ in range(3)]
    groups = {"feature_group_count": o["groups"]}
    if seed % 7 == 0:
        groups, x = {"batch_group_count": o["groups"]}, x.reshape(-1, case.w.shape[1], *case.size)
    strides = ([1] * len(case.size), o["stride"]) if seed % 2 else (o["stride"], None)
    numbers = lax.ConvDimensionNumbers(*specs)

    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, strides[0], o["padding"], strides[1], o["dilation"], numbers, **groups
        )

    return convolve, x.transpose(np.argsort(specs[0])), case.w.transpose(np.argsort(specs[1]))


def training(function):
    def step(x, w):
        y, pullback = jax.vjp(function, x, w)
        return y, *pullback(jnp.cos(y))

    return step


@pytest.mark.parametrize("seed", range(900, 942))
def test_a_layer_and_its_gradients(seed):
    convolve, x, w = random_convolution(seed)
    step = training(convolve)
    assert_close(jconv.accelerate(step)(x, w), jax.jit(step)(x, w), 5e-5)
    records = [r for r in jconv.explain(jconv.accelerate(step), x, w) if r.op != "elementwise"]
    assert len(records) == 3 and not any("left to lax" in record.reason for record in records)


@pytest.mark.parametrize("seed", range(950, 958))
def test_gradients_per_example_and_of_second_order(seed):
    convolve, x, w = random_convolution(seed)

    def step(x, w):
        per_example = jax.vmap(training(convolve), (0, None))(jnp.stack([x, x * x]), w)
        return per_example, training(lambda x, w: training(convolve)(x, w)[2])(x, w)

    assert_close(jconv.accelerate(step)(x, w), jax.jit(step)(x, w), 2e-4)


@needs_native
@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("numbers", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize(
    "options",
    [{}, {"window_strides": (2, 2)}, {"feature_group_count": 4}, {"lhs_dilation": (2, 2)},
     {"lhs_dilation": (2, 2), "rhs_dilation": (2, 2), "feature_group_count": 2}],
    ids=str,
)  # fmt: skip
def test_enable_runs_a_weight_gradient_as_one(enabled, options, numbers, size):
    sizes = {"N": 3, "C": 4, "O": 4, "I": 4 // options.get("feature_group_count", 1)}
    x, w = (
        np.ones([sizes.get(letter, spatial) for letter in layout], np.float32)
        for layout, spatial in zip(numbers, (size, 3), strict=False)
    )
    options = {"window_strides": (1, 1), "padding": [(1, 1)] * 2, **options}
    step = training(
        lambda x, w: lax.conv_general_dilated(x, w, dimension_numbers=numbers, **options)
    )
    plans = plans_of(step, x, w)
    assert [op for op, _ in plans].count("weight_grad") == 1
    assert {plan.recipe.schedule.view.problem.geometry.kernel for _, plan in plans} == {(3, 3)}
    assert not lax_ops(step, x, w)


@pytest.mark.parametrize("seed", range(960, 966))
def test_enable_gives_the_values_of_lax(seed):
    convolve, x, w = random_convolution(seed)
    step = jax.jit(training(convolve))
    expected, jaxpr = step(x, w), str(jax.make_jaxpr(step)(x, w))
    try:
        jconv.enable()
        jconv.enable()
        assert plans_of(step, x, w) and str(jax.make_jaxpr(step)(x, w)) == jaxpr
        assert_close(step(x, w), expected, 5e-5)
    finally:
        jconv.disable()
        jconv.disable()
    assert not plans_of(step, x, w)


def plain(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


@needs_native
def test_enable_acts_on_a_function_that_was_compiled_before(rng):
    x, w, compiled = normal(rng, 1, 8, 6, 6), normal(rng, 8, 8, 3, 3), jax.jit(plain)
    compiled(x, w)
    for switch, is_native in [(jconv.enable, True), (jconv.disable, False)]:
        switch()
        assert ("jconv_native" in compiled.lower(x, w).as_text()) == is_native


@needs_native
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_lax_and_xla_keep_their_meaning(enabled, rng, dtype):
    x, w = normal(rng, 1, 16, 6, 6).astype(dtype), normal(rng, 16, 16, 3, 3).astype(dtype)

    def named(x, w):
        return jconv.conv(x, w, padding=1, algorithm="lax")

    count = len(lax_ops(named, x, w))
    assert count and "jconv_native" not in jax.jit(named).lower(x, w).as_text()
    if dtype == np.float32:  # The two look alike to JAX's cache of lowerings.
        assert len(lax_ops(lambda x, w: (named(x, w), plain(x, w), named(x, w)), x, w)) == count
    with jconv.options(native=False):
        assert "jconv_native" not in jax.jit(plain).lower(x, w).as_text()
        assert_close(jax.jit(plain)(x, w), named(x, w))
    with jconv.options(algorithm="matmul"):
        assert [plan.algorithm for _, plan in plans_of(plain, x, w)] == ["matmul"]


def test_an_export_needs_no_jconv(enabled, rng):
    x, w = normal(rng, 1, 2, 6, 6), normal(rng, 2, 2, 3, 3)
    for function in (plain, jconv.accelerate(lambda x, w: jax.nn.relu(plain(x, w)))):
        exported = jax.export.export(jax.jit(function))(x, w)
        assert "jconv_native" not in exported.mlir_module()
        assert_close(exported.call(x, w), function(x, w))


def test_what_has_no_form_stays_with_lax(enabled):
    x = jnp.arange(5).reshape(1, 1, 5)
    assert lax.conv(x, x[..., 1:3], (1,), "VALID").ravel().tolist() == [2, 5, 8, 11]
    x = x.astype(np.float32)
    y = lax.conv_general_dilated(x, x[..., 1:3], (2,), [(0, 0)], (3,))
    assert y.ravel().tolist() == [0, 2, 0, 2, 6, 0]


def test_the_drop_in_may_be_assigned_over_lax(monkeypatch, rng):
    x, w = normal(rng, 1, 16, 7, 5), normal(rng, 16, 16, 3, 3)
    expected = plain(x, w)
    monkeypatch.setattr(lax, "conv_general_dilated", jconv.lax.conv_general_dilated)
    monkeypatch.setattr(lax, "conv_transpose", jconv.lax.conv_transpose)
    for algorithm in (None, "lax"):
        with jconv.options(algorithm=algorithm):
            assert_close(lax.conv_general_dilated(x, w, (1, 1), "SAME"), expected)
    assert (
        lax.conv_transpose(x, w.T, (2, 2), "SAME", None, ("NCHW", "HWIO", "NCHW")).size
        == 4 * x.size
    )
