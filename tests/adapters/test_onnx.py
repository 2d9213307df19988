"""The ONNX adapter: ONNX's own node tests, and ConvTranspose's corners."""

import functools
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from cases import assert_close, normal, signal
from onnx import helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from runtimes import run_onnx

import jconv

OPERATORS = {
    "Conv": jconv.onnx.conv,
    "ConvTranspose": jconv.onnx.conv_transpose,
    "Col2Im": jconv.onnx.col2im,
    "Pad": jconv.onnx.pad,
    "ConvInteger": jconv.onnx.conv_integer,
    "QLinearConv": jconv.onnx.qlinear_conv,
    "CausalConvWithState": jconv.onnx.causal_conv_with_state,
    "Resize": jconv.onnx.resize,
    "GridSample": jconv.onnx.grid_sample,
    "AffineGrid": jconv.onnx.affine_grid,
    "MaxPool": jconv.onnx.max_pool,
    "AveragePool": jconv.onnx.average_pool,
    "MaxUnpool": jconv.onnx.max_unpool,
}


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):  # The cases of other operators overflow.
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if "_expanded" not in case.name and case.model.graph.node[0].op_type in OPERATORS
    ]


def test_all_node_tests(subtests):
    assert len(node_tests()) >= 150
    for case in node_tests():
        (node,) = case.model.graph.node
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "MaxPool" and len(node.output) == 2:
            attributes["return_indices"] = True
        for inputs, expected in case.data_sets:
            with subtests.test(case.name):
                given = dict(
                    zip([value.name for value in case.model.graph.input], inputs, strict=True)
                )
                outputs = jax.tree.leaves(
                    OPERATORS[node.op_type](*map(given.get, node.input), **attributes)
                )
                for actual, wanted in zip(outputs, expected, strict=True):
                    assert actual.dtype == jax.dtypes.canonicalize_dtype(wanted.dtype)
                    assert actual.shape == wanted.shape
                    np.testing.assert_allclose(actual, wanted, case.rtol, case.atol)


def test_conv_transpose_known_answers():
    op = jconv.onnx.conv_transpose
    assert op(signal(1, 2, 3), signal(1, 1, 1)).tolist() == [[[1, 3, 6, 5, 3]]]
    x, w = np.float32([[[2], [3]]]), np.float32([[[4]], [[5]]])
    assert op(x, w, np.float32([1, 2]), group=2).tolist() == [[[9], [17]]]
    assert op(signal(2), signal(3), output_shape=[2]).tolist() == [[[6, 0]]]
    assert op(signal(2), signal(3), output_shape=[2], auto_pad=b"SAME_UPPER").tolist() == [[[0, 6]]]
    with jax.enable_x64():
        y = op(np.array([[[0.1, 0.2]]]), np.array([[[0.3, 0.4]]]), np.array([0.5]))
    assert_close(y, np.array([[[0.53, 0.6, 0.58]]]), 1e-15)


def test_conv_transpose_with_empty_axes():
    op = jconv.onnx.conv_transpose
    assert op(signal(1, 2), signal(1, 1), pads=[2, 1]).shape == (1, 1, 0)
    assert op(np.ones((1, 1, 2, 2)), np.ones((1, 3, 2, 2)), output_shape=[0, 3]).shape == (
        1,
        3,
        0,
        3,
    )
    assert op(signal(), signal(1, 1), np.float32([7])).tolist() == [[[7, 7]]]


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "output_padding": [1, 0]},
        {"auto_pad": "SAME_UPPER", "output_shape": [8, 12]},
        {"auto_pad": "VALID", "output_padding": [1, 2], "dilations": [2, 1]},
        {"output_shape": [8, 12], "group": 2},
        {"pads": [0, 1, 2, 3], "kernel_shape": [3, 4]},
    ],
)
def test_conv_transpose_equals_onnx_runtime(rng, attributes):
    x, w = normal(rng, 2, 4, 4, 4), normal(rng, 4, 3, 3, 4)
    expected = run_onnx("ConvTranspose", x, w, strides=[2, 3], **attributes)
    assert_close(jconv.onnx.conv_transpose(x, w, strides=[2, 3], **attributes), expected)


def test_pad_any_axis_and_crop_to_nothing():
    x = np.arange(4)
    assert jconv.onnx.pad(x, [-1, 2], mode=b"reflect").tolist() == [1, 2, 3, 2, 1]
    assert jconv.onnx.pad(x[None], [0, -2, 1, -2], 9).shape == (2, 0)
    assert jconv.onnx.pad(x[:0], [1, 1], np.int64(9)).tolist() == [9, 9]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"kernel_shape": [2]}, r"kernel_shape=\[2\] must match"),
        ({"strides": [1, 1]}, r"strides=\[1, 1\] must hold 1 integers"),
        ({"pads": [-1, 0]}, r"at least 0"),
        ({"pads": [3, 3]}, r"cut more than the 5 cells"),
        ({"output_padding": [1]}, r"output_padding=\(1,\) must be below"),
        ({"auto_pad": "SAME"}, r"auto_pad='SAME' is unknown"),
        ({"group": 2}, r"groups=2 does not divide"),
    ],
)
def test_errors(attributes, message):
    with pytest.raises(ValueError, match=f"^jconv.onnx.conv_transpose: .*{message}"):
        jconv.onnx.conv_transpose(signal(1, 2, 3), signal(1, 1, 1), **attributes)


def test_importing_jconv_imports_no_framework():
    code = "import jconv, sys; print(sorted({'flax', 'onnx', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_attributes_as_exporters_write_them():
    x, w, expected = signal(1, 2, 3), signal(1, 10, 100), [[[1, 10, 102, 20, 203, 30, 300]]]
    node = helper.make_node(
        "ConvTranspose", [], [], strides=[2], output_shape=[1, 1, 7], auto_pad=""
    )
    attributes = {field.name: field.ints or field.s for field in node.attribute}
    assert jconv.onnx.conv_transpose(x, w, **attributes, pads=[]).tolist() == expected
    with pytest.raises(ValueError, match="must have the 1 channels"):
        jconv.onnx.conv_transpose(x, w, output_shape=[1, 2, 7])
    pads = helper.make_attribute("pads", [0, 0, 1, 0, 0, 0]).ints
    assert jconv.onnx.pad(x, pads=pads, value=1.5, mode=b"").tolist() == [[[1.5, 1, 2, 3]]]


@pytest.mark.parametrize("seed", range(24))
def test_resize_equals_the_reference(seed):
    rng = np.random.default_rng(seed)
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
    transformations += ["align_corners", "asymmetric", "tf_crop_and_resize"]
    attributes = {
        "coordinate_transformation_mode": transformations[seed % 6],
        "mode": ("nearest", "linear", "cubic", "cubic")[seed // 6],
        "nearest_mode": str(rng.choice(["floor", "ceil", "round_prefer_ceil"])),
        "antialias": int(seed > 5 and rng.integers(2)),
        "exclude_outside": int(seed > 5 and rng.integers(2)),
        "axes": [3, 1],
        "extrapolation_value": 7.5,
    }
    inputs = {"x": normal(rng, 2, 9, 3, 11), "roi": np.array([-0.21, 0.13, 0.83, 1.17])}
    inputs["scales"] = rng.uniform(0.12, 2.5, 2).astype(np.float32)
    node = helper.make_node("Resize", list(inputs), ["y"], **attributes)
    (expected,) = ReferenceEvaluator(node).run(None, inputs)
    assert_close(jconv.onnx.resize(*inputs.values(), **attributes), expected)
