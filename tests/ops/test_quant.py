"""Integer convolution: exact sums, and each runtime's rounding bit for bit."""

import pickle
import re

import integer_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, integers, normal, random_case, reorder_weight, signal, to_layout
from numpy.testing import assert_array_equal
from plans import plans_of

import jconv
from jconv import quant
from jconv._src.backends.native.runtime import host
from jconv._src.core.target import Cpu
from jconv.quant import FixedPoint, QArray

every_rounding = pytest.mark.parametrize("rounding", ["onnx", "glow", "tflite"])


def requantized(acc, s_x=1.0, s_w=1.0, **options):
    """Pass each int32 through an op, as the bias of its own channel."""
    x, weight = QArray(np.zeros((1, 1), np.int8), s_x), np.zeros((len(acc), 1, 1), np.int8)
    return quant.conv(x, QArray(weight, s_w, axis=0), acc, **options).values[:, 0]


@pytest.mark.parametrize("seed", range(600, 621))
def test_sums_are_exact(seed):
    case, rng = random_case(seed), np.random.default_rng(seed)
    x_type, w_type = rng.choice(["int8", "uint8"], 2)
    x, y = integers(rng, case.x.shape, x_type), integers(rng, case.y.shape, x_type)
    w, x_zero = integers(rng, case.w.shape, w_type), int(integers(rng, (), x_type))
    last, layout, ones = case.channels_last, case.weight_layout, [1] * len(case.size)
    algorithm = [None, "lax", "matmul", "direct"][seed % 4 if jax.default_backend() == "cpu" else 0]
    options = {
        **case.options,
        "channels_last": last,
        "weight_layout": layout,
        "algorithm": algorithm,
    }
    axis = layout.replace("K", "K" * len(ones)).index("O")

    zero = integers(rng, len(w), w_type)
    weight = QArray(reorder_weight(w, "OIK", layout), 1.0, zero, axis)
    sums = quant.conv(QArray(to_layout(x, last), 1.0, x_zero), weight, **options)
    centred = w.astype(int) - zero.reshape(-1, 1, *ones)
    assert sums.dtype == np.int32
    assert_array_equal(
        sums.values, to_layout(oracle.conv(x.astype(int) - x_zero, centred, **case.options), last)
    )

    zero = integers(rng, w.shape[1], w_type)
    weight = QArray(reorder_weight(w, "IOK", layout), 1.0, zero, axis)
    data = QArray(to_layout(y, last), 1.0, x_zero)
    sums = quant.conv_transpose(data, weight, output_padding=case.output_padding, **options)
    centred = w.astype(int) - zero.reshape(1, -1, *ones)
    expected = oracle.data_grad(y.astype(int) - x_zero, centred, case.size, **case.options)
    assert_array_equal(sums.values, to_layout(expected, last))


@pytest.mark.parametrize("op", [quant.conv, quant.conv_transpose])
@pytest.mark.parametrize("channels", [33_000, 40_000])
def test_long_sums_are_exact_or_saturate(rng, op, channels):
    x = np.full((2, channels, 1), 255, np.uint8)
    x[1] = integers(rng, (channels, 1), np.uint8)
    w = np.stack([np.full((channels, 1), -128, np.int8), integers(rng, (channels, 1), np.int8)])
    zero, bias = np.array([127, -128]), np.int32([-(2**27), 7])
    exact = x[..., 0].astype(int) @ (w[..., 0].astype(int) - zero[:, None]).T + bias
    y = op(QArray(x, 1.0), QArray(w, 1.0, zero, 0), bias, weight_layout="OIK")
    assert exact.min() < -(2**31)
    assert_array_equal(y.values[..., 0], np.clip(exact, -(2**31), 2**31 - 1))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Reads the CPU back end's HLO.")
