"""The drop-ins where SciPy's integers, zero weights and odd arguments are at stake."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from cases import assert_close, normal

import jconv

BOX = np.ones((5, 5)) / 25
BELL = (bell := np.outer(*[np.exp(-(np.arange(-3, 4) ** 2) / 3)] * 2)) / bell.sum()
FILTERS = {
    "box": lambda m, x, **kw: m.convolve(x, BOX, **kw),
    "bell": lambda m, x, **kw: m.correlate(x, BELL, **kw),
    "float32 box": lambda m, x, **kw: m.convolve(x, BOX.astype(np.float32), **kw),
    "float32 bell": lambda m, x, **kw: m.convolve(x, BELL.astype(np.float32), **kw),
    "sharpen": lambda m, x, **kw: m.convolve(x, [[-0.1, 1.3, -0.2]], **kw),
    "uniform": lambda m, x, **kw: m.uniform_filter(x, 7, **kw),
    "gaussian": lambda m, x, **kw: m.gaussian_filter(x, 0.9, **kw),
}
every_filter = pytest.mark.parametrize("name", FILTERS)


@every_filter
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "uint64"])
def test_a_flat_region_of_integers_keeps_its_value(rng, name, dtype):
    limits = np.iinfo(dtype)
    levels = rng.integers(limits.min, limits.max, 256, dtype)
    levels = np.arange(256, dtype=dtype) if dtype == "uint8" else levels
    with jax.enable_x64(limits.bits == 64):
        y = FILTERS[name](jconv.ndimage, np.tile(levels.repeat(11), (3, 1)))
    assert y.dtype == dtype
    np.testing.assert_array_equal(np.asarray(y)[:, 5::11], np.tile(levels, (3, 1)))


def test_it_does_so_with_traced_weights_and_a_border_of_its_level():
    x, box = np.full((6, 7), 200, np.uint8), partial(jconv.ndimage.convolve, mode="constant")
    assert (jax.jit(box)(x, BOX, cval=200.0) == 200).all()
    assert (box(x, BOX, cval=200) == 200).all()
    np.testing.assert_array_equal(box(x, BOX)[0], [72, 96, 120, 120, 120, 96, 72])


@pytest.mark.parametrize("name", [name for name in FILTERS if name not in ("uniform", "gaussian")])
@pytest.mark.parametrize("top", [256, 10**8])
def test_elsewhere_the_integers_are_scipys(rng, name, top):
    x, border = rng.integers(0, top, (70, 90), np.int32), {"mode": "constant", "cval": 0.1}
    sums = FILTERS[name](scipy.ndimage, x.astype(float), **border)
    is_clear = abs(sums - sums.round()) > 1e-12 * top
    ours, theirs = (FILTERS[name](m.ndimage, x, **border) for m in (jconv, scipy))
    assert is_clear.mean() > 0.8
    np.testing.assert_array_equal(ours[is_clear], theirs[is_clear])


def test_a_gaussian_of_large_integers_keeps_all_digits_of_sigma(rng):
    x = rng.integers(0, 10**9, 500, np.int32)
    ours, theirs = (m.ndimage.gaussian_filter(x, 1.1) for m in (jconv, scipy))
    assert np.mean(ours != theirs) < 0.01


@pytest.mark.parametrize("seed", range(12))
def test_a_weight_of_zero_passes_nothing_on(seed):
    rng = np.random.default_rng(seed)
    x, weights = normal(rng, 2, 9, 11), normal(rng, 3, 4) * (rng.random((3, 4)) < 0.4)
    weights[1, 1], weights[0, 0] = 1e-17, 0
    x[0].flat[rng.integers(0, 99, 5)] = np.nan, np.inf, np.inf, -np.inf, -np.inf
    if seed % 4 == 3:
        x, weights = x + 1j * np.float32(2), weights + 1j * weights[::-1]
    border = {"mode": ("wrap", "constant")[seed % 2], "cval": (np.nan, 1.0)[seed % 3 > 0]}
    with np.errstate(invalid="ignore"):
        expected = np.array([scipy.ndimage.convolve(image, weights, **border) for image in x])
    ours = partial(jconv.ndimage.convolve, **border)
    for y in (
        np.array([ours(image, weights) for image in x]),
        jax.vmap(jax.jit(ours), (0, None))(x, weights),
    ):
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(y), part(expected), 1e-4, 1e-5)
    assert np.isfinite(expected).any()


def test_a_stencil_with_zeros_is_still_linear_and_differentiable(rng):
    x, dy = normal(rng, 2, 6, 7)
    stencil = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.float32)
    ours, theirs = (partial(m.ndimage.convolve, mode="wrap") for m in (jconv, scipy))
    assert_close(jax.linear_transpose(lambda x: ours(x, stencil), x)(dy)[0], theirs(dy, stencil))
    solution, _ = jax.scipy.sparse.linalg.cg(lambda x: ours(x, stencil), x, tol=1e-7)
    assert_close(theirs(solution, stencil), x)
    units = np.eye(9, dtype=np.float32).reshape(9, 3, 3)
    gradient = jax.grad(lambda w: jnp.vdot(ours(x, w), dy))(stencil)
    assert_close(gradient.ravel(), np.array([np.vdot(theirs(x, unit), dy) for unit in units]))


IMAGE, LINE = np.arange(12.0).reshape(3, 4), np.arange(7.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.ndimage.uniform_filter(IMAGE, 3.0),
        lambda m: m.ndimage.uniform_filter(IMAGE, [2.5, 3]),
        lambda m: m.ndimage.uniform_filter(IMAGE, axes=()),
        lambda m: m.ndimage.gaussian_filter(IMAGE, 1, axes=()),
        lambda m: m.ndimage.convolve(IMAGE, 2.5, axes=()),
        lambda m: m.ndimage.uniform_filter(np.float32(2)),
        lambda m: m.ndimage.gaussian_filter(2.5, 1),
        lambda m: m.ndimage.correlate(np.uint8(7), 2.5),
        lambda m: m.signal.convolve(2.0, 3.0),
        lambda m: m.signal.resample_poly(np.zeros((0, 3)), 2, 3),
        lambda m: m.signal.resample_poly(LINE, 2.0, np.float32(3)),
        lambda m: m.signal.upfirdn([1, 2, 3], np.zeros(0), 2, 3),
    ],
)
def test_odd_arguments_that_scipy_takes(call):
    assert_close(call(jconv), call(scipy))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i8"])
@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.ndimage.convolve(x, x[:3]),
        lambda m, x: m.ndimage.gaussian_filter(x, 1, mode="wrap"),
        lambda m, x: m.signal.correlate(x, x[:3]),
        lambda m, x: m.signal.resample_poly(x, 3, 2),
    ],
)
def test_either_byte_order(call, dtype):
    """The second call finds a compiled program, which would read the bytes as they lie."""
    for order in "<>":
        x = LINE.astype(order + dtype)
        assert_close(call(jconv, x), call(scipy, x))


def test_a_fill_value_must_fit_the_integers():
    with pytest.raises(ValueError, match="fillvalue=300 does not fit uint8"):
        jconv.signal.convolve2d(*[IMAGE.astype(np.uint8)] * 2, fillvalue=300)
