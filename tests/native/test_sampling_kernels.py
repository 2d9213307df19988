"""The resampling kernels beside guard pages, in every vector width, and cut into many tiles."""

from dataclasses import replace

import numpy as np
import pytest
import resampling_oracle as oracle
from cases import assert_close, normal
from harness import cpu_with, needs_native, run_program
from layers import SEEDS

from jconv._src.backends.native import sampling
from jconv._src.core.formula import IDENTITY, OPERAND, Formula, Operand, Term
from jconv._src.core.geometry import round_up
from jconv._src.core.resampling import ResampleProblem, Resampling, Taps
from jconv._src.core.target import Target
from jconv._src.core.warping import IndexedProblem, SlopeProblem, Warp, WarpProblem

pytestmark = needs_native
F32 = np.dtype(np.float32)


def check(rng, p, arrays, expected, fuses=True):
    """With a bias, a residual and a relu in some cases."""
    if fuses and rng.integers(2):
        bias, residual = normal(rng, expected.shape[p.channel_axis]), normal(rng, *expected.shape)
        reads = Operand((p.channel_axis,)), Operand(tuple(range(expected.ndim)))
        terms = (
            Term(OPERAND),
            Term(OPERAND),
            Term("add", (0, 1)),
            Term("add", (3, 2)),
            Term("relu", (4,)),
        )
        p, arrays = replace(p, epilogue=Formula(terms, reads)), [*arrays, bias, residual]
        shift = bias.reshape(-1, *[1] * (expected.ndim - 1 - p.channel_axis))
        expected = np.maximum(expected + shift + residual, 0)
    recipe = sampling.plan(
        p, Target("cpu", True, native=cpu_with(int(rng.choice([4, 8, 16]))))
    ).recipe
    sizes = zip(recipe.schedule.sizes, recipe.schedule.units, strict=True)
    tile = tuple(min(n, round_up(int(rng.integers(1, n + 1)), unit)) for n, unit in sizes)
    cut = replace(recipe, schedule=recipe.schedule.with_tile(tile))
    operands = [np.ascontiguousarray(array) for array in recipe.operands(p, *arrays)]
    results = [
        run_program(own.program(p), p.result_shape, p.dtype, operands, at_end)
        for own, at_end in [(recipe, True), (cut, True), (cut, False)]
    ]
    assert_close(results[0], expected)
    assert all(result.tobytes() == results[0].tobytes() for result in results)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_resamplings(seed):
    rng = np.random.default_rng(seed)
    rank, mode = int(rng.integers(1, 4)), str(rng.choice(["nearest", "linear", "cubic", "area"]))
    sizes = rng.integers(1, (90, 25, 9)[rank - 1], (rank, 2)).tolist()
    matrices = [oracle.matrix(*pair, mode) for pair in sizes]
    taps = [Taps.of(m.shape[1], np.arange(m.shape[1])[None].repeat(len(m), 0), m) for m in matrices]
    if rank == 3 and rng.integers(2):
        taps[1], matrices[1] = None, np.eye(sizes[1][0])
    transposed = bool(rng.integers(2))
    matrices = [m.T if transposed else m for m in matrices]
    shape = int(rng.choice([1, 2, 37])), *(m.shape[1] for m in matrices)
    shape += tuple(rng.choice([1, 3, 9, 21, 300], rng.integers(2)).tolist())
    x = rng.integers(0, 256, shape, np.uint8) if rng.random() < 0.2 else normal(rng, *shape)
    p = ResampleProblem(Resampling(1, tuple(taps), transposed), shape, x.dtype, F32, IDENTITY)
    check(rng, p, [x], oracle.along_axes(x, matrices, first=1))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_warps(seed):
    rng = np.random.default_rng(seed)
    rank, mode = int(rng.integers(1, 4)), str(rng.choice(["nearest", "linear", "linear", "cubic"]))
    size, count = rng.integers(1, 7, rank), int(rng.choice([1, 13, 50 if rank > 1 else 1100]))
    channels, last, transposed = int(rng.choice([1, 3, 16, 41])), *map(bool, rng.integers(0, 2, 2))
    grid = normal(rng, 2, count, rank)
    points = (((grid + 1) * size[::-1] - 1) / 2).astype(F32)
    points = points.round() if mode == "nearest" else points
    matrices = oracle.sampling_matrices(size, grid, mode, "zeros", False)
    wild = rng.random(points.shape[:2]) < 0.1
    points[wild, -1], matrices[wild] = rng.choice([np.nan, np.inf, -1e30, 3e9], wild.sum()), 0
    matrices = matrices.mT if transposed else matrices
    x = normal(rng, 2, matrices.shape[2], channels)
    x, expected = (array if last else array.mT for array in (x, matrices @ x))
    warp = Warp(mode, tuple(size[::-1].tolist()), (0,) * rank, last, transposed)
    p = WarpProblem(x.shape, matrices.shape[1], last, F32, F32, IDENTITY, warp, count)
    check(rng, p, [x, points], expected, fuses=not transposed)


@pytest.mark.parametrize("seed", range(18))
def test_random_slopes(seed):
    rng, rank, mode = np.random.default_rng(seed), 1 + seed % 3, ("linear", "cubic")[seed % 2]
    size, count, last = rng.integers(2, 7, rank), int(rng.choice([1, 13, 70])), seed > 5
    x, dy = (normal(rng, 2, n, (1, 3, 16, 41)[seed % 4]) for n in (size.prod(), count))
    points = (
        rng.integers(-2, 7, (2, count, rank)) + rng.uniform(0.1, 0.9, (2, count, rank))
    ).astype(F32)

    def values(step):
        grid = (2 * (points + step) + 1) / size[::-1] - 1
        return (oracle.sampling_matrices(size, grid, mode, "zeros", False) @ x * dy).sum(2)

    expected = np.stack([(values(step) - values(-step)) / 2e-5 for step in 1e-5 * np.eye(rank)], 2)
    x, dy = (array if last else array.mT for array in (x, dy))
    warp = Warp(mode, tuple(size[::-1].tolist()), (0,) * rank, last)
    p = SlopeProblem(x.shape, count, last, F32, F32, IDENTITY, warp, count)
    check(rng, p, [x, points, dy], expected, fuses=False)


@pytest.mark.parametrize("seed", range(12))
def test_random_unpoolings(seed):
    rng, last = np.random.default_rng(seed), bool(seed % 2)
    x, cells = normal(rng, 3, int(rng.choice([1, 5, 40])), 17), int(rng.integers(1, 60))
    indices = rng.integers(-9, cells + 9, x.shape).astype(np.int32)
    indices.flat[:2], expected = (-(2**31), 2**31 - 1), np.zeros((*x.shape[:2], cells), F32)
    for index, cell in np.ndenumerate(indices):
        if 0 <= cell < cells:
            expected[*index[:2], cell] = x[index]
    x, indices, expected = (array.mT if last else array for array in (x, indices, expected))
    check(
        rng, IndexedProblem(x.shape, cells, last, F32, F32, IDENTITY), [x, indices], expected, False
    )