@pytest.mark.parametrize("algorithm", [None, "lax"])
@pytest.mark.parametrize(("channels", "made", "padding"), [(16, 32, 0), (33, 16, 1), (64, 48, 3)])
def test_wide_channels_last_layers_stay_in_8_bits(rng, algorithm, channels, made, padding):
    x, w = (
        integers(rng, (2, channels, 12, 12), "uint8"),
        integers(rng, (made, channels, 3, 3), "int8"),
    )

    def sums(x, w):
        data = QArray(x.transpose(0, 2, 3, 1), 1.0, 7)
        options = {"padding": padding, "channels_last": True, "algorithm": algorithm}
        return quant.conv(data, QArray(w, 1.0), **options).values

    compiled = jax.jit(sums).lower(x, w).compile()
    expected = oracle.conv(x.astype(int) - 7, w.astype(int), (1, 1), [(padding,) * 2] * 2, (1, 1))
    assert_array_equal(compiled(x, w), to_layout(expected, True))
    if algorithm is None:
        expected = "native" if isinstance(host.describe(), Cpu) else "xla"
        assert plans_of(sums, x, w)[0][1].backend == expected
        return
    text = compiled.as_text()
    images = re.findall(r" convolution\((%[\w.]+)", text)
    assert images and all(f"{image} = s8[" in text for image in images)


def test_depthwise_transposed_parameters_on_the_input_axis():
    x, w = QArray(np.int8([[1], [2]]), 0.5), np.int8([[[3], [4]], [[5], [6]]])
    y = quant.conv_transpose(x, QArray(w, [1.0, 4.0], [1, 2], axis=0), groups=2)
    assert y.dequantize().ravel().tolist() == [1, 1.5, 12, 16]


@every_rounding
@pytest.mark.parametrize(
    ("activation", "rule"),
    [
        (None, {}),
        ("relu", {"clip": (0, 1e9)}),
        ("relu6", {"clip": (0, 6)}),
        (jconv.Clip(-1.375, 2.625), {"clip": (-1.375, 2.625)}),
        (jconv.LeakyRelu(0.1), {"alpha": 0.1}),
    ],
)
def test_requantization_eagerly_and_with_traced_scales(rng, rounding, activation, rule):
    s_w = np.exp2(rng.uniform(-26, 4, 4000)).astype(np.float32)
    s_w[:500] = np.exp2(rng.integers(-12, 2, 500))
    for s_x, s_y, z_y, dtype in [(0.5, 0.25, 3, "int8"), (0.0123, 0.0771, 120, "uint8")]:
        acc = np.clip(rng.uniform(-300, 300, 4000) * s_y / s_x / s_w, -(2**31), 2**31 - 1).astype(
            np.int32
        )
        acc[-4:] = [-(2**31), 2**31 - 1, 0, -1]
        expected = [
            integer_oracle.requantize(a, s_x, s, s_y, z_y, rounding, dtype, **rule)
            for a, s in zip(acc, s_w, strict=True)
        ]

        def run(s_x, s_w, s_y, z_y, acc=acc, dtype=dtype):
            options = {"out_dtype": dtype, "rounding": rounding, "activation": activation}
            return requantized(acc, s_x, s_w, out_scale=s_y, out_zero_point=z_y, **options)

        assert_array_equal(run(s_x, s_w, s_y, z_y), expected)
        if activation is None:
            assert_array_equal(jax.jit(run)(s_x, s_w, s_y, z_y), expected)
            assert_array_equal(jax.jit(run, static_argnums=(0, 2, 3))(s_x, s_w, s_y, z_y), expected)


