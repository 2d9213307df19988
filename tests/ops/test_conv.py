"""The meaning of each argument of the convolutions and their gradient functions."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import (
    ALGORITHMS,
    MODES,
    assert_close,
    normal,
    random_case,
    reorder_weight,
    signal,
    to_layout,
)

import jconv

X, W = signal(1, 2, 3), signal(1, 10, 100)
PLAIN_1D = {"stride": [1], "padding": [(0, 0)], "dilation": [1]}


@pytest.mark.parametrize("algorithm", ["lax", "matmul", "direct"])
@pytest.mark.parametrize(
    ("w", "options", "expected"),
    [
        (W, {}, [1, 10, 102, 20, 203, 30, 300]),
        (W, {"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": 1, "output_size": 6}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": "same"}, [1, 10, 102, 20, 203, 30]),
        (W, {"padding": "same_lower"}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": "causal"}, [1, 10, 102, 20, 203, 30]),
        (W, {"padding": [(-1, 3)]}, [0, 1, 10, 102, 20]),
        (signal(1), {"padding": "same_upper"}, [0, 1, 0, 2, 0, 3]),
        (signal(1), {"padding": "same"}, [1, 0, 2, 0, 3, 0]),
    ],
)
def test_known_transposed_answers(w, options, expected, algorithm):
    y = jconv.conv_transpose1d(X, w, stride=2, algorithm=algorithm, **options)
    assert y.tolist() == [[expected]]


def test_known_grouped_transposed_answer():
    x = np.float32([1, 10, 100, 1000]).reshape(1, 4, 1)
    w = np.arange(1, 9, dtype=np.float32).reshape(4, 2, 1)
    assert jconv.conv_transpose(x, w, groups=2).ravel().tolist() == [31, 42, 7500, 8600]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 2, "padding": "same"}, [321, 43]),
        ({"stride": 2, "padding": "SAME_UPPER"}, [321, 43]),
        ({"stride": 2, "padding": "same_lower"}, [210, 432]),
        ({"padding": "Valid"}, [321, 432]),
        ({"padding": "causal"}, [100, 210, 321, 432]),
        ({"padding": [(-1, 1)]}, [432, 43]),
        ({"padding": 1, "padding_mode": "constant"}, [210, 321, 432, 43]),
        ({"padding": 1, "padding_mode": "Reflect"}, [212, 321, 432, 343]),
        ({"padding": 1, "padding_mode": "edge"}, [211, 321, 432, 443]),
        ({"padding": 1, "padding_mode": "wrap"}, [214, 321, 432, 143]),
    ],
)
def test_known_answers(options, expected):
    assert jconv.conv1d(signal(1, 2, 3, 4), W, **options).tolist() == [[expected]]


@pytest.mark.parametrize("seed", range(200, 212))
def test_transposed_and_gradient_functions(seed):
    case = random_case(seed)
    last, layout = case.channels_last, case.weight_layout
    options = {**case.options, "channels_last": last, "weight_layout": layout}
    transposed = {**options, "output_padding": case.output_padding}
    x, y = to_layout(case.x, last), to_layout(case.y, last)
    w, w_transposed = (reorder_weight(case.w, source, layout) for source in ("OIK", "IOK"))
    image = to_layout(oracle.data_grad(case.y, case.w, case.size, **case.options), last)
    grid = to_layout(oracle.conv(case.x, case.w, **case.options), last)
    dw = oracle.weight_grad(case.x, case.y, case.kernel, **case.options)

    assert_close(jconv.conv_transpose(y, w_transposed, **transposed), image)
    assert_close(jconv.conv_grad_input(y, w, case.size, **options), image)
    assert_close(
        jconv.conv_transpose_grad_input(x, w_transposed, case.y.shape[2:], **transposed), grid
    )
    assert_close(
        jconv.conv_grad_weight(x, y, case.kernel, **options), reorder_weight(dw, "OIK", layout)
    )
    assert_close(
        jconv.conv_transpose_grad_weight(y, x, case.kernel, **transposed),
        reorder_weight(dw, "IOK", layout),
    )
    sums = case.y.astype(float).sum((0, *range(2, y.ndim)))
    assert_close(jconv.conv_grad_bias(y, channels_last=last), sums)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("mode", MODES[::3])
def test_output_padding_beyond_the_stride(rng, algorithm, mode):
    x, w, dy = normal(rng, 1, 2, 4), normal(rng, 2, 3, 2), normal(rng, 1, 3, 7)
    window = {"stride": [1], "padding": [(1, 1)], "dilation": [3], "padding_mode": mode}
    options = {**window, "output_padding": [2], "algorithm": algorithm}
    y, pullback = jax.vjp(lambda x, w: jconv.conv_transpose(x, w, **options), x, w)
    assert_close(y, oracle.conv_transpose(x, w, **window, output_padding=[2]))
    dx, dw = oracle.conv(dy, w, **window)[..., :4], oracle.weight_grad(dy, x, (2,), **window)
    assert_close(pullback(dy), (dx, dw))


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_padding_longer_than_the_axis(rng, mode, size):
    x, w = normal(rng, 1, 1, size), normal(rng, 1, 1, 2)
    options = {**PLAIN_1D, "padding": [(17, 4)], "padding_mode": mode}
    y, pullback = jax.vjp(lambda x: jconv.conv(x, w, **options), x)
    assert_close(y, oracle.conv(x, w, **options))
    assert_close(pullback(y)[0], oracle.data_grad(y, w, (size,), **options))


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("ReLU", lambda y: np.maximum(y, 0)),
        ("relu6", lambda y: np.clip(y, 0, 6)),
        ("tanh", np.tanh),
        ("sigmoid", lambda y: 1 / (1 + np.exp(-y))),
        ("silu", lambda y: y / (1 + np.exp(-y))),
        ("swish", lambda y: y / (1 + np.exp(-y))),
        (jconv.Clip(-1, 2), lambda y: np.clip(y, -1, 2)),
        (jconv.LeakyRelu(0.2), lambda y: np.where(y > 0, y, 0.2 * y)),
        (jnp.square, np.square),
    ],
)
def test_activation_follows_the_bias(rng, activation, reference):
    x, w, bias = 3 * normal(rng, 2, 2, 9), normal(rng, 3, 2, 3), normal(rng, 3, 1)
    expected = reference(oracle.conv(x, w, **PLAIN_1D) + bias)
    assert_close(jconv.conv(x, w, bias, activation=activation), expected)


def test_activation_may_close_over_a_traced_value():
    gradient = jax.grad(lambda gain: jconv.conv(X, W, activation=lambda y: gain * y).sum())(2.0)
    assert gradient == 321


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 0)])
def test_any_batch_axes(rng, batch):
    x, w = normal(rng, *batch, 6, 2), normal(rng, 4, 2, 3)
    expected = oracle.conv(x.reshape(-1, 6, 2).swapaxes(1, 2), w, **PLAIN_1D).swapaxes(1, 2)
    assert_close(jconv.conv(x, w, channels_last=True), expected.reshape(*batch, 4, 4))


def test_arguments_as_people_type_them(rng):
    x, w = normal(rng, 1, 2, 6, 7), normal(rng, 2, 1, 2, 3)
    expected = oracle.conv(x, w, [2, 2], [(1, 1), (1, 1)], [1, 1], 2)
    for stride, padding in [
        ([2, 2], np.array([[1, 1], [1, 1]])),
        (np.int64(2), [1, (1, 1)]),
        ((2,), [np.int32(1)]),
        (jnp.array([2, 2]), np.array(1)),
    ]:
        y = jconv.conv2d(x.tolist(), w, None, stride, padding, 1, np.int8(2), weight_layout="oik")
        assert_close(y, expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_round_once(algorithm, dtype):
    # The sum is 2049 + 1/8, which neither type can hold; the bias then leaves 1 + 1/8.
    x, w = signal(2048, 1, 0.125, dtype=dtype), signal(1, 1, 1, dtype=dtype)
    y = jconv.conv(x, w, np.array([-2048], dtype), algorithm=algorithm)
    assert y.dtype == dtype and y.item() == 1.125


@pytest.mark.parametrize("algorithm", ["lax", "matmul", "direct"])
def test_narrow_floats_accumulate_in_float32(algorithm):
    ones = jnp.ones((1, 1, 1024), jnp.bfloat16)
    assert jconv.conv(ones, ones, algorithm=algorithm).item() == 1024
    assert jconv.conv_transpose(ones, ones, algorithm=algorithm).max() == 1024
    assert jconv.conv_grad_bias(ones).item() == 1024


def test_gradients_keep_the_operands_dtypes():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    y, pullback = jax.vjp(lambda x, w: jconv.conv(x, w, out_dtype=jnp.float32), x, w)
    dx, dw = pullback(jnp.ones_like(y))
    assert (y.dtype, dx.dtype, dw.dtype) == (jnp.float32, jnp.bfloat16, jnp.bfloat16)
    assert (y.item(), dx.tolist(), dw.tolist()) == (321, W.tolist(), X.tolist())


@pytest.mark.parametrize(
    ("x", "w"), [("bfloat16", "float16"), ("int32", "float16"), ("float32", "complex64")]
)
def test_mixed_dtypes_promote(x, w):
    y = jconv.conv(jnp.asarray(X, x), jnp.asarray(W, w))
    assert y.dtype == jnp.promote_types(x, w) and y.item() == 321


def test_strict_promotion_is_no_obstacle():
    x = X.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(lambda w: jconv.conv(x, w, x[0, 0, :1], activation="relu").sum())(x)
    assert gradient.tolist() == X.tolist()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-13), ("complex64", 1e-5), ("complex128", 1e-13)]
)
def test_wide_and_complex_dtypes(rng, algorithm, dtype, tolerance):
    unit = 1j if dtype.startswith("complex") else 1
    x, w, dy = (
        (rng.normal(size=shape) + unit * rng.normal(size=shape)).astype(dtype)
        for shape in [(2, 2, 7), (3, 2, 3), (2, 3, 5)]
    )
    with jax.enable_x64():
        if unit == 1j and algorithm in ("blocked", "planar"):
            with pytest.raises(ValueError, match=f"no native kernel for {dtype}"):
                jconv.conv(x, w, algorithm=algorithm)
            return
        y, pullback = jax.vjp(lambda x, w: jconv.conv(x, w, algorithm=algorithm), x, w)
        results = y, *pullback(dy)
    assert {result.dtype.name for result in results} == {dtype}
    gradients = (
        oracle.data_grad(dy, w, (7,), **PLAIN_1D),
        oracle.weight_grad(x, dy, (3,), **PLAIN_1D),
    )
    assert_close(results, (oracle.conv(x, w, **PLAIN_1D), *gradients), tolerance)


def test_explain_lists_forward_and_backward_ops():
    x, w = jax.ShapeDtypeStruct((2, 4, 8), "float32"), jax.ShapeDtypeStruct((4, 1, 3), "float32")

    def loss(x, w):
        y = jconv.conv(x, w, padding=1, groups=4, padding_mode="reflect", algorithm="direct")
        return jnp.square(jconv.conv_transpose(y, w, stride=2, algorithm="lax")).sum()

    records = jconv.explain(loss, x, w)
    assert [(r.op, r.flops, r.algorithm) for r in records] == [
        ("conv", 2 * 2 * 4 * 8 * 3, "direct"),
        ("conv_transpose", 2 * 2 * 4 * 8 * 3, "lax"),
    ]
    assert records[1].shapes == ((2, 4, 8), (4, 1, 3), (2, 1, 17))
    assert len(str(records).splitlines()) == 3
    op, _, _, algorithm = record = records[0]
    assert (op, algorithm, record.backend) == ("conv", "direct", "xla")
    assert record.reason == "named in the call"
    assert sorted(record.op for record in jconv.explain(jax.grad(loss, 1), x, w)) == [
        "conv",
        "conv_grad_weight",
        "conv_transpose",
        "conv_transpose_grad_input",
        "conv_transpose_grad_weight",
    ]


def test_lax_algorithm_is_one_dilated_convolution():
    run = jax.jit(lambda x, w: jconv.conv_transpose(x, w, stride=2, algorithm="lax"))
    text = run.lower(X, W).as_text()
    assert text.count("stablehlo.convolution") == 1 and "lhs_dilate = [2]" in text


def test_without_jit():
    with jax.disable_jit():
        assert jax.grad(lambda w: jconv.conv(X, w, [1.0]).sum())(W).tolist() == X.tolist()


def test_eight_bit_floats():
    x = X.astype(jnp.float8_e4m3fn)
    y, pullback = jax.vjp(lambda w: jconv.conv(x, w, activation="relu"), x)
    (gradient,) = pullback(jnp.ones_like(y))
    assert y.dtype == gradient.dtype == x.dtype
    assert (y.item(), gradient.tolist()) == (14, X.tolist())
