"""A Keras model fits, predicts and is saved as it would be without `accelerate`."""

import os
import pickle
from functools import partial

import numpy as np
import pytest
from cases import assert_close
from harness import needs_native
from training import STEPS, X, Y, assert_same_program, compilations

import jconv

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
pytestmark = [needs_native, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def layers(**options):
    keras.utils.set_random_seed(0)
    return [
        keras.layers.Conv2D(8, 3, padding="same", **options),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.ReLU(),
        keras.layers.Dropout(0.25, seed=1),
        keras.layers.Conv2D(2, 3, padding="same"),
    ]


def sequential(**options):
    return keras.Sequential([keras.Input(X.shape[1:]), *layers(**options)])


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = layers()

    def build(self, shape):
        self.call(np.zeros((1, *shape[1:]), np.float32))

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def around(part):
    inputs = keras.Input(X.shape[1:])
    return keras.Model(inputs, part(inputs))


def values(model):
    return [variable.numpy() for variable in model.variables]


@pytest.mark.parametrize(
    "build",
    [
        lambda line: line(sequential()),
        lambda line: line(Subclassed()),
        lambda line: around(line(sequential())),
    ],
    ids=["sequential", "subclassed", "part of another"],
)
def test_fit_predict_and_save(build, tmp_path):
    def program(line):
        model = build(line)
        results = [model(X)]
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses = model.fit(X, Y, epochs=STEPS, shuffle=False, verbose=0).history["loss"]
        results += [model(X), model.predict(X, verbose=0), model(X, training=True)]
        model.set_weights([0.5 * weight for weight in model.get_weights()])
        results.append(model(X))
        model.save(tmp_path / "model.keras")
        assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), results[-1])
        return losses, results, values(model)

    assert_same_program(program)


def test_a_model_that_has_already_predicted():
    def program(line):
        model = sequential()
        model.predict(X, verbose=0)
        return line(model).predict(X, verbose=0)

    assert_same_program(program)


@pytest.mark.parametrize(
    "bind",
    [
        lambda line, model: line(model),
        lambda line, model: line(model.__call__),
        lambda line, model: partial(line(lambda m, x, training: m(x, training=training)), model),
    ],
    ids=["model", "bound method", "argument"],
)
def test_it_is_read_anew_and_keeps_its_changes(bind):
    def program(line):
        model = sequential()
        call = bind(line, model)
        results = [call(X, training=mode) for mode in (True, True, False)]
        model.layers[1].trainable, model.layers[3].rate = False, 0.5
        results.append(call(X, training=True))
        model.layers[0].activation = keras.activations.tanh
        return results, call(X, training=False), values(model)

    assert_same_program(program)


def test_an_eager_call_compiles_once():
    model = jconv.accelerate(sequential())
    with compilations("__call__") as found:
        for _ in range(3):
            model(X, training=True)
    assert len(found) == 1
    assert_close(pickle.loads(pickle.dumps(model))(X), model(X))


def test_a_model_that_is_closed_over_keeps_its_statistics():
    def program(line):
        model = sequential()
        call = line(lambda x: model(x, training=True))
        return [call(X) for _ in range(2)], values(model)

    assert_same_program(program)


def test_a_mask_passes_through():
    def program(line):
        keras.utils.set_random_seed(0)
        embed, pool = (
            keras.layers.Embedding(5, 4, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
        )
        embed.build(None)
        means = line(pool)(line(embed)(np.array([[1, 2, 0, 0]])))
        return means, line(sequential())(X)

    assert_same_program(program)


def test_losses_that_a_call_adds_are_kept():
    def program(line):
        model = line(sequential(activity_regularizer="l2"))
        return [(model(x), model.losses[0]) for x in (X, 2 * X)]

    assert_same_program(program)