def test_tflite_multiplier_equals_float64s(rng):
    from jconv._src.ops.quant.roundings import _tflite_parameters

    scales = np.exp2(rng.uniform(-30, 30, (3, 3000))).astype(np.float32)
    # These put the quotient's fraction just below a half, where rounding twice matters.
    for column, divisor in enumerate(range(2**24 - 1, 2**24 - 400, -2)):
        scales[:, column] = [2**23, (divisor // 2) * pow(2**31, -1, divisor) % divisor, divisor]
    scales[:, -1] = [1 + 2**-23, 1 - 2**-23, 1]
    expected = [integer_oracle.tflite_parameters(x * w / y) for x, w, y in scales.T.tolist()]
    assert_array_equal(jax.jit(_tflite_parameters)(scales).T, expected)


def test_known_answers():
    for m, expected in zip(
        [1.25, 0.5, 0.1, 0.001, 1e-5],
        [(0, 8, 320), (0, 1, 1), (0, 12, 410), (3, 15, 262), (8, 16, 168)],
        strict=True,
    ):
        assert FixedPoint.from_scale(m) == expected
    odd, half = np.int32([-5, -3, -1, 1, 3, 5]), {"out_scale": 2.0, "out_zero_point": 1}
    assert requantized(odd, **half).tolist() == [-1, -1, 1, 1, 3, 3]
    for rounding in ("glow", "TFLite"):
        assert requantized(odd, rounding=rounding, **half).tolist() == [-1, 0, 1, 2, 3, 4]
    y = requantized(np.int32([-6, -2, -1, 1, 2, 5, 6]), out_scale=4.0, rounding="tflite")
    assert y.tolist() == [-2, -1, 0, 1, 1, 2, 2]
    x = QArray(signal(11, 12, 13, dtype=np.uint8), 1.0, 10)
    y = quant.conv_transpose(x, QArray(signal(1, 10, 100, dtype=np.int8), 1.0), stride=2)
    assert y.values.tolist() == [[[1, 10, 102, 20, 203, 30, 300]]]
    x, w = (
        QArray(np.full((1, 2, 1), 255, np.uint8), 1.0),
        QArray(np.full((1, 2, 1), 127, np.int8), 1.0),
    )
    assert quant.conv(x, w, out_scale=512.0).values.item() == 127


@pytest.mark.parametrize(("rounding", "tie"), [("glow", 15), ("onnx", 14)])
def test_grouped_case_in_glows_layout(rounding, tie):
    x = QArray(np.int8([3, 4, 4, 5, 5, 5, 6, 6, 7, 7, 7, 8]).reshape(1, 2, 3, 2), 2.5, 3)
    w = QArray(np.int8([1, 2] * 4).reshape(4, 2, 1, 1), 1.0)
    options = {"groups": 2, "channels_last": True, "weight_layout": "OKI", "rounding": rounding}
    y = quant.conv(x, w, np.int32([0, 1, 1, 2]), out_scale=2.0, out_zero_point=2, **options)
    assert y.values.ravel().tolist() == [10, 11, 12, 13, 13, tie, 16, 17, tie, 16, 18, 20]


def test_fixed_point_never_wraps(rng):
    scales = np.exp2(rng.uniform(-70, 20, 2000)).astype(np.float32)
    scales[:3] = [255 / 128 / 4096, 2**-40, 8]
    parameters = [integer_oracle.glow_parameters(m) for m in scales]
    assert_array_equal(np.transpose(FixedPoint.from_scale(scales)), parameters)
    values = integers(rng, 2000, np.int32)
    exact = [integer_oracle.glow_scale(int(v), *p) for v, p in zip(values, parameters, strict=True)]
    assert_array_equal(
        FixedPoint.from_scale(scales).apply(values), np.clip(exact, -(2**31), 2**31 - 1)
    )


def test_ready_made_fixed_points():
    y = requantized(
        QArray(np.int8([11, -99, 3]), 1.0, 1).values,
        out_scale=1.0,
        rounding="glow",
        bias_requantize=FixedPoint(0, 0, 4),
        requantize=FixedPoint(1, np.array([0, 3, 1]), [1, 3, 5]),
    )
    assert y.tolist() == [22, -74, 15]


@every_rounding
def test_kinds_of_bias(rng, rounding):
    s_x, s_w = np.float32(0.037), rng.uniform(0.001, 0.01, 300).astype(np.float32)
    sum_scale, floats, small = s_x * s_w, normal(rng, 300), integers(rng, 300, np.int8)
    large = integers(rng, 300, np.int32)

    def bias_of(bias):
        x, weight = QArray(np.int8([[0]]), s_x), QArray(np.zeros((300, 1, 1), np.int8), s_w, axis=0)
        return quant.conv(x, weight, bias, rounding=rounding).values[:, 0]

    assert_array_equal(bias_of(floats), np.rint(floats / sum_scale))
    assert_array_equal(bias_of(QArray(large, sum_scale, axis=0)), large)
    steps, s_b = small.astype(int) - 5, np.float32(0.02)
    expected = np.rint(steps.astype(np.float32) * s_b / sum_scale)
    if rounding == "glow":
        expected = [
            integer_oracle.scale_by(int(v), s_b / s, "glow")
            for v, s in zip(steps, sum_scale, strict=True)
        ]
    assert_array_equal(bias_of(QArray(small, s_b, 5)), expected)


@pytest.mark.parametrize(("dtype", "lowest"), [("int8", -128), ("uint8", 0)])
def test_quantize_from_the_range(rng, dtype, lowest):
    x = normal(rng, 3, 5000) + np.float32([[0], [9], [0]])
    x[2] = 0
    low, high = np.minimum(x.min(1), 0), np.maximum(x.max(1), 0)
    for symmetric in (False, True):
        scale = np.abs(x).max(1) / np.float32(127) if symmetric else (high - low) / np.float32(255)
        scale[2] = 1
        zero = np.full(3, lowest + 128) if symmetric else np.rint(lowest - low / scale)
        q = quant.quantize(x, dtype=dtype, axis=0, symmetric=symmetric)
        assert_array_equal(q.scale, scale)
        assert_array_equal(q.zero_point, zero)
        assert_array_equal(
            q.values, np.clip(np.rint(x / scale[:, None]) + zero[:, None], lowest, lowest + 255)
        )
    fitted = quant.quantize(x, zero_point=lowest + 100, dtype=dtype)
    assert np.abs(fitted.dequantize() - x).max() <= fitted.scale * 0.501


def test_quantize_divides_exactly_at_ties():
    scale = np.float32(0.0123)
    x = (np.arange(-120, 120, dtype=np.float32) + 0.5) * scale
    assert_array_equal(jax.jit(lambda x: quant.quantize(x, scale, 0).values)(x), np.rint(x / scale))


def test_fake_quantize_passes_the_gradient_straight_through():
    x = jnp.asarray([-np.inf, -1.2, 0.3, 63.7, 63.8], jnp.float32)
    y, pullback = jax.vjp(lambda x: quant.fake_quantize(x, 0.5, 0), x)
    assert y.tolist() == [-64, -1, 0.5, 63.5, 63.5]
    assert pullback(jnp.full(5, 2.0))[0].tolist() == [0, 2, 2, 2, 0]
    assert quant.fake_quantize(x[1:].astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2**-11), ("bfloat16", 2**-8)]
)
def test_float_ops_take_an_int8_weight(rng, dtype, tolerance):
    x, weight = (
        jnp.asarray(normal(rng, 2, 4, 9), dtype),
        quant.quantize(normal(rng, 4, 4, 3), axis=0, symmetric=True),
    )
    w = np.asarray(weight.values) * np.asarray(weight.scale, float)[:, None, None]
    for op, expected in [
        (jconv.conv1d, oracle.conv(x, w, [1], [(0, 0)], [1])),
        (jconv.conv_transpose, oracle.conv_transpose(x, w, [1], [(0, 0)], [1])),
        (jconv.causal_conv1d, oracle.conv(x, w, [1], [(2, 0)], [1])),
    ]:
        y, pullback = jax.vjp(lambda x, op=op: op(x, weight), x)
        assert y.dtype == pullback(y)[0].dtype == dtype
        assert_close(y, expected, tolerance)


