"""A weight that a program closes over is packed once, when the program is compiled."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal
from harness import needs_native
from jax import lax

import jconv
from jconv._src.core import rates

pytestmark = needs_native


def conv(x, w, stride=1, groups=1):
    return lax.conv_general_dilated(x, w, (stride, stride), [(1, 1)] * 2, None, None, None, groups)


def packed(function, *arrays):
    """The number of packed weights among the constants of the program that XLA is given."""
    text = jax.jit(lambda *a: jconv.accelerate(function)(*a)).lower(*arrays).as_text()
    return len(re.findall(r'constant dense<"0x\w+"> : tensor<\d+xui8>', text))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("shape", "stride", "groups", "algorithm"),
    [
        ((70, 72, 3, 3), 1, 1, "blocked"),
        ((70, 72, 3, 3), 2, 1, "blocked"),
        ((70, 72, 3, 3), 1, 1, "winograd"),
        ((144, 36, 3, 3), 1, 2, "blocked"),
        ((70, 72, 3, 3), 1, 1, "planar"),
    ],
)
def test_a_layer_and_its_data_gradient(rng, shape, stride, groups, algorithm, dtype):
    with jax.enable_x64(dtype == "float64"), jconv.options(algorithm=algorithm):
        x, w = (jnp.asarray(normal(rng, *s) / 8, dtype) for s in [(2, 72, 20, 20), shape])

        def step(x):
            y, pullback = jax.vjp(lambda x: conv(x, w, stride, groups), x)
            return y, *pullback(y)

        y, dx = (np.asarray(a, float) for a in jconv.accelerate(step)(x))
        assert packed(step, x) == 2
    window = {
        "stride": (stride,) * 2,
        "dilation": (1, 1),
        "padding": ((1, 1),) * 2,
        "groups": groups,
    }
    x, w, tolerance = (
        np.asarray(x, float),
        np.asarray(w, float),
        1e-2 if dtype == "bfloat16" else 2e-5,
    )
    assert_close(y, oracle.conv(x, w, **window), tolerance)
    assert_close(dx, oracle.data_grad(y, w, (20, 20), **window), tolerance)


@pytest.fixture
def arrays(rng):
    return normal(rng, 1, 64, 12, 12), normal(rng, 64, 64, 3, 3) / 24


def test_so_is_the_work_that_leads_to_it(arrays):
    x, w = arrays
    steps = jnp.asarray(np.round(w * 500), jnp.int8)

    def model(x):
        v = steps.astype(x.dtype) / 500
        return jax.nn.relu(conv(x, v / jnp.sqrt((v * v).sum((1, 2, 3), keepdims=True))) + x)

    assert_close(jconv.accelerate(model)(x), jax.jit(model)(x))
    assert packed(model, x) == 1
    *_, record = jconv.explain(jconv.accelerate(model), x)
    assert "read packed" in record.plan and record.shapes[1] == w.shape


def test_a_weight_that_is_read_elsewhere_too(arrays):
    x, w = arrays

    def model(x):
        return conv(conv(x, w), w), w

    assert_close(jconv.accelerate(model)(x), model(x))
    assert packed(model, x) == 1


def test_inside_another_jit(arrays):
    x, w = arrays
    inner = jax.jit(lambda x: conv(x, w))
    assert_close(jconv.accelerate(lambda x: inner(x) + 1)(x), conv(x, w) + 1)
    assert packed(lambda x: inner(x) + 1, x) == 1


def test_constants_keep_their_places_when_nodes_change_order(rng):
    """From JAX 0.12 on they are arguments, which are known by their order."""
    x, w, *shifts = normal(rng, 4, 8, 32, 32), normal(rng, 8, 8, 3, 3), *normal(rng, 2, 4, 8, 1, 32)
    first, second = (jax.jit(lambda y, shift=shift: y + shift) for shift in shifts)

    def model(x, w):
        y = conv(x, w)
        return first(jnp.sin(y).sum(2, keepdims=True)), second(y)

    assert_close(jconv.accelerate(model)(x, w), model(x, w), 1e-4)
    assert jconv.explain(jconv.accelerate(model), x, w)[-1].op == "elementwise"


def test_what_can_change_is_read_on_each_call(arrays):
    x, w = arrays
    reference = jax.new_ref(jnp.asarray(w))
    model = jax.jit(jconv.accelerate(lambda x, gain: conv(conv(x, reference[...]), gain * w)))
    first = model(x, 1.0)
    reference[...] *= 2
    assert_close(model(x, 3.0), 6 * first)


def test_the_same_weights_give_the_same_program(arrays):
    x, w = arrays[0], arrays[1][:61]
    texts = {jconv.accelerate(lambda x: conv(x, w)).lower(x).as_text() for _ in range(3)}
    assert len(texts) == 1 and packed(lambda x: conv(x, w), x)


def test_the_packed_weights_keep_to_their_budget(arrays, monkeypatch):
    x, w = np.tile(arrays[0], (4, 1, 4, 4)), arrays[1]
    with jconv.options(algorithm="winograd"):
        assert packed(lambda x: conv(x, w), x)
        monkeypatch.setattr(rates, "SPARE_PACKED_BYTES", 0)
        assert not packed(lambda x: conv(x, w), x)
