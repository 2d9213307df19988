"""interpolate, grid_sample, affine_grid, and the poolings with indices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resampling_oracle as oracle
from cases import assert_close, normal, to_layout
from harness import HAS_NATIVE
from jax.test_util import check_grads

import jconv
from jconv._src.ops import resampling

MODES = ["nearest", "nearest-exact", "area", "linear", "linear", "cubic", "cubic", "lanczos"]
WARPS = [(m, p) for m in ("nearest", "linear", "cubic") for p in ("zeros", "border", "reflection")]


@pytest.fixture(params=[True, False], ids=["native", "xla"])
def is_native(request):
    with jconv.options(native=request.param):
        yield request.param and HAS_NATIVE


def with_gradient(function, x, dy):
    y, pullback = jax.vjp(function, x)
    return y, *pullback(dy)


def backends(function, *arrays):
    return {record.backend for record in jconv.explain(function, *arrays)}


@pytest.mark.parametrize("seed", range(32))
def test_interpolate_and_its_gradient(is_native, seed):
    rng, mode = np.random.default_rng(seed), MODES[seed % 8]
    rank, last = 1 + seed // 8, bool(rng.integers(2))
    size, counts = rng.integers(1, (60, 20, 9, 5)[rank - 1], (2, rank)).tolist()
    options = {"antialias": mode == "lanczos" or (seed % 8 in (4, 6))}
    options |= {"align_corners": bool(rng.integers(2))} if seed % 8 in (3, 5) else {}
    x, dy = (normal(rng, 2, (1, 3, 9)[seed % 3], *shape) for shape in (size, counts))
    matrices = [oracle.matrix(*pair, mode, **options) for pair in zip(size, counts, strict=True)]
    expected = oracle.along_axes(x, matrices), oracle.along_axes(dy, [m.T for m in matrices])
    resize = partial(jconv.interpolate, size=counts, mode=mode, channels_last=last, **options)
    step, arrays = jax.jit(partial(with_gradient, resize)), [to_layout(a, last) for a in (x, dy)]
    assert_close(step(*arrays), tuple(to_layout(array, last) for array in expected))
    assert mode == "area" or backends(step, *arrays) <= {"native" if is_native else "xla"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_floats(is_native, rng, dtype):
    x, grid = normal(rng, 2, 3, 7, 9).astype(dtype), normal(rng, 2, 4, 5, 2).astype(dtype)
    tolerance = 4e-15 if dtype == "float64" else float(jnp.finfo(dtype).eps)
    matrices = [oracle.matrix(7, 12, "cubic"), oracle.matrix(9, 5, "cubic")]
    expected = [
        oracle.along_axes(x.astype(float), matrices),
        oracle.grid_sample(x.astype(float), grid, "linear", "zeros", False),
    ]
    ops = (
        partial(jconv.interpolate, size=(12, 5), mode="cubic"),
        partial(jconv.grid_sample, grid=grid),
    )
    with jax.enable_x64():
        for op, values in zip(ops, expected, strict=True):
            y, dx = with_gradient(op, x, values.astype(dtype))
            assert y.dtype == dx.dtype == dtype
            assert_close(y, values, tolerance)
            assert_close(np.vdot(x.astype(float), dx), np.vdot(values, values), 4 * tolerance)
        in_grid = jax.grad(lambda grid, x: jconv.grid_sample(x, grid).sum())
        assert_close(in_grid(grid, x), in_grid(grid.astype(float), x.astype(float)), tolerance)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32"])
def test_integers_are_rounded_and_clipped(is_native, rng, dtype):
    limits = np.iinfo(dtype)
    x = rng.choice([limits.min, limits.max, 5], (1, 2, 30)).astype(dtype)
    y = jconv.interpolate(x, 120, mode="cubic")
    exact = oracle.along_axes(x.astype(float), [oracle.matrix(30, 120, "cubic")])
    assert y.dtype == dtype and exact.max() > limits.max
    assert abs(np.asarray(y) - exact.clip(limits.min, limits.max)).max() <= 0.52
    np.testing.assert_array_equal(jconv.interpolate(x, 60), x.repeat(2, 2))
    np.testing.assert_array_equal(jconv.interpolate(x.repeat(2, 2), 30, mode="area"), x)
    np.testing.assert_array_equal(
        jconv.grid_sample(x, [[[-1], [1]]], align_corners=True), x[..., ::29]
    )


def test_nearest_moves_bits(is_native):
    x = np.float32([[[[-0.0, 1e-40, np.nan, np.inf] * 3]]])
    y = jconv.interpolate(x, scale_factor=2)
    assert np.asarray(y).tobytes() == x.repeat(2, 2).repeat(2, 3).tobytes()
    assert jconv.interpolate(x > 1, scale_factor=2).dtype == bool


@pytest.mark.parametrize("counts", [(13, 37), (5, 7)])
@pytest.mark.parametrize("options", [{"mode": "linear"}, {"mode": "cubic", "antialias": True}])
def test_a_nan_reaches_only_the_results_that_read_it(is_native, rng, counts, options):
    x = normal(rng, 1, 1, 12, 20)
    x[0, 0, 4, 9] = np.nan
    rows, columns = (
        oracle.matrix(n, m, **options) != 0 for n, m in zip((12, 20), counts, strict=True)
    )
    y = jconv.interpolate(x, counts, **options)
    np.testing.assert_array_equal(np.isnan(y[0, 0]), np.outer(rows[:, 4], columns[:, 9]))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_long_or_symbolic_axis_needs_no_table(monkeypatch, rng, mode):
    x, expected = normal(rng, 2, 3, 11), oracle.matrix(11, 22, mode)
    resize = jax.jit(partial(jconv.interpolate, scale_factor=2, mode=mode))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, t"), np.float32)
    assert_close(jax.export.export(resize)(spec).call(x), x @ expected.T)
    monkeypatch.setattr(resampling, "MAX_TABLE", 8)
    assert not jconv.explain(resize, x)
    assert_close(resize(x), x @ expected.T)


def test_memory_follows_the_arrays(is_native):
    x = jax.ShapeDtypeStruct((1, 1, 200_000), np.float32)
    for count in (3, 500_000):
        resize = partial(jconv.interpolate, size=count, mode="cubic", antialias=True)
        step = jax.jit(jax.value_and_grad(lambda x, resize=resize: (resize(x) ** 2).sum()))
        assert step.lower(x).compile().memory_analysis().temp_size_in_bytes < 64 << 20


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("mode", "padding_mode"), WARPS)
def test_grid_sample_and_its_gradient_in_x(is_native, rng, mode, padding_mode, rank):
    size, aligns = rng.integers(1, 7, rank) + np.arange(rank), rank == 2
    x, grid = normal(rng, 2, 3, *size), 1.5 * normal(rng, 2, *[3] * (rank - 1), 11, rank)
    dy, last = normal(rng, 2, 3, *grid.shape[1:-1]), len(mode + padding_mode) % 2 == 0
    options = mode, padding_mode, aligns
    dx = dy.reshape(2, 3, -1) @ oracle.sampling_matrices(size, grid, *options)
    expected = oracle.grid_sample(x, grid, *options), dx.reshape(x.shape)

    def step(x, dy):
        return with_gradient(
            lambda x: jconv.grid_sample(x, grid, *options, channels_last=last), x, dy
        )

    arrays = [to_layout(array, last) for array in (x, dy)]
    assert_close(jax.jit(step)(*arrays), tuple(to_layout(array, last) for array in expected))
    assert backends(step, *arrays) == {"native" if is_native else "xla"}


@pytest.mark.parametrize("channels", [1, 3, 32])
def test_a_large_step_is_three_kernels(is_native, channels):
    step = jax.value_and_grad(lambda *arrays: (jconv.grid_sample(*arrays) ** 2).sum(), (0, 1))
    shapes = (2, channels, 99, 99), (2, 99, 99, 2)
    records = jconv.explain(step, *(jax.ShapeDtypeStruct(shape, "f") for shape in shapes))
    assert {r.op for r in records} == {"grid_sample", "grid_sample_grad", "grid_sample_grad_grid"}
    assert [r.backend for r in records] == ["native" if is_native else "xla"] * 3


@pytest.mark.parametrize(("mode", "padding_mode"), WARPS[3::2])
def test_second_derivatives_in_x_and_the_grid(rng, mode, padding_mode):
    sample = partial(jconv.grid_sample, mode=mode, padding_mode=padding_mode)
    with jax.enable_x64():
        arrays = rng.standard_normal((2, 2, 4, 5)), rng.standard_normal((2, 2, 3, 2))
        check_grads(
            sample, tuple(map(jnp.asarray, arrays)), order=2, eps=1e-6, atol=1e-5, rtol=1e-5
        )


@pytest.mark.parametrize(("mode", "padding_mode"), WARPS)
def test_a_wild_point_harms_no_other(is_native, rng, mode, padding_mode):
    x, grid = normal(rng, 1, 2, 4, 5), rng.uniform(-1, 1, (1, 1, 9, 2)).astype(np.float32)
    expected = oracle.grid_sample(x, grid, mode, padding_mode, False)
    grid[0, 0, :5, 0] = np.nan, np.inf, -np.inf, 1e30, -3e38
    y, pullback = jax.vjp(lambda *a: jconv.grid_sample(*a, mode, padding_mode), x, grid)
    assert_close(y[..., 5:], expected[..., 5:])
    assert all(np.isfinite(array).all() for array in (y, *pullback(y + 1)))
    assert padding_mode != "zeros" or not y[..., :5].any()


def test_a_nan_in_the_image_is_not_read_from_outside(is_native):
    x = np.full((1, 1, 2, 2), np.nan, np.float32)
    assert jconv.grid_sample(x, np.full((1, 1, 1, 2), -3.0)) == 0


@pytest.mark.parametrize("size", [(5, 7), (3, 1, 4)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_the_grid_of_the_identity_and_of_a_flip(rng, size, align_corners):
    x, theta = normal(rng, 2, 3, *size), np.tile(np.eye(len(size), len(size) + 1), (2, 1, 1))
    theta[1, 0, 0] = -1
    grid = jconv.affine_grid(theta, x.shape, align_corners)
    y = jconv.grid_sample(x, grid, align_corners=align_corners)
    assert_close(y, np.stack([x[0], x[1, ..., ::-1]]))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_indices_point_at_the_first_maximum(is_native, rng, last, dtype):
    x = rng.integers(0, 4, (2, 9, 7, 8)).astype(dtype)
    for pool, rows, columns in [
        (
            partial(jconv.max_pool, kernel_size=3, stride=2, padding=[(1, 0), (-1, 0)]),
            [(0, 2), (1, 4), (3, 6)],
            [(1, 4), (3, 6), (5, 8)],
        ),
        (
            partial(jconv.adaptive_max_pool, output_size=(3, 2)),
            [(0, 3), (2, 5), (4, 7)],
            [(0, 4), (4, 8)],
        ),
    ]:
        expected = np.zeros((2, 9, len(rows), len(columns)), int)
        for i, j in np.ndindex(expected.shape[2:]):
            masked, window = np.full(x.shape, -1.0), (..., slice(*rows[i]), slice(*columns[j]))
            masked[window] = x[window]
            expected[..., i, j] = masked.reshape(2, 9, -1).argmax(2)
        y, indices = pool(to_layout(x, last), return_indices=True, channels_last=last)
        assert indices.dtype == np.int32
        np.testing.assert_array_equal(indices, to_layout(expected, last))
        values = np.take_along_axis(x.reshape(2, 9, -1), expected.reshape(2, 9, -1), 2)
        np.testing.assert_array_equal(y, to_layout(values.reshape(expected.shape), last))


@pytest.mark.parametrize("last", [False, True])
def test_unpooling_ignores_an_index_out_of_range(is_native, last):
    x, indices = (
        np.float32([[[1, 2, 3, 4]] * 2]),
        np.int32([[[5, -1, 8, 0], [2**31 - 1, 7, 1, -8]]]),
    )
    dy = np.arange(16, dtype=np.float32).reshape(1, 2, 8)
    x, indices, dy = (to_layout(array, last) for array in (x, indices, dy))
    y, dx = with_gradient(lambda x: jconv.max_unpool(x, indices, 2, channels_last=last), x, dy)
    expected = np.array([[[4, 0, 0, 0, 0, 1, 0, 0], [0, 3, 0, 0, 0, 0, 0, 2]]])
    np.testing.assert_array_equal(y, to_layout(expected, last))
    np.testing.assert_array_equal(dx, to_layout(np.array([[[5, 0, 0, 0], [0, 15, 9, 0]]]), last))


def test_forms_with_a_rank_take_any_batch_axes(rng):
    x = normal(rng, 2, 3, 4, 6, 5)
    y, indices = jconv.max_pool2d(x, 2, return_indices=True)
    restored = jconv.max_unpool2d(y, indices=indices, kernel_size=2, output_size=x.shape)
    assert restored.shape == x.shape and np.count_nonzero(restored) == y.size
    np.testing.assert_array_equal(restored[restored != 0], x[restored != 0])
    np.testing.assert_array_equal(
        jconv.adaptive_max_pool2d(x[0, 0], 1)[:, 0, 0], x[0, 0].max((1, 2))
    )


def test_divisor_override():
    x = np.full((1, 1, 5), 60_000, np.float16)
    assert jconv.avg_pool(x, 2, ceil_mode=True, divisor_override=4).tolist() == [[[3e4, 3e4, 15e3]]]


X = np.ones((1, 2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jconv.interpolate(X), "either size, or scale_factor"),
        (lambda: jconv.interpolate(X, 3, 2), "either size, or scale_factor"),
        (lambda: jconv.interpolate(X, 10**9), "limit of 2..40 values. Check size"),
        (lambda: jconv.interpolate(X[:, :, 0], 2**33), "over 2..31 - 1 cells"),
        (lambda: jconv.interpolate(X, 0), "size=0 is too small"),
        (lambda: jconv.interpolate(X, scale_factor=1e30), "4e.30 long"),
        (lambda: jconv.interpolate(X, scale_factor=0.1), "0.4 long"),
        (lambda: jconv.interpolate(X, scale_factor=np.nan), "finite number above 0"),
        (lambda: jax.jit(lambda s: jconv.interpolate(X, None, s))(2.0), "scale_factor is traced"),
        (lambda: jconv.interpolate(X, 3, mode="trilinear"), "'linear' serves at any rank"),
        (lambda: jconv.interpolate(X, 3, align_corners=True), "neither align_corners"),
        (lambda: jconv.interpolate(X, 3, mode="lanczos"), "needs antialias"),
        (lambda: jconv.grid_sample(X, X), "a last axis of 2"),
        (lambda: jconv.grid_sample(X, X[..., :2], padding_mode="wrap"), "'reflection'"),
        (lambda: jconv.affine_grid(X[0], (4, 4)), r"must be \(N, 2, 3\)"),
        (lambda: jconv.affine_grid(np.ones((2, 2, 3)), X.shape), "theta's batch, 2"),
        (lambda: jconv.affine_grid(np.ones((2, 2, 3)), (10**7, 10**7)), "limit of 2..40"),
        (lambda: jconv.max_unpool(X, X, 2), "must be integers"),
        (lambda: jconv.max_unpool(X, X.astype(int), 10**5), "indices of 32 bits"),
        (lambda: jconv.avg_pool(X, 2, divisor_override=0), "other than 0"),
        (lambda: jconv.onnx.resize(X, None, [1, 1, 1e9, 1e9]), "limit of 2..40"),
        (lambda: jconv.onnx.resize(X, None, [2, 2]), "one entry for each of 4 axes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_an_empty_batch(is_native):
    assert jconv.interpolate(X[:0], 5, mode="bilinear").shape == (0, 2, 5, 5)
    assert jconv.grid_sample(X[:0], X[:0, ..., :2]).shape == (0, 2, 2, 4)
    assert jconv.max_unpool(*jconv.max_pool(X[:0], 2, return_indices=True), 2).shape == X[:0].shape
