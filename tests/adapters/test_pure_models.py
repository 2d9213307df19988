"""Models of Equinox, linen and Haiku train and are stored as they would be without `accelerate`."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close
from flax import linen
from flax.training.train_state import TrainState
from harness import needs_native
from training import STEPS, X, Y, assert_same_program, compilations

import jconv

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
OPTIMIZER = optax.sgd(0.1, 0.9)


def equinox_net():
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        layers: list

        def __init__(self):
            keys = jax.random.split(jax.random.key(0))
            self.layers = [
                eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0]),
                eqx.nn.BatchNorm(8, "batch", mode="batch"),
                jax.nn.relu,
                eqx.nn.Dropout(0.25),
                eqx.nn.Conv2d(8, 2, 3, padding=1, key=keys[1]),
            ]

        def __call__(self, x, state, key):
            first, norm, activation, dropout, last = self.layers
            x, state = norm(first(x.T), state)
            return last(dropout(activation(x), key=key)).T, state

    return eqx, *eqx.nn.make_with_state(Net)()


@pytest.mark.parametrize("place", ["model", "model under filter_jit", "layer", "step", "method"])
def test_equinox(place):
    def program(line):
        eqx, model, state = equinox_net()
        model = line(model) if "model" in place else model
        if place == "layer":
            model = eqx.tree_at(lambda m: m.layers[0], model, replace_fn=line)

        def run(model, state, key):
            call = line(model.__call__) if place == "method" else model
            keys = jax.random.split(key, len(X))
            y, state = jax.vmap(call, (0, None, 0), (0, None), axis_name="batch")(X, state, keys)
            return jnp.mean((y - Y) ** 2), state

        def step(model, state, moments, key):
            (loss, state), gradients = eqx.filter_value_and_grad(run, has_aux=True)(
                model, state, key
            )
            updates, moments = OPTIMIZER.update(gradients, moments)
            return loss, eqx.apply_updates(model, updates), state, moments

        step = line(step) if place == "step" else step if place == "model" else eqx.filter_jit(step)
        moments, losses = OPTIMIZER.init(eqx.filter(model, eqx.is_array)), []
        for key in jax.random.split(jax.random.key(1), STEPS):
            loss, model, state, moments = step(model, state, moments, key)
            losses.append(loss)
        assert losses[-1] < losses[0]
        served = run(eqx.nn.inference_mode(model), state, key)[0]
        return losses, eqx.filter(model, eqx.is_array), state, served

    assert_same_program(program)


def test_equinox_leaves_are_stored_as_before():
    eqx, model, _ = equinox_net()
    fast, file = jconv.accelerate(model), io.BytesIO()
    assert isinstance(fast, type(model))
    assert jax.tree.structure(fast) == jax.tree.structure(jconv.accelerate(fast))
    doubled = jax.tree.map(lambda leaf: 2 * leaf if eqx.is_inexact_array(leaf) else leaf, fast)
    eqx.tree_serialise_leaves(file, doubled)
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, model)
    np.testing.assert_array_equal(loaded.layers[0].weight, 2 * model.layers[0].weight)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train)(linen.Conv(8, (3, 3))(x))
        return linen.Dropout(0.25, deterministic=not train)(linen.relu(x))


class Net(linen.Module):
    wrap_block: object = None
    wrap_function: object = None

    @linen.compact
    def __call__(self, x, train):
        def head(x):
            return linen.Conv(2, (3, 3))(x)

        x = (self.wrap_block or (lambda block: block))(Block())(x, train)
        return self.wrap_function(head)(x) if self.wrap_function else head(x)


@pytest.mark.parametrize("place", ["model", "apply", "submodule", "function inside", "step"])
def test_linen(place):
    def program(line):
        model = Net(*(line if place == name else None for name in ("submodule", "function inside")))
        model = line(model) if place == "model" else model
        variables = model.init(jax.random.key(0), X, False)
        assert set(variables["params"]) == {"Block_0", "Conv_0"}
        apply = line(model.apply) if place == "apply" else model.apply

        def step(state, statistics, key):
            def loss(params):
                options = {"mutable": ["batch_stats"], "rngs": {"dropout": key}}
                y, changed = apply({"params": params, **statistics}, X, train=True, **options)
                return jnp.mean((y - Y) ** 2), changed

            (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
            return value, state.apply_gradients(grads=gradients), statistics

        step, losses = line(step) if place == "step" else step, []
        state = TrainState.create(apply_fn=apply, params=variables.pop("params"), tx=OPTIMIZER)
        with compilations("step") as found:
            for key in jax.random.split(jax.random.key(1), 6 if place == "step" else 2):
                loss, state, variables = step(state, variables, key)
                losses.append(loss)
        assert len(found) <= 3 and type(state.step) is int and losses[-1] < losses[0]
        return losses, state, variables, apply({"params": state.params, **variables}, X, False)

    assert_same_program(program)


def test_the_plain_linen_model_stays_plain():
    model = Net()
    variables = model.init(jax.random.key(0), X, False)
    fast = jconv.accelerate(model)
    assert isinstance(fast, Net) and not jconv.explain(model.apply, variables, X, False)
    assert len(jconv.explain(fast.apply, variables, X, False)) == 2
    assert_close(fast.bind(variables)(X, False), model.apply(variables, X, False))


@pytest.mark.parametrize("outer", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_haiku(outer):
    hk = pytest.importorskip("haiku")

    def forward(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(8, 3)(x), is_training=True)
        return hk.Conv2D(2, 3)(hk.dropout(hk.next_rng_key(), 0.25, jax.nn.relu(x)))

    def program(line):
        net = hk.transform_with_state(line(forward))
        (params, state), losses = net.init(jax.random.key(0), jnp.asarray(X)), []

        def loss(params, state, key):
            y, state = net.apply(params, state, key, jnp.asarray(X))
            return jnp.mean((y - Y) ** 2), state

        step = outer(jax.value_and_grad(loss, has_aux=True))
        for key in jax.random.split(jax.random.key(1), STEPS):
            (value, state), gradients = step(params, state, key)
            params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)
            losses.append(value)
        return losses, params, state

    assert_same_program(program)
