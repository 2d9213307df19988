"""More borders, more axes, integers and the FFT."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import MODES, assert_close, integers, layer, normal, random_case, signal, to_layout
from harness import HAS_NATIVE

import jconv
from jconv._src.backends.xla import fft


def check_three_ops(case, tolerance=1e-5, **extra):
    """The functions, not JAX's transposes, so that each op is asked for by name."""
    last, options = case.channels_last, case.options
    x, y = (to_layout(array, last) for array in (case.x, case.y))
    given = {**options, **extra, "channels_last": last}

    @jax.jit
    def results():
        return (
            jconv.conv(x, case.w, **given),
            jconv.conv_grad_input(y, case.w, case.size, **given),
            jconv.conv_grad_weight(x, y, case.kernel, **given),
        )

    expected = (
        to_layout(oracle.conv(case.x, case.w, **options), last),
        to_layout(oracle.data_grad(case.y, case.w, case.size, **options), last),
        oracle.weight_grad(case.x, case.y, case.kernel, **options),
    )
    assert_close(results(), expected, tolerance)
    return jconv.explain(results)


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_one_mode_per_axis(seed):
    case, rng = random_case(seed, min_padding=0), np.random.default_rng(seed)
    case.options["padding_mode"] = modes = rng.choice(MODES, len(case.size)).tolist()
    check_three_ops(case)
    window = {name: value for name, value in case.options.items() if name != "groups"}
    y = jconv.conv_transpose(case.y, case.w, output_size=case.size, **case.options)
    assert_close(y, oracle.data_grad(case.y, case.w, case.size, **case.options))
    columns = jconv.unfold(case.x, case.kernel, **window, keep_grid=True)
    np.testing.assert_array_equal(columns, oracle.unfold(case.x, case.kernel, **window))
    folded = jconv.fold(columns, case.size, case.kernel, **window)
    assert_close(folded, oracle.fold(columns, case.size, case.kernel, **window))
    ones = (1,) * len(case.size)
    padded = oracle.unfold(case.x, ones, ones, window["padding"], ones, modes)
    np.testing.assert_array_equal(jconv.pad(case.x, window["padding"], modes), padded)
    summed = oracle.fold(padded, case.size, ones, ones, window["padding"], ones, modes)
    assert_close(jconv.pad_grad(padded, window["padding"], modes), summed)


def test_known_borders():
    x, w = signal(1, 2, 3), signal(1, 10, 100)
    assert (
        jconv.pad(x, (7, 8), "Symmetric")[0, 0].tolist()
        == np.pad(x[0, 0], (7, 8), "symmetric").tolist()
    )
    assert jconv.conv(x, w, padding="full").tolist() == [[[100, 210, 321, 32, 3]]]
    assert jconv.conv_transpose(x, w, padding="FULL").tolist() == [[[123]]]
    assert jconv.unfold(x, (2,), padding="full").tolist() == [[[0, 1, 2, 3], [1, 2, 3, 0]]]
    globe = jconv.pad(x[:, None], [(1, 0), (1, 0)], ["zeros", "wrap"], value=9)
    assert globe.tolist() == [[[[9, 9, 9, 9], [3, 1, 2, 3]]]]
    with pytest.raises(ValueError, match=r"padding_mode=.* has 2 entries"):
        jconv.conv(x, w, padding_mode=["wrap", "wrap"])
    qx, qw = (
        jconv.quant.QArray(np.uint8([[[[11, 12]]]]), 1.0, 10),
        jconv.quant.QArray(np.ones((1, 1, 3, 3), np.int8), 1.0),
    )
    sums = jconv.quant.conv(qx, qw, padding=1, padding_mode=["zeros", "wrap"]).values
    assert sums.tolist() == [[[[5, 4]]]]


@pytest.mark.parametrize(
    "algorithm", [None, "lax", "matmul", "direct", "fft", "blocked"][: 5 + HAS_NATIVE]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda rng: layer(rng, (2, 4, 5, 4, 3, 6), (6, 2, 3, 2, 2, 3), 2, (1, 2), groups=2),
        lambda rng: layer(rng, (1, 2, 5, 3, 3, 4), (3, 2, 2, 1, 2, 2), 1, (-1, 1), 2, last=True),
        lambda rng: layer(rng, (1, 2, 3, 2, 3, 2, 3), (2, 1, 2, 1, 2, 2, 2), 1, (0, 1), groups=2),
    ],
)
def test_over_three_axes(rng, make, algorithm):
    records = check_three_ops(make(rng), algorithm=algorithm)
    is_native = HAS_NATIVE and algorithm in (None, "blocked")
    assert [record.backend for record in records] == ["native" if is_native else "xla"] * 3


