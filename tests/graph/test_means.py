"""A sum pool and the division by its window's size are one pass."""

import jax
import numpy as np
import pytest
from cases import assert_close, normal
from harness import needs_native
from jax import lax

import jconv

pytestmark = needs_native


def sums(x, kernel=3, stride=2, padding="SAME", dilation=1):
    kernel, stride, dilation = ((1, n, n, 1) for n in (kernel, stride, dilation))
    return lax.reduce_window(x, 0.0, lax.add, kernel, stride, padding, None, dilation)


def ops_of(model, x):
    assert_close(jconv.accelerate(model)(x), jax.jit(model)(x))
    return [record.op for record in jconv.explain(jconv.accelerate(model), x)]


@pytest.mark.parametrize("seed", range(8))
def test_any_window(seed):
    rng = np.random.default_rng(seed)
    kernel, stride = map(int, rng.integers([2, 1], [5, 4]))
    padding = [(0, 0), *map(tuple, rng.integers(0, kernel + 2, (2, 2)).tolist()), (0, 0)]
    x = normal(rng, 4, 61, 50, 32)
    assert ops_of(lambda x: sums(x, kernel, stride, padding) / kernel**2, x) == ["avg_pool"]


@pytest.mark.parametrize(
    "model",
    [lambda x: sums(x) / 8, lambda x: sums(x, dilation=2) / 9, lambda x: (y := sums(x), y / 9)],
)
def test_other_divisions_stay(rng, model):
    assert ops_of(model, normal(rng, 4, 61, 50, 32)) == ["sum_pool"]
