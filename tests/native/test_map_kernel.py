"""The kernel of a map, on guarded memory and for any CPU."""

import jax.numpy as jnp
import numpy as np
import pytest
from harness import Pool, cpu_with, needs_native, run_map

from jconv._src.core.formula import OPERAND, Formula, Operand, Result, Term
from jconv._src.core.maps import MapProblem

pytestmark = needs_native
SIZES = [1, 2, 3, 7, 16, 40, 49, 96, 515, 1100, 20_000]
TERMS = (
    *[Term(OPERAND)] * 3,
    Term("sub", (1, 2)),
    Term("gt", (4, 3)),
    Term("select_n", (5, 3, 4)),
    Term("mul", (6, 6)),
)


def some_axes(rng, rank):
    return tuple(axis for axis in range(rank) if rng.random() < 0.5)


def random_map(rng, dtype):
    """With operands and the results in NumPy. Small integers keep every sum exact."""
    while not 2 <= np.prod(shape := rng.choice(SIZES, rng.integers(1, 6)).tolist()) <= 150_000:
        pass
    rank, wide = len(shape), np.dtype("float64" if dtype == "float64" else "float32")
    axes = [tuple(range(rank)), some_axes(rng, rank), some_axes(rng, rank)]
    sizes = [[n if axis in own else 1 for axis, n in enumerate(shape)] for own in axes]
    a, b, c = (rng.integers(-3, 4, size).astype(float) for size in sizes)
    values = {5: a - b > c, 6: np.maximum(a - b, c), 7: np.maximum(a - b, c) ** 2}
    results = [Result(6, (), dtype), Result(5, (), "bool")]
    results += [Result(n, some_axes(rng, rank) or (0,), wide.name) for n in (6, 7)]
    results = [results[n] for n in rng.permutation(4)[: rng.integers(1, 5)]]
    formula = Formula(TERMS, tuple(Operand(own, dtype) for own in axes), tuple(results))
    expected = [values[r.value].sum(r.summed) if r.summed else values[r.value] for r in results]
    arrays = [array.astype(jnp.dtype(dtype)) for array in (a, b, c)]
    return MapProblem(tuple(shape), formula, wide), arrays, expected


@pytest.mark.parametrize("seed", range(48))
def test_a_random_map(seed):
    rng, dtype = (
        np.random.default_rng(seed),
        ["float32", "bfloat16", "float16", "float64"][seed % 4],
    )
    problem, arrays, expected = random_map(rng, dtype)
    actual = run_map(problem, cpu_with([4, 8, 16][seed % 3]), arrays, at_end=seed % 5 > 0)
    for ours, exact in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours.astype(float).ravel(), exact.ravel())


@pytest.mark.parametrize("summed", [(0, 1), (0, 2), (1,), (2,), (0, 1, 2)])
def test_a_sum_has_the_same_bits_with_any_threads(rng, summed):
    x = rng.standard_normal((8, 1500, 48), np.float32)
    problem, pools = MapProblem.summing(x.shape, x.dtype, summed), [Pool() for _ in range(3)]
    (first,), *others = (
        run_map(problem, cpu_with(8, threads=threads), [x], pool=pool)
        for threads, pool in zip((1, 2, 64), pools, strict=True)
    )
    assert all(np.array_equal(first, other) for (other,) in others)
    assert 0 == len(pools[0].threads) < len(pools[1].threads) < len(pools[2].threads)
    np.testing.assert_allclose(first.ravel(), x.sum(summed, float).ravel(), atol=1e-3)
