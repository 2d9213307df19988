"""The convolutions under JAX's transformations, against the same made of jax.lax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALGORITHMS, assert_close, normal, signal
from jax import lax
from transformations import PAIRS, TRANSFORMS, compose, linear_transpose

import jconv


def conv(x, w):
    return jconv.conv(x, w, stride=2, padding=1, groups=2, padding_mode="reflect")


def lax_conv(x, w):
    x = jnp.pad(x, [(0, 0), (0, 0), (1, 1)], "reflect")
    return lax.conv_general_dilated(x, w, (2,), "VALID", feature_group_count=2)


def conv_transpose(x, w):
    return jconv.conv_transpose(x, w, stride=2, channels_last=True)


def lax_conv_transpose(x, w):
    return lax.conv_transpose(x, w.transpose(2, 1, 0), (2,), "VALID", transpose_kernel=True)


BOTH_OPS = pytest.mark.parametrize(
    ("ours", "theirs"), [(conv, lax_conv), (conv_transpose, lax_conv_transpose)]
)


@pytest.fixture
def operands(rng):
    return normal(rng, 2, 4, 4) / 2, normal(rng, 4, 2, 3) / 2


@BOTH_OPS
@pytest.mark.parametrize("name", TRANSFORMS)
def test_alone(operands, name, ours, theirs):
    assert_close(compose([name], ours)(*operands), jax.jit(compose([name], theirs))(*operands))


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_in_pairs(operands, names):
    ops = (conv, lax_conv) if PAIRS.index(names) % 3 else (conv_transpose, lax_conv_transpose)
    assert_close(*jax.jit(lambda *a: [compose(names, op)(*a) for op in ops])(*operands))


@BOTH_OPS
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: linear_transpose(f, 0),
        lambda f: compose(["vmap_both", "grad"], linear_transpose(f, 1)),
        lambda f: jax.hessian(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1)),
        lambda f: compose(["grad", "grad", "grad"], f),
    ],
    ids=["transpose", "transformed transpose", "hessian", "third order"],
)
def test_higher_orders(operands, transform, ours, theirs):
    assert_close(jax.jit(transform(ours))(*operands), jax.jit(transform(theirs))(*operands))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_named_algorithm_survives_a_wide_vmap(rng, algorithm):
    x, w = normal(rng, 1, 2, 6), normal(rng, 20, 2, 2, 3)
    y = jax.vmap(lambda w: jconv.conv(x, w, algorithm=algorithm))(w)
    assert_close(y, jax.vmap(lambda w: lax.conv(x, w, (1,), "VALID"))(w))


def test_known_vmap_and_hessian():
    x, w = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, 10], [100, 1000]])
    y = jax.vmap(jconv.conv)(x[:, None], w[:, None, None])
    assert y[:, 0].tolist() == [[21, 32], [5400, 6500]]
    hessian = jax.hessian(lambda w: jnp.square(jconv.conv(signal(1, 2, 3), w)).sum() / 2)
    assert hessian(signal(1, 10)).reshape(2, 2).tolist() == [[5, 8], [8, 13]]


def test_empty_vmap(operands):
    x, w = operands
    assert jax.vmap(conv, (None, 0))(x, np.zeros((0, *w.shape), np.float32)).shape == (0, 2, 4, 2)


@pytest.mark.parametrize("op", [conv, conv_transpose])
def test_vmapped_examples_run_as_one_batch_backward_too(operands, op):
    def training(f):
        return jconv.explain(jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1)), *operands)

    assert len(training(op)) == 3
    assert sorted(training(jax.vmap(op, (0, None)))) == sorted(training(op))
