"""Unmodified models of Flax, Equinox and Keras, under `accelerate` and after `enable`."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cases import assert_close, normal
from compiled import has_convolution
from harness import needs_native

import jconv
from jconv._src.graph.preparing.shelf import Shelf

pytestmark = needs_native


def linen_model(x):
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = partial(nn.BatchNorm, use_running_average=True)
            x = nn.max_pool(nn.relu(norm()(nn.Conv(8, (3, 3), 2, use_bias=False)(x))), (2, 2))
            x = nn.gelu(x + norm()(nn.Conv(8, (3, 3), feature_group_count=8)(x)))
            return nn.avg_pool(nn.hard_swish(nn.ConvTranspose(4, (4, 4), 2)(x)), (2, 2))

    return Model().apply, Model().init(jax.random.key(0), x)


def nnx_model(x):
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(3, 8, (3, 3), 2, padding="CIRCULAR", rngs=rngs)
            self.norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
            self.second = nnx.Conv(8, 8, (3, 3), kernel_dilation=2, rngs=rngs)
            self.last = nnx.ConvTranspose(8, 4, (3, 3), 2, transpose_kernel=True, rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.relu(self.norm(self.first(x))), (2, 2))
            return nnx.hard_swish(self.last(nnx.gelu(self.second(x) + x)))

    graph, state = nnx.split(Model(nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox_model(x):
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        eqx.nn.Conv2d(3, 8, 3, 2, 1, key=keys[0]),
        eqx.nn.Conv2d(8, 8, 3, padding="SAME", groups=2, key=keys[1]),
        eqx.nn.ConvTranspose2d(8, 4, 3, 2, key=keys[2]),
    )

    def one_example(layers, x):
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(layers[0](x.T)))
        return eqx.nn.AvgPool2d(2)(jax.nn.hard_swish(layers[2](jax.nn.gelu(x + layers[1](x)))))

    return jax.vmap(one_example, (None, 0)), layers


def keras_model(x):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layers, inputs = keras.layers, keras.Input(x.shape[1:])
    y = layers.BatchNormalization()(layers.Conv2D(8, 3, 2, use_bias=False)(inputs))
    y = layers.MaxPooling2D()(layers.ReLU(6.0)(y))
    y = layers.Activation("gelu")(layers.Add()([y, layers.DepthwiseConv2D(3, padding="same")(y)]))
    y = layers.LeakyReLU(0.1)(layers.SeparableConv2D(8, 3, padding="same")(y))
    y = layers.Conv2DTranspose(4, 3, 2, activation="hard_swish")(y)
    model = keras.Model(inputs, layers.AveragePooling2D(2, padding="same")(y))
    variables = model.trainable_variables, model.non_trainable_variables
    return lambda state, x: model.stateless_call(*state, x)[0], jax.tree.map(jnp.asarray, variables)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("build", [linen_model, nnx_model, equinox_model, keras_model])
def test_values_and_gradients(rng, build):
    x = normal(rng, 2, 14, 14, 3)
    apply, state = build(x)
    state = jax.tree.map(lambda leaf: leaf + 0.1 * normal(rng, *leaf.shape), state)

    def training(apply):
        return jax.value_and_grad(lambda state, x: jnp.sin(apply(state, x)).sum(), (0, 1))

    expected = jax.jit(training(apply))(state, x)
    assert has_convolution(apply, state, x)
    assert_close(jconv.accelerate(apply)(state, x), apply(state, x))
    for step in (training(jconv.accelerate(apply)), jconv.accelerate(training(apply))):
        assert_close(jax.jit(step)(state, x), expected, 1e-4)
        assert not has_convolution(step, state, x)
    try:
        jconv.enable()
        assert_close(jax.jit(training(apply))(state, x), expected, 1e-4)
        assert not has_convolution(training(apply), state, x)
    finally:
        jconv.disable()

    records = jconv.explain(jconv.accelerate(apply), state, x)
    assert {record.backend for record in records} == {"native"} and "max_pool" in [
        r.op for r in records
    ]
    fused = [record.reason.split(";")[0] for record in records if record.reason.startswith("fused")]
    assert fused[0].endswith(("relu", "relu6")) and fused[1].endswith("residual, gelu")
    assert fused[-1] == "fused bias, hard_swish"


def wide_nnx():
    nnx = pytest.importorskip("flax.nnx")
    model = jconv.accelerate(nnx.Conv(64, 64, (3, 3), use_bias=False, rngs=nnx.Rngs(0)))

    def doubled():
        model.kernel[...] *= 2
        return model

    return model, doubled


def wide_equinox():
    eqx = pytest.importorskip("equinox")
    model = jconv.accelerate(eqx.nn.Conv3d(1, 400, 3, use_bias=False, key=jax.random.key(0)))
    return model, lambda: jax.tree.map(lambda weight: 2 * weight, model)


def wide_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layer = keras.layers.Conv2D(64, 3, use_bias=False)
    model = jconv.accelerate(keras.Sequential([keras.Input((6, 6, 64)), layer]))

    def doubled():
        layer.kernel.assign(2 * layer.kernel)
        return model

    return model, doubled


@pytest.mark.parametrize("build", [wide_nnx, wide_equinox, wide_keras])
def test_a_model_packs_its_own_weights_once(rng, build, monkeypatch):
    packings, fill = [], Shelf.fill
    monkeypatch.setattr(Shelf, "fill", lambda *args: packings.append(fill(*args)))
    (model, doubled), x = build(), normal(rng, 1, 6, 6, 64)
    first, *_ = (model(x) for _ in range(3))
    assert len(packings) == 1
    assert_close(doubled()(x), 2 * first)
    assert len(packings) == 2
