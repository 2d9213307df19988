"""A large concatenation between kernels runs on all threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import needs_native
from jax import lax

import jconv

pytestmark = needs_native


def largest(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "SAME")


def is_native(function, *arrays):
    return "concatenate" not in jconv.accelerate(function).lower(*arrays).as_text()


@pytest.mark.parametrize("seed", range(12))
def test_any_axis_and_count(seed):
    rng = np.random.default_rng(seed)
    shape, axis = rng.integers([2, 30, 30, 20], [4, 50, 50, 40]), seed % 4
    dtype = ["float32", "bfloat16", "float64"][seed % 3]
    sizes = [shape[axis], *rng.integers(shape[axis] // 2, shape[axis] + 1, rng.integers(1, 5))]
    shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def model(x, *others):
        return (y := largest(x)), jnp.concatenate([*others, y], axis)

    with jax.enable_x64(dtype == "float64"):
        arrays = [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]
        y, joined = jconv.accelerate(model)(*arrays)
        assert is_native(model, *arrays)
    np.testing.assert_array_equal(joined, np.concatenate([*arrays[1:], y], axis))


def test_xla_keeps_what_it_fuses_and_short_pieces():
    x, thin = jnp.ones((2, 40, 40, 32)), jnp.ones((2, 200, 200, 2))
    assert not is_native(lambda x: jnp.concatenate([largest(x), x + 1], 3), x)
    assert not is_native(lambda x: jnp.concatenate([largest(x), x], 3), thin)
    with jconv.options(native=False):
        assert not is_native(lambda x: jnp.concatenate([largest(x), x], 3), x)