def test_four_axes_with_an_epilogue_and_8_bits(rng):
    case, bias = layer(rng, (1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2)), normal(rng, 2)
    w = jconv.quant.quantize(case.w)
    expected = oracle.conv(case.x, w.dequantize(), **case.options) + bias.reshape(2, 1, 1, 1, 1)
    assert_close(jconv.conv(case.x, w, bias, activation="relu"), np.maximum(expected, 0))
    x = jconv.quant.QArray(integers(rng, case.x.shape, np.int8), 1.0)
    sums = jconv.quant.conv(x, jconv.quant.QArray(w.values, 1.0)).values
    np.testing.assert_array_equal(sums, oracle.conv(x.values, w.values, **case.options))


@pytest.mark.parametrize("algorithm", [None, "lax", "matmul", "direct"])
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("int32", "int32", "int32"),
        ("uint8", "uint8", "uint32"),
        ("uint8", "int16", "int32"),
        ("uint32", "uint16", "uint32"),
    ],
)
def test_integer_sums_are_exact_and_wrap(rng, first, second, result, algorithm):
    case = layer(rng, (2, 3, 9), (4, 3, 3), 2, 1)
    x, y, w = (
        integers(rng, *given)
        for given in [(case.x.shape, first), (case.y.shape, first), (case.w.shape, second)]
    )
    options = {**case.options, "algorithm": algorithm}
    for actual, expected in [
        (jconv.conv(x, w, w[:, 0, 0], **options), oracle.conv(x, w, **case.options) + w[:, :1, 0]),
        (jconv.conv_transpose(y, w, **options), oracle.conv_transpose(y, w, **case.options)),
        (
            jconv.conv_grad_weight(x, y.astype(second), 3, **options),
            oracle.weight_grad(x, y.astype(second), (3,), **case.options),
        ),
    ]:
        np.testing.assert_array_equal(actual, expected.astype(result), strict=True)


def test_integer_rules():
    mask, ones = signal(1, 1, 0, 1, dtype=bool), signal(1, 1, 1, dtype=bool)
    counts = jconv.conv(mask, ones, padding="same", padding_mode="wrap")
    assert counts.tolist() == [[[3, 2, 2, 2]]] and counts.dtype == np.int32
    x, w = signal(2**24 + 1, -300, 5, dtype=np.int32), signal(1, dtype=np.int8)
    assert jconv.conv(x, w, activation="relu").tolist() == [[[2**24 + 1, 0, 5]]]
    assert jconv.conv(x, w, activation="relu6").tolist() == [[[6, 0, 5]]]
    assert jconv.conv(x, w, activation=jconv.Clip(-1.5, np.inf)).tolist() == [[[2**24 + 1, -1, 5]]]
    assert jconv.conv(x, w, out_dtype="int8").tolist() == x.astype(np.int8).tolist()
    assert jconv.causal_conv1d(x, signal(1, 1, dtype=np.int8)).tolist() == [
        [[2**24 + 1, 2**24 - 299, -295]]
    ]
    for floats in ({"out_dtype": "float32"}, {"bias": np.zeros(1, np.float32)}):
        assert jconv.conv(x, w, activation="tanh", **floats).dtype == np.float32
    with jax.enable_x64():
        assert jconv.conv(x, x, out_dtype="int64").item() == (2**24 + 1) ** 2 + 90025
    for options in ({"activation": "tanh"}, {"activation": abs}, {"out_dtype": bool}):
        with pytest.raises(TypeError, match=r"jconv\.conv: "):
            jconv.conv(x, w, **options)
    with pytest.raises(ValueError, match="not exact"):
        jconv.conv(x, w, algorithm="fft")


@pytest.mark.parametrize("seed", range(1104, 1128))
def test_fft(seed):
    case = random_case(seed)
    if seed % 4 == 0:
        case.x, case.w, case.y = (a + 1j * np.flip(a) for a in (case.x, case.w, case.y))
    assert {record.algorithm for record in check_three_ops(case, 3e-5, algorithm="fft")} == {"fft"}


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 2, 5000), (2, 1, 7), (2, (3, -1), 2, 2)),
        ((1, 1, 2100, 3), (1, 1, 3, 2), (1, 1)),
        ((1, 2, 2, 2300), (1, 2, 2, 4), ()),
    ],
)
def test_fft_in_blocks(rng, x, w, options):
    case = layer(rng, x, w, *options)
    check_three_ops(case, algorithm="fft")
    text = str(
        jax.jit(partial(jconv.conv, **case.options, algorithm="fft"))
        .lower(case.x, case.w)
        .as_text()
    )
    assert str(fft.SHORTEST_BLOCK) in text.split("stablehlo.fft")[1].splitlines()[0]


def test_fft_is_suggested_but_never_chosen():
    def record(taps):
        return jconv.explain(
            jconv.conv, *(jax.ShapeDtypeStruct((1, 1, n), "float32") for n in (99999, taps))
        )[0]

    assert record(9999).algorithm != "fft" and "algorithm='fft' would be" in record(9999).reason
    assert "fft" not in record(9).reason
    assert list(map(fft.fast_size, [1, 7, 11, 799, 1025])) == [1, 8, 12, 800, 1080]
    with pytest.raises(ValueError, match=r"jconv\.options: algorithm='fft'"):
        jconv.options(algorithm="fft")
