"""The vector code of each transcendental function, against wider arithmetic."""

import math

import jax
import numpy as np
import pytest
from harness import cpu_with, needs_native, run_map

from jconv._src.core.formula import FUNCTIONS, OPERAND, Formula, Operand, Result, Term
from jconv._src.core.maps import MapProblem

pytestmark = needs_native
EXACT = {
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(float)),
}


def native(name, x, lanes):
    terms, dtype = (Term(OPERAND), Term(name, (1,))), x.dtype.name
    formula = Formula(terms, (Operand((0,), dtype),), (Result(2, (), dtype),))
    return run_map(MapProblem(x.shape, formula, x.dtype), cpu_with(lanes), [x])[0]


def arguments(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = np.log(info.max) * (1 + np.linspace(-0.02, 0.02, 400))
    zeros = np.pi / 2 * rng.integers(1 << 19, size=4000)  # Of the sine or the cosine.
    anywhere = np.exp2(rng.uniform(info.minexp + 2, info.maxexp - 1, 8000))
    usual = np.exp(rng.uniform(-8, 4.6, 30_000))
    sizes = np.concatenate([ends, zeros, anywhere, usual, 1 + 1e-4 * rng.standard_normal(401)])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def ulps(actual, exact):
    """Subnormal results may be flushed, as XLA flushes them."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    is_right = (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
    is_right |= (abs(exact) < 2 * info.tiny) & (abs(actual) < 2 * info.tiny)
    errors = np.nan_to_num(abs(actual - exact) / np.spacing(abs(rounded)), nan=np.inf)
    return np.where(is_right, 0, errors).max()


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 8), ("float32", 16), ("float64", 4)])
@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt", "rsqrt"])
@np.errstate(all="ignore")
def test_within_four_ulp_or_as_close_as_xla(name, dtype, lanes):
    x = arguments(dtype)
    exact = (EXACT.get(name) or getattr(np, name))(x.astype(np.longdouble))
    with jax.enable_x64():
        xla = np.asarray(getattr(jax.lax, name)(x))
    error = ulps(native(name, x, lanes), exact)
    assert error <= 4 or error <= ulps(xla, exact) < np.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt", "rsqrt"])
@np.errstate(all="ignore")
def test_zeros_infs_and_nans(name, dtype):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, *[-1] * name.startswith("log1")], dtype)
    exact = (EXACT.get(name) or getattr(np, name))(x).astype(dtype)
    actual = native(name, x, 8)
    np.testing.assert_array_equal(actual, exact)
    assert (np.signbit(actual) == np.signbit(exact))[exact == 0].all()
