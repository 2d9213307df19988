"""A channels-first model changes its layout only at its ends."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from harness import needs_native
from jax import lax

import jconv
from jconv._src.graph import layouts

pytestmark = needs_native


def network(x, weights, precision=None):
    def layer(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", precision=precision)
        return jnp.tanh(y * w.sum((1, 2, 3)).reshape(1, -1, 1, 1))

    x = layer(x, weights[0])
    y = layer(layer(x, weights[1]), weights[2]) + x
    y = y * jax.nn.sigmoid(y.mean((2, 3), keepdims=True))
    y = lax.reduce_window(y, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    y = jnp.concatenate([jax.image.resize(y, x.shape, "linear"), x], 1)
    return layer(y, weights[3]).mean((2, 3))


def own_network(x, weights):
    for w in weights[:3]:
        x = jconv.avg_pool(jconv.conv(x, w, w[:, 0, 0, 0], padding=1, activation="silu"), 2)
    return jconv.conv_transpose(x, weights[1], weights[2][:, 0, 0, 0], 2).mean((2, 3))


@pytest.fixture
def arrays(rng):
    shapes = [(64, 3, 3, 3), (64, 64, 3, 3), (64, 64, 3, 3), (64, 128, 3, 3)]
    return normal(rng, 2, 3, 32, 32), [normal(rng, *s) / np.prod(s[1:]) ** 0.5 for s in shapes]


def are_last(function, *arrays):
    records = jconv.explain(jconv.accelerate(function), *arrays)
    return {record.shapes[0][1] not in (3, 64, 128) for record in records if "conv" in record.op}


def test_only_the_image_is_transposed(arrays):
    assert_close(jconv.accelerate(network)(*arrays), jax.jit(network)(*arrays), 5e-5)
    text = jconv.accelerate(network).lower(*arrays).as_text()
    assert re.findall(r"stablehlo.transpose.*-> tensor<(\w+)>", text) == ["2x32x32x3xf32"]
    assert are_last(network, *arrays) == {True}


@pytest.mark.parametrize("model", [network, own_network])
def test_the_gradient_of_the_image(arrays, model, monkeypatch):
    monkeypatch.setattr(layouts, "is_cheaper", lambda *_: True)
    step = jax.value_and_grad(lambda *arrays: jnp.sin(model(*arrays)).sum())
    with jconv.options(native=False):
        expected = jax.jit(step)(*arrays)
    assert_close(jconv.accelerate(step)(*arrays), expected, 2e-4)
    assert are_last(step, *arrays) == {True}


def test_it_stays_where_each_layer_would_need_transposes(arrays):
    def model(x, weights):
        for w in weights[:3]:
            x = jnp.cumsum(lax.conv(x, w, (1, 1), "SAME"), 1)
        return x

    assert are_last(model, *arrays) == {False}


def test_it_stays_where_no_batch_may_change_a_bit(arrays):
    assert are_last(lambda *arrays: network(*arrays, "highest"), *arrays) == {False}
