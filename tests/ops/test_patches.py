"""unfold, fold, pad and pad_grad."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import MODES, assert_close, normal, random_case, signal, to_layout
from transformations import PAIRS, compose, linear_transpose

import jconv


@pytest.mark.parametrize("seed", range(400, 424))
def test_unfold_and_fold_on_random_geometries(rng, seed):
    case = random_case(seed)
    window = {name: value for name, value in case.options.items() if name != "groups"}
    options = {**window, "channels_last": case.channels_last}
    expected = oracle.unfold(case.x, case.kernel, **window)
    columns = normal(rng, *expected.shape)
    image = oracle.fold(columns, case.size, case.kernel, **window)
    counts = oracle.fold(np.ones_like(columns), case.size, case.kernel, **window)

    @jax.jit
    def run(x, columns, flat):
        y, pullback = jax.vjp(lambda x: jconv.unfold(x, case.kernel, keep_grid=True, **options), x)
        mean = jconv.fold(flat, case.size, case.kernel, reduce="mean", **options)
        return y, *pullback(columns), jconv.fold(columns, case.size, case.kernel, **options), mean

    flat = columns.reshape(*columns.shape[:2], -1)
    y, *sums = run(*(to_layout(a, case.channels_last) for a in (case.x, columns, flat)))
    np.testing.assert_array_equal(y, to_layout(expected, case.channels_last))
    wanted = (image, image, image / np.maximum(counts, 1))
    assert_close(sums, [to_layout(a, case.channels_last) for a in wanted])


@pytest.mark.parametrize("seed", range(500, 516))
def test_pad_and_pad_grad_on_random_amounts(rng, seed):
    case, mode = random_case(seed, modes=MODES[1:]), MODES[seed % 4]
    padding = [(a * 3 if a > 0 else a, b * 2 if b > 0 else b) for a, b in case.options["padding"]]
    ones, last = [1] * len(padding), case.channels_last
    expected = oracle.unfold(case.x, ones, ones, padding, ones, mode)
    y = jconv.pad(to_layout(case.x, last), padding, mode, channels_last=last)
    np.testing.assert_array_equal(y, to_layout(expected, last))
    dy = normal(rng, *expected.shape)
    dx = jconv.pad_grad(to_layout(dy, last), padding, mode, channels_last=last)
    assert_close(dx, to_layout(oracle.fold(dy, case.size, ones, ones, padding, ones, mode), last))


def test_known_answers():
    assert jconv.unfold(signal(np.inf, 1, 2), (2,)).tolist() == [[[np.inf, 1], [1, 2]]]
    large = signal(16777217, 1, 2, dtype=np.int32)
    assert jconv.unfold(large, (2,)).tolist() == [[[16777217, 1], [1, 2]]]
    assert jconv.fold(np.ones((1, 2, 2)), (5,), (2,), stride=2).tolist() == [[[1, 1, 1, 1, 0]]]
    columns = jconv.unfold(signal(1, 2, 3, 4), (2,))
    assert jconv.fold(columns, (4,), (2,)).tolist() == [[[1, 4, 6, 4]]]
    assert jconv.fold(columns, (4,), (2,), reduce="Mean").tolist() == [[[1, 2, 3, 4]]]
    peak = jconv.fold(jnp.ones((1, 512, 512), jnp.bfloat16), (1023,), (512,)).max()
    assert peak == 512 and peak.dtype == jnp.bfloat16
    assert jconv.pad(signal(1, 2, 3), (4, 4), "reflect").tolist() == [
        [[1, 2, 3, 2] * 2 + [1, 2, 3]]
    ]
    assert jconv.pad(signal(1, 2, 3, 4), (-1, 2), "reflect").tolist() == [[[2, 3, 4, 3, 2]]]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"]
)
def test_copies_keep_every_bit(rng, dtype):
    dtype = jnp.dtype(dtype)
    x = rng.integers(0, 2 if dtype == "bool" else 256, (2, 2, 300 * dtype.itemsize), np.uint8).view(
        dtype
    )
    for kernel, mode in [(3, "zeros"), (1, "reflect")]:
        expected = oracle.unfold(x, [kernel], [1], [(2, 1)], [1], mode).tobytes()
        assert (
            np.asarray(jconv.unfold(x, [kernel], 1, [(2, 1)], padding_mode=mode)).tobytes()
            == expected
        )
    assert np.asarray(jconv.pad(x, (2, 1), "reflect")).tobytes() == expected


def test_fold_of_integers():
    columns = np.full((2, 3), 200, np.uint8)
    assert jconv.fold(columns, [4], 2, reduce="mean").tolist() == [[200.0] * 4]
    assert jconv.fold(columns > 0, [5], 2, padding=[(0, -1)]).tolist() == [[True] * 4 + [False]]
    assert jconv.fold(columns.astype(np.int32) + 2**24 + 1, [4], 2)[0, 1] == 2**25 + 402


def test_batch_axes_and_plain_ints(rng):
    x = normal(rng, 2, 3, 2, 4, 5)
    expected = oracle.unfold(x.reshape(6, 2, 4, 5), (2, 2), [1, 1], [(0, 0)] * 2, [1, 1])
    np.testing.assert_array_equal(jconv.unfold(x, (2, 2)), expected.reshape(2, 3, 8, 12))
    np.testing.assert_array_equal(jconv.unfold(x[0, 0], 2), expected[0].reshape(8, 12))
    assert jconv.fold(np.ones((8, 9)), 4, 2).shape == (2, 4, 4)
    assert jconv.fold(jconv.unfold(x[0, :0], 2), (4, 5), 2).shape == (0, 2, 4, 5)
    assert jconv.pad(x, (1, 2), channels_last=True).shape == (2, 3, 2, 7, 5)


def test_pad_value():
    assert jconv.pad(signal(1, 2), (1, 0), "constant", -np.inf).tolist() == [[[-np.inf, 1, 2]]]
    assert jconv.pad(signal(1, dtype=np.uint32), (0, 1), value=2**32 - 1).tolist() == [
        [[1, 2**32 - 1]]
    ]
    assert jconv.pad(signal(1, 2), (0, 1), "edge", 0).tolist() == [[[1, 2, 2]]]
    assert jax.grad(lambda value: jconv.pad(signal(1, 2), (1, 2), value=value).sum())(0.0) == 3


@pytest.mark.parametrize("stride", [512, 1])
def test_long_windows_are_not_unrolled(stride):
    def round_trip(x):
        return jconv.fold(jconv.unfold(x, (2048,), stride=stride), (4096,), (2048,), stride=stride)

    lowered = jax.jit(round_trip).lower(np.ones((1, 1, 4096), np.float32))
    assert len(lowered.as_text().splitlines()) < 600
    assert lowered.compile()(np.ones((1, 1, 4096), np.float32)).max() == 2048 // stride


def moved(x, scale):
    columns = jconv.unfold(x, (3,), padding=1, stride=2, padding_mode="circular") * scale[0]
    image = jconv.pad(jconv.fold(columns, (5,), (3,), padding=1, stride=2), (2, 1), "reflect")
    return jconv.pad_grad(image, (1, 1), "replicate")


def moved_by_matrices(x, scale):
    def matrix(size, kernel, stride, padding, mode):
        basis = np.eye(size, dtype=np.float32)[:, None]
        return oracle.unfold(basis, [kernel], [stride], [padding], [1], mode).reshape(size, -1)

    columns = (x @ matrix(5, 3, 2, (1, 1), "circular")).reshape(2, 3, 3) * scale[0]
    image = columns.reshape(2, 1, 9) @ matrix(5, 3, 2, (1, 1), "zeros").T
    return image @ matrix(5, 1, 1, (2, 1), "reflect") @ matrix(6, 1, 1, (1, 1), "replicate").T


@pytest.mark.parametrize("names", [*PAIRS[::3], "transpose", "hessian"], ids=str)
def test_transformations(rng, names):
    def transform(f):
        if names == "hessian":
            return jax.hessian(lambda x, scale: jnp.sin(f(x, scale)).sum())
        return linear_transpose(f, 0) if names == "transpose" else compose(names, f)

    run = jax.jit(lambda *operands: [transform(f)(*operands) for f in (moved, moved_by_matrices)])
    assert_close(*run(normal(rng, 2, 1, 5) / 2, normal(rng, 1, 2, 3, 3) / 2))


def test_explain_has_one_record_per_op():
    records = jconv.explain(moved, np.ones((2, 1, 5)), np.ones((1, 2, 3, 3)))
    assert [record.op for record in records] == ["unfold", "fold", "pad", "pad_grad"]


IMAGE = np.ones((1, 2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("unfold", (IMAGE[None], 2), r"plain kernel_size=2 means 2-D.*\(2,\) for 1-D"),
        ("unfold", (IMAGE, 5), r"longer than the padded input \(4, 4\)"),
        ("unfold", (IMAGE, (1, 1, 1, 1)), r"1 to 3 spatial axes"),
        ("fold", (np.ones((1, 8, 8)), 4, 2), r"has 8 blocks, but output_size \(4, 4\) has 9"),
        ("fold", (np.ones((1, 8, 1, 9)), 4, 2), r"has 1 x 9 blocks.* grid of \(3, 3\)"),
        ("fold", (np.ones((1, 7, 9)), 4, 2), r"7 channels.* multiple of 4"),
        ("fold", (np.ones((1, 1, 1, 8, 9)), 4, 2), r"2-D fold takes"),
        ("pad", (IMAGE, (1, 2, 3, 4)), r"last axis first.*\[\(3, 4\), \(1, 2\)\]"),
        ("pad", (IMAGE, 1), r"how many axes.*\[\(1, 1\), \(1, 1\)\]"),
        ("pad", (IMAGE, (1, 2, 3)), r"not 1 to 3 pairs"),
        ("pad", (IMAGE, (-2, -2)), r"crop spatial size \(4,\) to \(0,\)"),
        ("pad", (IMAGE, (-4, 2), "reflect"), r"leaves none"),
        ("pad", (IMAGE, (1, 1), "reflect", 2), r"only with mode 'zeros'"),
        ("pad", (IMAGE.astype(np.uint8), (1, 1), "zeros", -1), r"value=-1 does not fit .* uint8"),
        ("pad_grad", (IMAGE, (3, 3)), r"less than its padding"),
    ],
)
def test_errors(function, arguments, message):
    with pytest.raises(ValueError, match=f"^jconv.{function}: .*{message}"):
        getattr(jconv, function)(*arguments)


@pytest.mark.parametrize("last", [False, True])
def test_frames_with_a_long_hop(rng, last):
    x = normal(rng, 2, 3, 150)
    expected = oracle.unfold(x, [37], [16], [(5, 0)], [1])
    y = jconv.unfold(to_layout(x, last), [37], 1, [(5, 0)], 16, channels_last=last)
    np.testing.assert_array_equal(y, to_layout(expected, last))


@pytest.mark.parametrize(("amounts", "cell"), [((-5, 4), 2), ((-3, 1), 2), ((9, -7), 0)])
def test_replicate_may_crop_a_whole_axis(amounts, cell):
    x, length = np.array([[[1.0, 2.0, 3.0]]], np.float32), 3 + sum(amounts)
    expected = np.full((1, 1, length), x[0, 0, cell])
    np.testing.assert_array_equal(jconv.pad(x, amounts, "replicate"), expected)
    border = {"padding": [amounts], "padding_mode": "replicate"}
    np.testing.assert_array_equal(jconv.conv(x, np.ones((1, 1, 1), "f"), **border), expected)
    np.testing.assert_array_equal(jconv.unfold(x, (1,), **border), expected)
    ones, gradient = np.ones_like(expected), length * np.eye(3)[None, None, cell]
    np.testing.assert_array_equal(jconv.pad_grad(ones, amounts, "replicate"), gradient)
    np.testing.assert_array_equal(jconv.fold(ones, (3,), (1,), **border), gradient)


def test_another_mode_says_what_to_write():
    with pytest.raises(ValueError, match=r"pad by \(0, 2\) and then by \(-3, 0\)"):
        jconv.pad(np.ones((1, 3)), (-3, 2), "reflect")
