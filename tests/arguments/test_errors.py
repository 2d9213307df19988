"""Bad arguments of the convolutions: the error names the function, the clash and the remedy."""

import jax
import numpy as np
import pytest

import jconv


def ones(*shape):
    return np.ones(shape, np.float32)


X, W = ones(1, 4, 8, 8), ones(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 0}, ValueError, r"stride=0 .* at least 1"),
        ({"stride": (1, 2, 3)}, ValueError, r"stride=\(1, 2, 3\) has 3 entries.* 2 spatial axes"),
        ({"stride": 1.0}, TypeError, r"stride .* float 1.0; use integers"),
        ({"dilation": "2"}, TypeError, r"dilation must be an integer"),
        ({"padding": "half"}, ValueError, r"padding='half' .* 'same_upper'"),
        ({"padding": (1, 1, 2, 2)}, ValueError, r"padding=.* 4 entries.*\(before, after\) pair"),
        ({"padding": [(1, 2, 3), (1, 1)]}, ValueError, r"padding=.* not a pair"),
        ({"padding": None}, TypeError, r"padding must be a name or hold integers"),
        ({"padding_mode": "mirror"}, ValueError, r"padding_mode='mirror' .* 'reflect'"),
        ({"padding": [(-8, 9)], "padding_mode": "wrap"}, ValueError, r"leaves none"),
        ({"groups": 3}, ValueError, r"groups=3 does not divide the 4 output channels"),
        ({"groups": 2}, ValueError, r"x has 4 channels, but weight with groups=2 has 8"),
        ({"groups": 0}, ValueError, r"groups must be at least 1"),
        ({"bias": ones(3)}, ValueError, r"bias has shape \(3,\).* shape \(4,\)"),
        ({"bias": ones(2, 2)}, ValueError, r"bias has shape \(2, 2\)"),
        ({"dilation": 4}, ValueError, r"spans \(9, 9\).* padded input \(8, 8\).* Add padding"),
        ({"activation": "gelu"}, ValueError, r"activation='gelu' .* or a function"),
        ({"activation": 3}, TypeError, r"activation=3"),
        ({"weight_layout": "HWIO"}, ValueError, r"weight_layout='HWIO' .* 'KIO'"),
        ({"channels_last": "yes"}, TypeError, r"channels_last must be True or False"),
        ({"precision": "exact"}, ValueError, r"precision='exact' .* 'highest'"),
        ({"out_dtype": "int8"}, TypeError, r"out_dtype=int8 cannot hold float32"),
        ({"algorithm": "fast"}, ValueError, r"algorithm='fast' .* 'lax'"),
        ({"algorithm": "winograd", "stride": 3}, ValueError, r"'winograd' cannot .* the stride"),
        ({"algorithm": "winograd", "padding": "causal"}, ValueError, r"causal op forbids"),
    ],
)
def test_conv_options(options, error, message):
    with pytest.raises(error, match=f"^jconv.conv2d: .*{message}"):
        jconv.conv2d(X, W, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2, "output_padding": 2}, r"output_padding=\(2, 2\) must be below .* negative"),
        ({"output_padding": -1}, r"output_padding=-1 .* at least 0"),
        ({"stride": 2, "output_size": 19}, r"output_size=\(19, 19\) .* \(17, 17\) to \(18, 18\)"),
        ({"stride": 2, "output_size": 18, "output_padding": 1}, r"give only one"),
        ({"stride": 2, "padding": "same", "output_padding": 1}, r"'same' fixes the output size"),
        ({"padding": "causal", "output_size": 8}, r"'causal' fixes the output size"),
        ({"padding": 5}, r"output size would be \(0, 0\).* less padding"),
    ],
)
def test_transposed_options(options, message):
    with pytest.raises(ValueError, match=f"^jconv.conv_transpose: .*{message}"):
        jconv.conv_transpose(X, W, **options)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        ("conv", (ones(1, 1, 2), ones(1, 1, 3)), ValueError, r"longer than the padded input"),
        ("conv", (X, ones(3, 3, 4, 16)), ValueError, r"another layout.*weight_layout='KIO'"),
        ("conv", (ones(1, 3, 8, 8), ones(3, 3, 3, 16)), ValueError, r"weight_layout='KIO'"),
        ("conv", (ones(1, 8, 8, 4), W), ValueError, r"channels_last=True"),
        ("conv_transpose", (X, ones(6, 4, 3, 3)), ValueError, r"weight_layout='OIK'"),
        ("conv", (ones(8, 8), W), ValueError, r"x has shape \(8, 8\).* channel axis"),
        (
            "conv",
            (X, ones(4, 4)),
            ValueError,
            r"weight has shape \(4, 4\).* at least one kernel axis",
        ),
        ("conv1d", (X, W), ValueError, r"1-D convolution needs 3 axes"),
        ("conv", ("x.png", W), TypeError, r"x must be an array, not str"),
        ("conv", (X, None), TypeError, r"weight must be an array"),
        ("conv_grad_input", (X, W, (8, 8)), ValueError, r"dy has spatial size \(8, 8\).* \(6, 6\)"),
        ("conv_grad_input", (X, W, (1, 4, 10, 10)), ValueError, r"input_size=.* 4 entries"),
        ("conv_grad_input", (X[0], W, (10, 10)), ValueError, r"exactly one batch axis"),
        ("conv_grad_weight", (X, ones(2, 4, 6, 6), 3), ValueError, r"same batch size"),
        ("conv_transpose_grad_weight", (X, X, 3), ValueError, r"gives \(10, 10\)"),
    ],
)
def test_arrays(function, arguments, error, message):
    with pytest.raises(error, match=f"^jconv.{function}: .*{message}"):
        getattr(jconv, function)(*arguments)


def test_traced_option():
    with pytest.raises(TypeError, match=r"stride is traced.*static_argnames"):
        jax.jit(lambda stride: jconv.conv(X, W, stride=stride))(2)


def test_misspelt_and_repeated_keywords():
    with pytest.raises(TypeError, match="strides"):
        jconv.conv(X, W, strides=2)
    with pytest.raises(TypeError, match="multiple values for argument 'stride'"):
        jconv.conv(X, W, None, 1, stride=2)


def test_activations():
    with pytest.raises(ValueError, match=r"low=2\.0 must not exceed high=1\.0"):
        jconv.Clip(2, 1)
    with pytest.raises(TypeError, match="complex64 has no order"):
        jconv.conv(X.astype(np.complex64), W, activation="relu")


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose", "max_pool", "unfold", "pad"])
def test_pytorchs_name_for_the_data(name):
    with pytest.raises(TypeError, match=rf"^jconv\.{name}: .* 'input'\. Write x= instead"):
        getattr(jconv, name)(input=np.ones((1, 1, 4, 4), np.float32))


def test_a_misspelt_keyword():
    with pytest.raises(TypeError, match=r"'strides'\. Write stride= instead"):
        jconv.conv(np.ones((1, 1, 4)), np.ones((1, 1, 2)), strides=2)


@pytest.mark.parametrize("name", ["signal", "ndimage", "onnx", "lax", "quant"])
def test_a_module_shows_only_its_public_names(name):
    module = getattr(jconv, name)
    assert sorted(name for name in vars(module) if name[0] != "_") == sorted(module.__all__)
