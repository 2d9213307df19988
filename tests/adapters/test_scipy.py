"""The drop-ins against SciPy, on a seeded sweep of every argument."""

import inspect
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from cases import assert_close, normal
from harness import run_python

import jconv

SEEDS = range(*map(int, os.environ.get("JCONV_SCIPY", "0:20").split(":")))
every_seed = pytest.mark.parametrize("seed", SEEDS)
DTYPES = ["float32", "float32", "float32", "complex64", "int32", "uint8"]
BORDERS = [
    "reflect",
    "constant",
    "nearest",
    "mirror",
    "wrap",
    "grid-mirror",
    "grid-constant",
    "grid-wrap",
]


def pick(rng, *values):
    return values[rng.integers(len(values))]


def draw(rng, shape, dtype):
    if dtype == "complex64":
        return normal(rng, *shape) + 1j * normal(rng, *shape)
    return normal(rng, *shape) if dtype == "float32" else rng.integers(0, 50, shape).astype(dtype)


def check(module, name, *args, **kwargs):
    ours, theirs = (
        getattr(getattr(library, module), name)(*args, **kwargs) for library in (jconv, scipy)
    )
    assert ours.dtype == jax.dtypes.canonicalize_dtype(theirs.dtype)
    if theirs.dtype.kind in "biu":
        assert ours.tolist() == theirs.tolist()
    else:
        assert_close(ours, theirs, 3e-5)


def two_shapes(rng, rank, mode):
    shapes = rng.integers(1, (30, 10, 6, 4)[rank - 1], (2, rank))
    return (
        pick(rng, *[np.sort(shapes, 0)[::step] for step in (1, -1)]) if mode == "valid" else shapes
    )


