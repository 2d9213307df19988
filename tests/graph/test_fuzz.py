"""Random programs give the results of plain `jax.jit`. JCONV_FUZZ=0:2000 runs more of them."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import needs_native
from programs import random_program

import jconv
from jconv._src.backends.xla import costs
from jconv._src.core import rates
from jconv._src.graph import elementwise, joins, layouts

SEEDS = range(*map(int, os.environ.get("JCONV_FUZZ", "0:36").split(":")))


def gradient(function):
    def loss(x, gain):
        return sum(jnp.sin(y).sum() for y in function(x, gain))

    return jax.value_and_grad(loss, (0, 1))


def mapped(axes):
    def transform(function):
        def run(*arrays):
            pairs = zip(arrays, axes, strict=True)
            stacks = [a if axis is None else jnp.stack([a, 0.5 * a]) for a, axis in pairs]
            return jax.vmap(function, axes)(*stacks)

        return run

    return transform


TRANSFORMS = [  # Every second one differentiates.
    lambda function: function,
    gradient,
    mapped((0, None)),
    gradient,
    mapped((None, 0)),
    lambda function: mapped((0, None))(gradient(function)),
]


def under_enable(function, *arrays):
    jconv.enable()
    try:
        return jax.jit(function)(*arrays)
    finally:
        jconv.disable()


def error(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return max(
        np.linalg.norm(np.ravel(a - b)) / (1 + np.linalg.norm(np.ravel(b))) for a, b in pairs
    )


@needs_native
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed, monkeypatch):
    if seed % 5 > 1:  # Most of these arrays are too small for the passes to pay.
        monkeypatch.setattr(elementwise, "MIN_CELLS", 2)
        monkeypatch.setattr(rates, "XLA_LIBRARY_PRODUCTS", 1)
        monkeypatch.setattr(rates, "LEAST_PACKED_BYTES", 0)
        monkeypatch.setattr(layouts, "is_cheaper", lambda *_: True)
        monkeypatch.setattr(joins, "_is_worth_a_kernel", lambda *_: True)
        monkeypatch.setattr(costs, "map_cycles", lambda *_: np.inf)
        monkeypatch.setattr(costs, "pooling_cycles", lambda problem: np.inf)
    transform = TRANSFORMS[seed % len(TRANSFORMS)]
    function, arrays = random_program(seed, is_differentiated=seed % 2)
    ways = [
        jconv.accelerate(transform(function)),
        transform(jconv.accelerate(function)),
        jax.jit(transform(jconv.accelerate(function))),
    ]
    way = seed // len(TRANSFORMS) % 4
    expected = jax.jit(transform(function))(*arrays)
    actual = ways[way](*arrays) if way < 3 else under_enable(transform(function), *arrays)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert error(actual, expected) < 2e-4
    # A few programs have only depthwise layers of one tap, which XLA is meant to run.
    records = jconv.explain(ways[0], *arrays)
    assert any(r.backend == "native" or "so few products" in r.reason for r in records)
