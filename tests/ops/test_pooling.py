"""Pooling against plain loops, on both back ends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal, signal, to_layout
from harness import HAS_NATIVE
from jax import lax
from poolings import assert_matches, random_pooling
from transformations import TRANSFORMS, compose

import jconv


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("seed", range(27))
def test_values_and_gradients(seed, native):
    case, last = random_pooling(seed), bool(seed % 2)
    x, dy, y, dx = (to_layout(array, last) for array in case[2:])
    op = partial(getattr(jconv, case.op), **case.options, channels_last=last)

    def step(x):
        result, pullback = jax.vjp(op, x)
        return result, *pullback(dy)

    with jconv.options(native=native):
        jax.tree.map(assert_matches, jax.jit(step)(x), (y, dx))
        backends = [record.backend for record in jconv.explain(step, x)]
    assert backends == ["native" if native and HAS_NATIVE else "xla"] * 2


@pytest.mark.parametrize("seed", range(100, 127))
def test_against_pytorch(seed):
    torch, case = pytest.importorskip("torch"), random_pooling(seed)
    options, x = dict(case.options), torch.tensor(case.x, requires_grad=True)
    if "padding" in options:
        options["padding"] = [k // 2 * (seed % 2) for k in options["kernel_size"]]
    name = f"{case.op}{x.ndim - 2}d"
    expected = getattr(torch.nn.functional, name)(x, **options)
    dy = normal(np.random.default_rng(seed), *expected.shape)
    expected.backward(torch.tensor(dy))
    y, pullback = jax.vjp(partial(getattr(jconv, name), **options), case.x)
    assert_matches(y, expected.detach().double().numpy())
    assert_matches(pullback(dy)[0], x.grad.double().numpy())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(rng, name):
    def ours(x, w):
        return jconv.avg_pool1d(jconv.max_pool1d(x * w.sum(), 3, 2, 1), 2, 1)

    def theirs(x, w):
        padding = [(0, 0), (0, 0), (1, 1)]
        y = lax.reduce_window(x * w.sum(), -np.inf, lax.max, (1, 1, 3), (1, 1, 2), padding)
        return (y[..., 1:] + y[..., :-1]) / 2

    x, w = normal(rng, 2, 3, 9), normal(rng, 2, 2, 2) / 4
    results = [jax.jit(compose(["grad", name], f))(x, w) for f in (ours, theirs)]
    assert_close(*results, 1e-4)


def test_ranks_batches_names_and_dtypes():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert jconv.max_pool(x, 2).shape == jconv.max_pool1d(x, np.int64(2)).shape == (2, 3, 2)
    assert jconv.max_pool2d(x, [2]).tolist() == [[[5, 7]], [[17, 19]]]
    assert jconv.avg_pool2d(x[None, None], 3, 2, "SAME").shape == (1, 1, 2, 2, 2)
    assert jconv.adaptive_avg_pool2d(x, (None, 1)).tolist() == x.mean(-1, keepdims=True).tolist()
    assert jconv.max_pool(x[:0], 2).shape == (0, 3, 2)
    assert jconv.max_pool(
        signal(1, 9, 2, 3, 8), 2, padding=[(-1, -1)], ceil_mode=True
    ).tolist() == [[[9, 3]]]
    assert jconv.max_pool(signal(-7, -3, dtype=np.int8), 2, 1, 1).tolist() == [[[-7, -3, -3]]]
    assert jconv.max_pool(signal(0, 0, 1, 0, dtype=bool), 2).tolist() == [[[False, True]]]
    ones = jnp.ones((1, 1, 600), jnp.bfloat16)
    assert jconv.avg_pool(ones, 600).item() == 1 and jconv.max_pool(ones, 2).dtype == ones.dtype


def test_it_exports_with_any_batch(rng):
    def gradient(x):
        return jax.grad(lambda x: jconv.adaptive_avg_pool(jconv.max_pool(x, 2), 3).sum())(x)

    x, shape = normal(rng, 3, 2, 9), jax.export.symbolic_shape("n, 2, 9")
    export = jax.export.export(jax.jit(gradient), platforms=["cpu", "cuda", "tpu"])
    assert_close(export(jax.ShapeDtypeStruct(shape, x.dtype)).call(x), gradient(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jconv.max_pool(x, 4), ValueError, r"max_pool: kernel_size=\(4,\) spans"),
        (lambda x: jconv.max_pool1d(x, 2, padding=2), ValueError, "max_pool1d: padding"),
        (lambda x: jconv.avg_pool(x, (2, 2)), ValueError, "kernel_size=.* has 2 entries"),
        (lambda x: jconv.avg_pool(x[0], 2), ValueError, "needs one batch axis"),
        (lambda x: jconv.avg_pool(x.astype(int), 2), TypeError, "a mean takes floats"),
        (lambda x: jconv.max_pool(x * 1j, 2), TypeError, "has no order"),
        (lambda x: jconv.max_pool3d(x, 2), ValueError, "3 spatial axes"),
        (lambda x: jconv.adaptive_avg_pool(x, 0), ValueError, "output_size=0 is too small"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(signal(1, 2, 3))