@every_seed
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_n_dimensions(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    mode, dtype = pick(rng, "full", "same", "same", "valid"), pick(rng, *DTYPES)
    a, b = (
        draw(rng, shape, pick(rng, dtype, dtype, "float32"))
        for shape in two_shapes(rng, 1 + seed % 4, mode)
    )
    check(
        "signal",
        name,
        a,
        b,
        mode,
        "direct" if dtype == "uint8" else pick(rng, "auto", "direct", "fft"),
    )


@every_seed
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_two_dimensions(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    mode, dtype = pick(rng, "full", "same", "same", "valid"), pick(rng, *DTYPES)
    a, b = (draw(rng, shape, dtype) for shape in two_shapes(rng, 2, mode))
    check("signal", name, a, b, mode, pick(rng, "fill", "wrap", "symm"), pick(rng, 0, 3))


def test_correlate2d_with_the_larger_complex_array_second(rng):
    check(
        "signal",
        "correlate2d",
        draw(rng, (2, 2), "complex64"),
        draw(rng, (2, 5), "complex64"),
        "valid",
    )


def random_signal(rng):
    shape, axis = rng.integers(1, 4, rng.integers(1, 4)), int(rng.integers(-1, 1))
    shape[axis] = pick(rng, 1, 7, 50, 300)
    up, down = (pick(rng, 1, 1, 2, 3, 4, 6, 17, 40) for _ in range(2))
    return draw(rng, shape, pick(rng, *DTYPES)), up, down, axis


@every_seed
def test_upfirdn(seed):
    rng = np.random.default_rng(seed)
    h = draw(rng, [pick(rng, 1, 4, 13, 90)], pick(rng, *DTYPES))
    check("signal", "upfirdn", h, *random_signal(rng))


@every_seed
def test_resample_poly(seed):
    rng = np.random.default_rng(seed)
    windows = [
        ("kaiser", 5.0),
        ("kaiser", 9),
        3.0,
        "hann",
        "hamming",
        "blackman",
        "bartlett",
        "boxcar",
    ]
    window = pick(rng, *windows, normal(rng, 30), normal(rng, 7))
    check("signal", "resample_poly", *random_signal(rng), window)


def random_image(rng):
    rank = int(rng.integers(1, 5))
    x = draw(rng, rng.integers(1, (30, 10, 6, 4)[rank - 1], rank), pick(rng, *DTYPES))
    axes = pick(
        rng,
        None,
        (rng.permutation(rank)[: rng.integers(1, rank + 1)] - pick(rng, 0, rank)).tolist(),
    )
    return x, len(axes or x.shape), {"axes": axes, "cval": pick(rng, 0.0, 2.0)}


def one_or_each(rng, values):
    return pick(rng, values[0], values)


@every_seed
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_image_kernels(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    x, count, options = random_image(rng)
    weights = draw(
        rng, rng.integers(1, 9 if count < 3 else 4, count), pick(rng, x.dtype.name, "int32")
    )
    # Unless the axes are in order, SciPy matches origins and weights differently.
    is_ordered = options["axes"] is None or sorted(options["axes"]) == options["axes"]
    origin = [int(rng.integers(-(n // 2), (n + 1) // 2)) * is_ordered for n in weights.shape]
    check("ndimage", name, x, weights, mode=pick(rng, *BORDERS), origin=origin, **options)


@every_seed
def test_uniform_filter(seed):
    rng = np.random.default_rng(seed)
    x, count, options = random_image(rng)
    size, mode = rng.integers(1, 9, count).tolist(), rng.choice(BORDERS, count).tolist()
    origin = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in size]
    check(
        "ndimage", "uniform_filter", x, size, None, one_or_each(rng, mode), origin=origin, **options
    )


@every_seed
def test_gaussian_filter(seed):
    rng = np.random.default_rng(seed)
    x, count, options = random_image(rng)
    is_integer = x.dtype.kind in "iu"
    choices = {
        "sigma": [0, 0.7, 1.5, 3],
        "order": [0] if is_integer else [0, 0, 1, 2, 3],
        "mode": BORDERS,
        "radius": [None, 1, 5],
    }
    options |= {
        name: one_or_each(rng, [pick(rng, *values) for _ in range(count)])
        for name, values in choices.items()
    }
    ours, theirs = (
        m.ndimage.gaussian_filter(x, truncate=2.5 + seed % 2, **options) for m in (jconv, scipy)
    )
    assert ours.dtype == theirs.dtype
    # Each pass truncates integers, so a sum that is whole but for rounding may fall either way.
    np.testing.assert_allclose(
        ours, theirs.astype(complex), 0, count if is_integer else 2e-5 * max(1, abs(theirs).max())
    )


def test_auto_chooses_by_cost_and_direct_never_takes_the_fft():
    def algorithm(size, taps, dtype="float32", **options):
        arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in (size, taps))
        return jconv.explain(jconv.signal.convolve, *arrays, **options)[0].algorithm

    assert algorithm((400, 400), (90, 90)) == algorithm((9000,), (200_000,)) == "fft"
    assert algorithm((99,), (3,), method="fft") == "fft"
    others = [
        algorithm((400, 400), (5, 5)),
        algorithm((400, 400), (90, 90), method="direct"),
        algorithm((400, 400), (90, 90), "int32"),
    ]
    assert "fft" not in others


def test_a_nan_spreads_no_further_than_in_scipy(rng):
    x = normal(rng, 2000)
    x[1000] = np.nan
    for module, name, arguments in [
        ("signal", "resample_poly", (160, 441)),
        ("ndimage", "gaussian_filter", (20,)),
    ]:
        ours, theirs = (
            np.isnan(getattr(getattr(m, module), name)(x, *arguments)) for m in (jconv, scipy)
        )
        assert (ours & theirs).any() and ours.sum() <= theirs.sum()


LINEAR = [
    ("signal", "convolve", {"mode": "same", "method": "fft"}),
    ("signal", "correlate", {"mode": "valid"}),
    ("signal", "upfirdn", {"up": 3, "down": 2}),
    ("signal", "upfirdn", {"up": 11, "down": 13}),
    ("ndimage", "convolve", {"mode": "mirror", "origin": -1}),
]


@pytest.mark.parametrize(("module", "name", "options"), LINEAR)
def test_gradients_in_both_arrays_under_jit_and_vmap(rng, module, name, options):
    ours, theirs = (partial(getattr(getattr(m, module), name), **options) for m in (jconv, scipy))
    a, b = normal(rng, 2, 29), normal(rng, 2, 16)
    jacobians = jax.jit(jax.vmap(jax.jacrev(ours, (0, 1))))(a, b)
    in_a = [np.transpose([theirs(unit, row) for unit in np.eye(29)]) for row in b]
    in_b = [np.transpose([theirs(row.astype(float), unit) for unit in np.eye(16)]) for row in a]
    assert_close(jacobians, (np.array(in_a), np.array(in_b)))


def test_gradient_in_sigma(rng):
    x, sigmas = normal(rng, 9, 12), np.array([[1.0, 2.0], [0.6, 1.1]])

    def loss(module, sigma):
        return (module.gaussian_filter(x.astype(sigma.dtype), sigma, (0, 1), radius=5) ** 2).sum()

    actual = jax.jit(jax.vmap(jax.grad(partial(loss, jconv.ndimage))))(sigmas)
    expected = [
        [
            (loss(scipy.ndimage, sigma + step) - loss(scipy.ndimage, sigma - step)) / 2e-6
            for step in 1e-6 * np.eye(2)
        ]
        for sigma in sigmas
    ]
    assert_close(actual, np.array(expected), 1e-4)
    assert (
        jax.grad(lambda s: jconv.ndimage.gaussian_filter(x, [s, 0], radius=3)[0, 0])(jnp.float32(1))
        != 0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: jconv.signal.upfirdn(x, x, mode="reflect"),
            "upfirdn: mode='reflect' is not supported",
        ),
        (lambda x: jconv.signal.upfirdn(x, x, cval=1), "cval=1 is not supported"),
        (lambda x: jconv.signal.upfirdn(x, x, 0), "up=0 is too small"),
        (lambda x: jconv.signal.resample_poly(x, 2, 3, padtype="line"), "padtype='line'"),
        (lambda x: jconv.signal.resample_poly(x, 2, 3, cval=2.0), "cval=2.0"),
        (lambda x: jconv.signal.resample_poly(x, 2, 3, window=("tukey", 0.5)), "window='tukey'"),
        (lambda x: jconv.signal.convolve(x, x[None]), "the same number of axes"),
        (lambda x: jconv.signal.convolve(x[None], x[:, None], "valid"), "at least as large"),
        (lambda x: jconv.signal.convolve2d(x, x), "must have 2 axes"),
        (lambda x: jconv.ndimage.convolve(x, x, x), "ndimage.convolve: output is not supported"),
        (lambda x: jconv.ndimage.gaussian_filter(x, 1, output=float), "gaussian_filter: output"),
        (lambda x: jconv.ndimage.correlate(x, x, origin=2), "origin moves the centre"),
        (
            lambda x: jconv.ndimage.uniform_filter(x, mode="symmetric"),
            "mode='symmetric' is unknown",
        ),
        (lambda x: jconv.ndimage.gaussian_filter(x, -1), "sigma must hold"),
        (lambda x: jax.jit(jconv.ndimage.gaussian_filter)(x, 1.0), "sigma is traced.*radius"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones(3, np.float32))


@pytest.mark.parametrize("module", ["signal", "ndimage"])
def test_signatures(module):
    for name in getattr(jconv, module).__all__:
        ours, theirs = (
            [
                (p.name, p.default, p.kind)
                for p in inspect.signature(getattr(getattr(m, module), name)).parameters.values()
            ]
            for m in (jconv, scipy)
        )
        assert ours == theirs


def test_it_imports_no_scipy():
    code = """
        import sys, jconv
        jconv.signal.resample_poly([1.0, 2.0], 2, 1), jconv.ndimage.gaussian_filter([1.0], 1)
        print({"scipy.signal", "scipy.ndimage"} & set(sys.modules))
    """
    assert run_python(code) == "set()"