def test_qarray_is_a_pytree_with_stable_paths(rng):
    q = quant.quantize(normal(rng, 2, 3), axis=1)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert paths == [".values", ".scale", ".zero_point"]
    assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), jax.jit(QArray.dequantize)(q))


def test_vmap_over_examples_and_their_scales(rng):
    x, weight = normal(rng, 3, 2, 6), quant.quantize(normal(rng, 2, 2, 3))

    def layer(x):
        return quant.conv(quant.quantize(x), weight, out_scale=0.05).values

    assert_array_equal(jax.vmap(layer)(x), [layer(example) for example in x])


@pytest.mark.parametrize("op", [quant.conv, quant.conv_transpose])
@pytest.mark.parametrize("shape", [(4, 4, 3), (4, 1, 3), (200, 200, 170)])
def test_cuda_lowering_has_no_integer_convolution_and_no_tf32(op, shape):
    x, w = (
        QArray(np.zeros((1, shape[0], 200), np.uint8), 1.0),
        QArray(np.zeros(shape, np.int8), 1.0),
    )
    run = jax.jit(lambda x, w: op(x, w, groups=shape[0] // shape[1], out_scale=1.0).values)
    text = jax.export.export(run, platforms=["cuda"])(x, w).mlir_module()
    for line in re.findall(r"stablehlo\.(?:convolution|dot_general).*", text):
        assert "HIGHEST" in line if "xf32>" in line else "dot_general" in line
    assert "f64" not in text


X, W = QArray(np.ones((1, 2, 4), np.int8), 1.0), QArray(np.ones((3, 2, 2), np.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QArray(X.values, 0.0), ValueError, r"QArray: scale must be positive and finite"),
        (lambda: QArray(X.values, np.nan), ValueError, r"positive and finite"),
        (lambda: QArray(X.values, 1e39), ValueError, r"finite in float32"),
        (lambda: QArray(X.values, 1.0, 128), ValueError, r"zero_point .* -128 to 127 for int8"),
        (lambda: QArray(X.values, 1.0, 0.5), ValueError, r"zero_point must be an integer"),
        (lambda: QArray(X.values, [1.0, 2.0]), ValueError, r"axis must name the channel axis"),
        (lambda: QArray(W.values, [1.0, 2.0], axis=0), ValueError, r"axis 0 .* has 3 channels"),
        (lambda: QArray(W.values, 1.0, axis=3), ValueError, r"axis=3 is out of range"),
        (lambda: QArray(np.ones(2), 1.0), TypeError, r"not float64.*quantize"),
        (lambda: quant.conv(X.values, W), TypeError, r"quant.conv: x must be a QArray"),
        (lambda: jconv.conv(X, W), TypeError, r"x is a QArray.*jconv.quant"),
        (lambda: quant.conv(X, QArray(W.values, [1, 2], axis=1)), ValueError, r"axis 1.* axis 0"),
        (lambda: quant.conv(QArray(X.values, [1, 2], axis=1), W), ValueError, r"x must have one"),
        (lambda: quant.conv(X, W, out_scale=-1.0), ValueError, r"out_scale must be positive"),
        (lambda: quant.conv(X, W, out_scale=1.0, out_zero_point=200), ValueError, r"-128 to 127"),
        (lambda: quant.conv(X, W, out_zero_point=1), ValueError, r"need out_scale"),
        (lambda: quant.conv(X, W, out_dtype="int8"), ValueError, r"out_dtype needs out_scale"),
        (lambda: quant.conv(X, W, activation="tanh"), ValueError, r"'tanh' has no integer form"),
        (lambda: quant.conv(X, W, activation=jnp.abs), ValueError, r"no integer form"),
        (lambda: quant.conv(X, W, rounding="up"), ValueError, r"rounding='up'.*'tflite'"),
        (lambda: quant.conv(X, W, np.array([2**31, 0, 0])), ValueError, r"bias must fit int32"),
        (lambda: quant.conv(X, W, bias_requantize=FixedPoint(0, 0, 1)), ValueError, r"'glow'"),
        (lambda: quant.conv(X, W, algorithm="winograd"), ValueError, r"not exact"),
        (lambda: FixedPoint(-1, 0, 1).apply(1), ValueError, r"pre_shift must not be negative"),
        (lambda: FixedPoint.from_scale(0.0), ValueError, r"positive and finite"),
        (lambda: quant.quantize([1.0, np.inf]), ValueError, r"quant.quantize: x holds an inf"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@every_rounding
def test_x64_changes_nothing(rng, rounding):
    x, w, bias = normal(rng, 2, 4, 9), normal(rng, 4, 2, 3), normal(rng, 4)

    def run():
        options = {"out_scale": 0.05, "rounding": rounding, "activation": jconv.LeakyRelu(0.1)}
        y = quant.conv_transpose(quant.quantize(x), quant.quantize(w), bias, 2, groups=2, **options)
        return jax.tree.leaves(y)

    with jax.enable_x64():
        wide = run()
    for actual, expected in zip(wide, run(), strict=True):
        assert_array_equal(actual, expected, strict=True)
