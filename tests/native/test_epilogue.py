"""Bias and activation run inside the kernel, and JAX's transformations see through them."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, layer, normal
from harness import NATIVE, Task, cpu_with, native_recipes, needs_native
from layers import SEEDS, random_layer, with_random_tile
from transformations import TRANSFORMS

import jconv
from jconv._src.backends.native.runtime import library
from jconv._src.core.formula import OPERAND, Formula, Operand, Term

pytestmark = needs_native


def sigmoid(y):
    return np.exp(-np.logaddexp(0, -y))


ACTIVATIONS = {
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "silu": lambda y: y * sigmoid(y),
    jconv.Clip(-0.5, np.inf): lambda y: np.maximum(y, -0.5),
    jconv.LeakyRelu(0.1): lambda y: np.where(y > 0, y, 0.1 * y),
}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)


@every_activation
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_kernel_applies_it(rng, activation, lanes):
    for name, last in zip(NATIVE, (False, False, True, True), strict=True):
        case = layer(rng, (1, 19, 9, 21), (19, 1, 3, 3), padding=1, groups=19, last=last)
        task = Task(case, "conv", epilogue=Formula.of(1, activation), bias=normal(rng, 19))
        result = task.run(task.plan(name, cpu_with(lanes)).recipe)
        assert_close(result, ACTIVATIONS[activation](task.expected()))


@every_activation
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_is_accurate_over_the_whole_range(activation, dtype):
    if np.finfo(np.longdouble).eps == np.finfo(dtype).eps:
        pytest.skip("this system has no wider type for the reference")
    magnitudes = np.concatenate(
        [np.logspace(-30, 30, 500), np.linspace(0, 80, 1500), [np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    with jax.enable_x64():
        y = jconv.conv(
            x[None], np.ones((1, 1, 1), dtype), activation=activation, algorithm="planar"
        )
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[activation](x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(y[0], expected, 4 * np.finfo(dtype).eps, 1e-35)


@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
def test_the_program_is_one_call(rng, op):
    arrays = normal(rng, 2, 4, 9, 9), normal(rng, 4, 4, 3, 3), normal(rng, 4)
    text = (
        jax.jit(lambda *a: op(*a, stride=2, activation="silu")).lower(*arrays).compile().as_text()
    )
    assert text.count("custom-call(") == 1 and "fusion(" not in text


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", jconv.Clip(-1, 1), None], ids=str)
def test_transformations(rng, activation, transform):
    def fused(x, w):
        return jconv.conv(x, w, w[:, 0, 0], padding=1, activation=activation)

    def apart(x, w):
        y = jax.lax.conv(x, w, (1,), "SAME") + w[None, :, :1, 0]
        return (
            getattr(jax.nn, activation)(y)
            if isinstance(activation, str)
            else (activation or jnp.copy)(y)
        )

    x, w = normal(rng, 2, 3, 7), normal(rng, 4, 3, 3)
    for outer in ("jit", "grad"):
        results = [TRANSFORMS[outer](TRANSFORMS[transform](f))(x, w) for f in (fused, apart)]
        assert_close(*results, 1e-4)


def test_a_layer_is_linear_in_weight_and_bias_together(rng):
    x, w, bias, dy = (
        normal(rng, 2, 3, 7),
        normal(rng, 4, 3, 3),
        normal(rng, 4),
        normal(rng, 2, 4, 5),
    )
    dw, dbias = jax.linear_transpose(lambda w, bias: jconv.conv(x, w, bias), w, bias)(dy)
    assert_close(
        (dw, dbias), (oracle.weight_grad(x, dy, (3,), (1,), ((0, 0),), (1,)), dy.sum((0, 2)))
    )


@pytest.mark.parametrize("op", [jconv.conv, jconv.conv_transpose])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_kernel_reads_narrow_operands_as_they_are(rng, op, dtype):
    x, axis = normal(rng, 2, 6, 9).astype(dtype), int(op is jconv.conv_transpose)
    w = jconv.quant.quantize(normal(rng, 6, 6, 3), axis=axis)
    text = jax.jit(op).lower(x, w).compile().as_text()
    assert (
        text.count("custom-call(") == 1
        and "f32[6,6,3]" not in text
        and (dtype == np.float32 or "f32[2,6" not in text)
    )

    def step(x, scale, dequantized):
        def loss(x, scale):
            weight = jconv.quant.QArray(w.values, scale, w.zero_point, axis)
            return op(x, weight.dequantize() if dequantized else weight, out_dtype="float32").sum()

        return jax.value_and_grad(loss, (0, 1))(x, scale)

    assert_close(
        step(x, w.scale, False), step(x, w.scale, True), 1e-5 if dtype == np.float32 else 1e-2
    )


@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_any_float_type_makes_any_other(rng, dtype, out_dtype):
    case = layer(rng, (2, 3, 40), (5, 3, 3))
    x, w = case.x.astype(dtype), case.w.astype(dtype)
    with jax.enable_x64():
        y = jconv.conv(x, w, out_dtype=out_dtype, algorithm="planar")
    expected = oracle.conv(x.astype(float), w.astype(float), **case.options)
    assert y.dtype == out_dtype
    assert_close(y, expected, max(float(jnp.finfo(y.dtype).eps), 1e-6))


def test_a_tile_with_one_channel_of_each_group_gets_its_own_bias(rng):
    case = layer(rng, (1, 40, 50), (80, 1, 3), groups=40, last=True)
    task = Task(case, "conv", epilogue=Formula.of(1), bias=normal(rng, 80))
    recipe = task.plan("planar", cpu_with(8)).recipe
    form = replace(recipe.schedule.form, made_at_once=1)
    schedule = type(recipe.schedule)(form, (40, 1, *form.view.sizes[2:]))
    assert_close(task.run(replace(recipe, schedule=schedule)), task.expected())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_the_error_functions_are_accurate(name, dtype):
    magnitudes = np.concatenate(
        [np.logspace(-30, 30, 200), np.linspace(0, 9, 900), [np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)

    @jconv.accelerate
    def layer(x):
        return getattr(jax.lax, name)(jconv.conv(x, np.ones((1, 1, 1), dtype), algorithm="planar"))

    with jax.enable_x64():
        assert jconv.explain(layer, x[None])[0].reason.startswith(f"fused {name}")
        y = layer(x[None])
    expected = np.vectorize(getattr(math, name))(x.astype(float))
    np.testing.assert_allclose(y[0], expected, 1e-5 if dtype == np.float32 else 1e-12, 1e-35)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_every_kernel_reads_a_residual_at_its_own_cell(seed):
    rng = np.random.default_rng(seed)
    case, terms = random_layer(rng), (Term(OPERAND), Term("max", (0, 1)))
    formula = Formula(terms, (Operand(tuple(range(case.x.ndim)), "float16"),))
    task = Task(case, ["conv", "data_grad"][seed % 2], epilogue=formula)
    residual = normal(rng, *task.problem.shapes[2]).astype(np.float16)
    residual.flat[0] = np.nan
    expected = np.maximum(task.expected(), residual)
    for recipe in native_recipes(task.problem, cpu_with(int(rng.choice([4, 8, 16])))):
        result = task.run(with_random_tile(rng, recipe), at_end=seed % 4, extras=[residual])
        np.testing.assert_allclose(
            result, expected, 0, 1e-5 * np.nanmax(np.abs(expected), initial=1)
        )


SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan] * 7, np.float32)
IN_LAX = {
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6", "silu", "sigmoid", "hard_swish")},
    **{name: getattr(jax.lax, name) for name in ("tanh", "erf", "erfc", "abs", "neg")},
    "gelu": jax.nn.gelu,
    "exact gelu": lambda y: jax.nn.gelu(y, approximate=False),
    "leaky relu": jax.nn.leaky_relu,
    "clip": lambda y: jnp.clip(y, -1, 0),
    "max with 0 first": lambda y: jax.lax.max(0.0, y),
    "max with -0": lambda y: jax.lax.max(y, -0.0),
    "min with -0": lambda y: jax.lax.min(y, -0.0),
    "max of two values": lambda y: jax.lax.max(y, -y),
    "min of two values": lambda y: jax.lax.min(y, -y),
}


def assert_same_bits(actual, expected):
    """Which NaN an operation makes is up to the CPU."""
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(a) & ~np.isnan(a) for a in (actual, expected)))


@pytest.mark.parametrize("name", IN_LAX)
def test_fused_activations_give_laxs_bits_on_zeros_infs_and_nans(name):
    def model(x, w, scales):
        return IN_LAX[name](jax.lax.conv(x, w, (1,), "SAME") * scales)

    arrays = (
        np.ones((1, 2, 35), np.float32),
        np.ones((2, 2, 3), np.float32),
        np.tile(SPECIAL, (1, 2, 1)),
    )
    compiled = jax.jit(jconv.accelerate(model)).lower(*arrays).compile()
    assert "jconv_native" in compiled.as_text() and "fusion(" not in compiled.as_text()
    assert_same_bits(compiled(*arrays), jax.jit(model)(*arrays))


@pytest.mark.parametrize("algorithm", ["planar", "direct"])
@pytest.mark.parametrize("activation", ["relu", "relu6", jconv.Clip(0, 1)], ids=str)
def test_a_named_clamp_at_0_gives_no_negative_zero(activation, algorithm):
    x, w = np.full((1, 1, 20), -1e-30, np.float32), np.full((1, 1, 1), 1e-30, np.float32)
    assert np.signbit(jconv.conv(x, w, algorithm=algorithm)).all()
    assert not np.signbit(jconv.conv(x, w, activation=activation, algorithm=algorithm)).any()


def test_a_new_number_compiles_no_kernel(rng):
    x, w = normal(rng, 1, 3, 20), normal(rng, 4, 3, 3)
    y, counts = oracle.conv(x, w, (1,), ((0, 0),), (1,)), set()
    for n in (0.25, 0.3, 1.5):

        def model(x, w, n=n):
            return jnp.minimum(jax.lax.conv(x, w, (1,), "VALID") * n - n, 1 / n)

        assert_close(jconv.accelerate(model)(x, w), np.minimum(y * n - n, 1 / n))
        assert_close(jconv.conv(x, w, activation=jconv.Clip(-n, n)), y.clip(-n, n))
        assert_close(jconv.conv(x, w, activation=jconv.LeakyRelu(n)), np.where(y > 0, y, n * y))
        counts.add(len(library.requested))
    assert len(counts) == 1
