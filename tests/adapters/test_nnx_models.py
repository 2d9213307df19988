"""An NNX model trains, changes mode and is stored as it would be without `accelerate`."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close
from flax import nnx
from harness import needs_native
from training import STEPS, X, Y, assert_same_program, compilations

import jconv

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.conv(x))))


class Net(nnx.Module):
    def __init__(self, wrap=lambda block: block):
        rngs = nnx.Rngs(0)
        self.block, self.head = wrap(Block(rngs)), nnx.Conv(8, 2, (3, 3), rngs=rngs)

    def __call__(self, x):
        return self.head(self.block(x))

    def features(self, x):
        return self.block(x)


def loss_of(model, x):
    return jnp.mean((model(x) - Y) ** 2)


def step_with(loss):
    def step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        optimizer.update(model, gradients)
        return value

    return step


def train(model, step):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X) for _ in range(STEPS)]
    assert losses[-1] < losses[0] and model.block.dropout.rngs.count[...] == STEPS
    model.eval()
    return losses, nnx.state(model), nnx.state(optimizer), model(X)


def with_decorated_call(line):
    class Decorated(Net):
        __call__ = line(Net.__call__)

    return Decorated()


class Jitted(Net):
    __call__ = nnx.jit(Net.__call__)


STEP = step_with(loss_of)
PROGRAMS = {
    "in place of nnx.jit": lambda line: train(Net(), line(STEP)),
    "with donation": lambda line: train(
        Net(), line(STEP, donate_argnums=(0, 1)) if line is jconv.accelerate else nnx.jit(STEP)
    ),
    "over nnx.jit": lambda line: train(Net(), line(nnx.jit(STEP))),
    "under nnx.jit": lambda line: train(Net(), nnx.jit(line(STEP))),
    "loss": lambda line: train(Net(), step_with(line(loss_of))),
    "loss under nnx.jit": lambda line: train(Net(), nnx.jit(step_with(line(loss_of)))),
    "__call__": lambda line: train(with_decorated_call(line), STEP),
    "model": lambda line: train(line(Net()), STEP),
    "model with a jitted __call__": lambda line: train(line(Jitted()), STEP),
    "model under nnx.jit": lambda line: train(line(Net()), nnx.jit(STEP)),
    "submodule": lambda line: train(Net(line), nnx.jit(STEP)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_training(name):
    assert_same_program(PROGRAMS[name])


@pytest.mark.parametrize(
    "bind",
    [
        lambda line, model: line(model),
        lambda line, model: line(model.__call__),
        lambda line, model: line(model).features,
        lambda line, model: line(partial(Net.features, model)),
        lambda line, model: partial(line(lambda models, x: models["a"](x)), {"a": model}),
    ],
    ids=["model", "bound method", "other method", "partial", "in a dict"],
)
def test_it_is_read_anew_and_keeps_its_changes(bind):
    def program(line):
        model = Net()
        call, results = bind(line, model), []
        for change in (model.train, model.train, model.eval, model.train):
            change()
            model.block.conv.kernel[...] *= 1.5
            results.append(call(X))
        return results, nnx.state(model)

    assert_same_program(program)


def test_changes_of_structure_and_models_as_results():
    def body(model, x):
        model.eval()
        model.sow(nnx.Intermediate, "y", model(x))
        return model

    def program(line):
        model, call = Net(), line(body)
        assert call(call(model, X), 2 * X) is model and model.block.dropout.deterministic
        return nnx.state(model)

    assert_same_program(program)


def test_a_model_that_is_only_read_may_be_closed_over():
    def program(line):
        model = line(Net())
        model.eval()
        return jax.grad(lambda x: model(x).sum())(X), jax.jit(model)(X)

    assert_same_program(program)


def test_a_model_may_follow_calls_without_one():
    def program(line):
        model, call = Net(), line(lambda f, x: x if f is None else f(x))
        return call(None, jnp.asarray(X)), call(model, jnp.asarray(X)), nnx.state(model)

    assert_same_program(program)


def test_a_step_compiles_once_and_can_be_lowered():
    def lowered(model, optimizer, x):
        return step.lower(model, optimizer, x).compile()(model, optimizer, x)

    step = jconv.accelerate(STEP)
    with compilations("step") as found:
        expected = train(Net(), step)[0]
    assert len(found) == 1
    assert_close(train(Net(), lowered)[0], expected)


def test_it_is_stored_and_copied():
    model = jconv.accelerate(jconv.accelerate(Net()))
    model.eval()
    assert isinstance(model, Net) and type(model).__name__ == "Net"
    fresh = Net()
    fresh.eval()
    nnx.update(fresh, nnx.state(model))
    for other in (fresh, nnx.clone(model), copy.deepcopy(model)):
        assert_close(other(X), model(X))
    stored = pickle.dumps(jconv.accelerate(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
    assert b"jconv" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).scale[...], 1)
