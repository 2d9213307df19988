"""The integers are those of the real runtimes, with no mismatch."""

import numpy as np
import pytest
from cases import integers, random_case
from numpy.testing import assert_array_equal
from runtimes import run_litert_conv, run_onnx

from jconv import quant
from jconv.quant import QArray


@pytest.mark.parametrize("seed", range(700, 709))
def test_onnx_runtime(seed):
    case, rng = random_case(seed, modes=["zeros"], min_padding=0), np.random.default_rng(seed)
    x_type, w_type = [("uint8", "uint8"), ("int8", "int8"), ("uint8", "int8")][seed // 3 % 3]
    x, w = integers(rng, (40, *case.x.shape[1:]), x_type), integers(rng, case.w.shape, w_type)
    if w_type == "int8":
        w //= 2  # Without VNNI, the runtime's own int8 sums saturate beyond this.
    x_zero, w_zero, y_zero = (
        integers(rng, (), kind) // 4 * 2 + 1 for kind in (x_type, w_type, x_type)
    )
    # Powers of two make ties, on which the order of rounding and adding the zero point shows.
    s_w = np.where(rng.random(len(w)) < 0.5, 2.0**-7, rng.uniform(0.002, 0.01, len(w))).astype(
        np.float32
    )
    s_x, s_y, bias = np.float32(0.5), np.float32(1), rng.integers(-999, 999, len(w), np.int32)
    options = case.options
    attributes = {
        "strides": options["stride"],
        "dilations": options["dilation"],
        "group": options["groups"],
    }
    attributes["pads"] = np.ravel(options["padding"], "F").tolist()
    operands = QArray(x, s_x, x_zero), QArray(w, s_w, w_zero, axis=0)

    sums = run_onnx("ConvInteger", x, w, x_zero, w_zero, out_dtype="int32", **attributes)
    assert_array_equal(quant.conv(*operands, **options).values, sums)
    expected = run_onnx(
        "QLinearConv", x, s_x, x_zero, w, s_w, w_zero, s_y, y_zero, bias, **attributes
    )
    y = quant.conv(*operands, bias, out_scale=s_y, out_zero_point=y_zero, **options)
    assert_array_equal(y.values, expected, strict=True)


@pytest.mark.parametrize(("stride", "activation"), [(1, None), (2, "relu"), (1, "relu6")])
def test_litert_reference_kernels(rng, stride, activation):
    x = QArray(integers(rng, (4, 20, 20, 3), np.int8) // 8, 0.3, -7)
    weight = QArray(
        integers(rng, (32, 3, 2, 3), np.int8) // 8, rng.uniform(0.001, 0.05, 32), axis=0
    )
    bias = rng.integers(-500, 500, 32, np.int32)
    options = {"channels_last": True, "weight_layout": "OKI", "activation": activation}
    y = quant.conv(
        x,
        weight,
        bias,
        stride,
        "same",
        out_scale=0.07,
        out_zero_point=3,
        rounding="tflite",
        **options,
    )
    assert_array_equal(
        y.values, run_litert_conv(x, weight, bias, y.shape, 0.07, 3, stride, activation)
    )


def test_litert_by_default_rounds_as_onnx_runtime_does(rng):
    x = QArray(integers(rng, (4, 20, 20, 4), np.int8), 0.05, -7)
    weight = QArray(integers(rng, (32, 1, 1, 4), np.int8), rng.uniform(0.001, 0.01, 32), axis=0)
    bias = rng.integers(-500, 500, 32, np.int32)
    expected = run_litert_conv(x, weight, bias, (4, 20, 20, 32), 0.05, 3, 1, None, "AUTO")
    options = {
        "out_scale": 0.05,
        "out_zero_point": 3,
        "channels_last": True,
        "weight_layout": "OKI",
    }
    onnx, tflite = (
        quant.conv(x, weight, bias, rounding=r, **options).values for r in ("onnx", "tflite")
    )
    assert_array_equal(onnx, expected)
    assert np.abs(np.int32(tflite) - expected).max() == 1
