"""The compiler takes over jax.image.resize, with its numbers."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from harness import needs_native
from jax import P
from jax.sharding import AxisType, NamedSharding

import jconv

pytestmark = needs_native
LAX_FORMS = re.compile(r"stablehlo\.(dot_general|gather|scatter|transpose)")


def training(function):
    def step(x):
        y, pullback = jax.vjp(function, x)
        return y, *pullback(jnp.cos(y))

    return step


def text_of(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text()


@pytest.mark.parametrize("method", jax.image.ResizeMethod, ids=lambda method: method.name)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, 6, 5, 3), (2, 12, 17, 3)),
        ((2, 3, 21, 9), (2, 3, 8, 11)),
        ((40,), (13,)),
        ((3, 4, 5, 9), (5, 2, 7, 9)),
    ],
)
def test_each_method_and_its_gradient_is_one_call(rng, method, before, after):
    step = training(partial(jax.image.resize, shape=after, method=method, antialias=len(after) > 1))
    x, text = normal(rng, *before), text_of(jconv.accelerate(step), np.zeros(before, "f"))
    assert text.count("custom_call @jconv_native") == 2 and not LAX_FORMS.search(text)
    assert_close(jconv.accelerate(step)(x), jax.jit(step)(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "uint8", "complex64"])
@pytest.mark.parametrize("method", ["nearest", "cubic"])
def test_other_dtypes_and_every_axis(rng, dtype, method):
    resize = partial(jax.image.resize, shape=(3, 7, 9, 4, 6), method=method)
    with jax.enable_x64():
        x = rng.integers(0, 99, (2, 5, 4, 3, 4)).astype(dtype)
        ours, plain = jconv.accelerate(resize)(x), resize(x)
    assert ours.dtype == plain.dtype
    assert_close(ours, plain, {"bfloat16": 2**-6, "float64": 1e-14}.get(dtype, 1e-5))


def test_the_work_after_it_fuses(rng):
    def model(x, skip, scale):
        return jax.nn.relu(jax.image.resize(x, skip.shape, "bilinear") * scale + skip)

    def warped(x, grid, scale):
        return jnp.tanh(jconv.grid_sample(x, grid) * scale)

    x = normal(rng, 2, 4, 5, 6)
    for function, arrays, reason in [
        (model, (x, normal(rng, 2, 8, 10, 6), normal(rng, 1, 1, 1, 6)), "scale, residual, relu"),
        (model, (x, normal(rng, 2, 4, 9, 20), normal(rng, 1, 4, 1, 1)), "scale, residual, relu"),
        (warped, (x, normal(rng, 2, 3, 7, 2), normal(rng, 1, 4, 1, 1)), "scale, tanh"),
    ]:
        (record,) = jconv.explain(jconv.accelerate(function), *arrays)
        assert record.backend == "native" and record.reason.startswith(f"fused {reason};")
        assert_close(jconv.accelerate(function)(*arrays), function(*arrays))


def test_a_nan_stays_in_its_neighbourhood_under_enable():
    x = np.ones((1, 16, 16, 2), np.float32)
    x[0, 3, 3, 0] = np.nan
    jconv.enable()
    try:
        assert np.isnan(jax.image.resize(x, (1, 32, 32, 2), "bilinear")).sum() == 16
    finally:
        jconv.disable()
    assert np.isnan(jax.image.resize(x, (1, 32, 32, 2), "bilinear")).sum() == 32 * 32


def test_other_products_exports_and_other_platforms_stay_as_they_are(rng):
    def banded(x):
        return jconv.conv(x, x) + (x @ jnp.eye(9))[..., jnp.arange(9) // 2]

    x, resize = (
        normal(rng, 2, 2, 9),
        jconv.accelerate(partial(jax.image.resize, shape=(2, 2, 5), method="linear")),
    )
    assert {"dot_general", "gather"} <= set(LAX_FORMS.findall(text_of(jconv.accelerate(banded), x)))
    assert "jconv_native" not in jax.export.export(jax.jit(resize))(x).mlir_module()
    assert (
        "jconv_native" not in jax.jit(resize).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    )
    with jconv.options(native=False):
        assert "jconv_native" not in text_of(resize, x)


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_on_its_devices(rng, kind, method):
    mesh = jax.make_mesh(
        (2,), ("batch",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )
    x = normal(rng, 4, 30, 30, 8)

    def model(x):
        return jnp.tanh(jax.image.resize(x, (len(x), 60, 45, 8), method) + 0.5)

    step, specs = training(model), {"in_specs": P("batch"), "out_specs": P("batch")}
    step = jax.shard_map(step, mesh=mesh, **specs) if kind == "shard_map" else step
    expected, placed = training(model)(x), jax.device_put(x, NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        lowered = jax.jit(jconv.accelerate(step)).lower(placed)
        compiled = lowered.compile()
        assert_close(compiled(placed), expected)
    assert not LAX_FORMS.findall(lowered.as_text()) and "all-gather" not in compiled.as_text()
    assert compiled.as_text().count('"jconv_native') >= 2  # The tanh may be a map.
