"""Convolution and transposed convolution of 8-bit integers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import concrete, public_op
from jconv._src.arguments.operands import read_dtype
from jconv._src.arguments.qarray import QArray, check_scale, check_zero_point
from jconv._src.arguments.windows import (
    Int,
    Mode,
    Padding,
    PerAxis,
    Placement,
    read_name,
    sliding,
    stamping,
)
from jconv._src.core.activations import Clip, LeakyRelu
from jconv._src.core.layouts import axes_of
from jconv._src.core.requantization import Requantization
from jconv._src.errors import BadTypeError, BadValueError
from jconv._src.ops.layer import Layer
from jconv._src.ops.quant.epilogue import IntegerEpilogue, read_activation
from jconv._src.ops.quant.fixed_point import FixedPoint, check_fields, check_int32
from jconv._src.ops.quant.layer import QuantizedLayer
from jconv._src.ops.quant.roundings import ROUNDINGS

_TRACED = ("x", "weight", "bias", "out_scale", "out_zero_point", "requantize", "bias_requantize")


def _check_values(given: dict[str, Any]) -> None:
    for name in ("x", "weight"):
        array = given.get(name)
        if not isinstance(array, QArray) or array.dtype.itemsize != 1:
            kind = f"one of {array.dtype}" if isinstance(array, QArray) else type(array).__name__
            raise BadTypeError(
                f"{name} must be a QArray of int8 or uint8, not {kind}. Wrap integers in QArray, "
                "or quantize floats."
            )
    for name in ("requantize", "bias_requantize"):
        if given.get(name) is not None:
            check_fields(name, given[name])
    if isinstance(bias := given.get("bias"), np.ndarray) and bias.dtype.kind in "iu":
        check_int32("bias", bias)
    if given.get("out_zero_point") is None:
        given["out_zero_point"] = 0
    zero_point = given["out_zero_point"]
    if given.get("out_scale") is not None:
        check_scale("out_scale", given["out_scale"])
        check_zero_point(
            "out_zero_point", zero_point, _out_dtype(given.get("out_dtype"), given["x"])
        )
    elif np.any(concrete("out_zero_point", zero_point)) or given.get("requantize") is not None:
        raise BadValueError(
            "out_zero_point and requantize need out_scale; without it you get raw sums."
        )


@public_op(*_TRACED, check=_check_values)
def conv(
    x: QArray,
    weight: QArray,
    bias: ArrayLike | QArray | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    out_dtype: DTypeLike | None = None,
    rounding: str = "onnx",
    requantize: FixedPoint | None = None,
    bias_requantize: FixedPoint | None = None,
    padding_mode: Mode = "zeros",
    activation: str | Clip | LeakyRelu | None = None,
    channels_last: bool = False,
    weight_layout: str = "OIK",
    algorithm: str | None = None,
) -> QArray:
    """Convolve int8 or uint8 arrays exactly, then requantize as a given runtime does.

    >>> import jconv, numpy as np
    >>> from jconv.quant import QArray
    >>> x, weight = QArray(np.uint8([[11, 12, 13]]), 0.5, 10), QArray(np.int8([[[1, 1, 1]]]), 1.0)
    >>> jconv.quant.conv(x, weight, padding=1).values.tolist()
    [[3, 6, 5]]
    >>> jconv.quant.conv(x, weight, padding=1, out_scale=1.0, out_zero_point=100).values.tolist()
    [[102, 103, 102]]

    Args:
        x: `(..., C, *spatial)`, with one scale and one zero point, which zero padding stands for.
        weight: `(C_out, C // groups, *kernel)`. Its scale and zero point may be per output channel.
        bias: int32 at the scale `x.scale * weight.scale`, a `QArray`, or floats.
        stride: The step between windows; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        out_scale: The result's scale. None returns the exact int32 sums.
        out_zero_point: The result's zero point.
        out_dtype: int8 or uint8; by default that of `x`.
        rounding: "onnx" (ONNX Runtime), "glow" or "tflite" (double rounding).
        requantize: With "glow", the parameters that scale the sums, in place of derived ones.
        bias_requantize: With "glow", the same for an integer bias.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        activation: "relu", "relu6", `Clip` or `LeakyRelu`, applied after requantizing.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        A `QArray` of shape `(..., C_out, *out_spatial)`.
    """
    layer = Layer.read(
        "quant.conv", groups, channels_last, weight_layout, padding_mode, None, algorithm
    )
    place = sliding(stride, padding, dilation, channels_last)
    output = _Output(
        out_scale, out_zero_point, out_dtype, rounding, requantize, bias_requantize, activation
    )
    return _convolve(layer, place, x, weight, bias, output)


@public_op(*_TRACED, check=_check_values)
def conv_transpose(
    x: QArray,
    weight: QArray,
    bias: ArrayLike | QArray | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: Int = 1,
    dilation: PerAxis = 1,
    *,
    output_size: PerAxis | None = None,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    out_dtype: DTypeLike | None = None,
    rounding: str = "onnx",
    requantize: FixedPoint | None = None,
    bias_requantize: FixedPoint | None = None,
    padding_mode: Mode = "zeros",
    activation: str | Clip | LeakyRelu | None = None,
    channels_last: bool = False,
    weight_layout: str = "IOK",
    algorithm: str | None = None,
) -> QArray:
    """`jconv.conv_transpose` in integers, with the keywords of `jconv.quant.conv`.

    >>> import jconv, numpy as np
    >>> from jconv.quant import QArray
    >>> x, weight = QArray(np.uint8([[11, 12]]), 1.0, 10), QArray(np.int8([[[1, 10, 100]]]), 1.0)
    >>> jconv.quant.conv_transpose(x, weight, stride=2).values.tolist()
    [[1, 10, 102, 20, 200]]

    The weight's O axis is per group, so per-channel parameters on it repeat in each group. A
    depthwise weight may have them on its I axis instead.

    Args:
        x: `(..., C, *spatial)`, with one scale and one zero point.
        weight: `(C, C_out // groups, *kernel)`, or as `weight_layout` says.
        bias: int32 at the scale `x.scale * weight.scale`, a `QArray`, or floats.
        stride: The step between stamps; an int, or one per axis.
        padding: What is cropped from the output, in any form that `conv` takes.
        output_padding: Cells added at the end of each axis; below `max(stride, dilation)`.
        groups: The number of independent blocks of channels.
        dilation: The step between taps; an int, or one per axis.
        output_size: The spatial size of the result, in place of `output_padding`.
        out_scale: The result's scale. None returns the exact int32 sums.
        out_zero_point: The result's zero point.
        out_dtype: int8 or uint8; by default that of `x`.
        rounding: "onnx", "glow" or "tflite".
        requantize: As in `jconv.quant.conv`.
        bias_requantize: As in `jconv.quant.conv`.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        activation: "relu", "relu6", `Clip` or `LeakyRelu`, applied after requantizing.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        A `QArray` of shape `(..., C_out, *out_spatial)`.
    """
    layer = Layer.read(
        "quant.conv_transpose",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        None,
        algorithm,
        transposed=True,
    )
    place = stamping(stride, padding, dilation, channels_last, output_padding, output_size)
    output = _Output(
        out_scale, out_zero_point, out_dtype, rounding, requantize, bias_requantize, activation
    )
    return _convolve(layer, place, x, weight, bias, output)


class _Output(NamedTuple):
    scale: Any
    zero_point: Any
    dtype: Any
    rounding: Any
    requantize: FixedPoint | None
    bias_requantize: FixedPoint | None
    activation: Any


def _convolve(
    layer: Layer, place: Placement, x: QArray, weight: QArray, bias: Any, out: _Output
) -> QArray:
    rounding = read_name("rounding", out.rounding, list(ROUNDINGS))
    activation = read_activation(out.activation, rounding)
    if rounding != "glow" and (out.requantize or out.bias_requantize):
        raise BadValueError(
            f"requantize and bias_requantize need rounding='glow', not {rounding!r}."
        )
    if x.is_per_channel:
        raise BadValueError(
            f"x must have one scale and zero point, not one per channel of axis {x.axis}."
        )
    data, w, g, restore_batch = layer.operands(x.values, weight.values, place)
    if not (parameters := layer.per_output_channel(weight)):
        raise BadValueError(
            f"weight has per-channel parameters on axis {weight.axis}, but in layout "
            f"{layer.weight_layout!r} its output channels are axis "
            f"{axes_of(layer.weight_layout, weight.ndim)['O'][0]}. Quantize along that."
        )
    weight_scale, weight_zero = parameters
    epilogue, rule = IntegerEpilogue(g, layer.output_channels(w), rounding), ROUNDINGS[rounding]
    weight_scale = epilogue.spread("weight.scale", weight_scale, np.float32)
    scale = x.scale * weight_scale
    offset = jnp.int32(0) if bias is None else epilogue.bias(bias, scale, out.bias_requantize)
    factors: list[Array] = []
    if out.scale is None:
        if out.dtype is not None and read_dtype("out_dtype", out.dtype) != np.int32:
            raise BadValueError("out_dtype needs out_scale; without it you get the int32 sums.")
        zero, dtype = jnp.zeros((), np.int32), np.dtype(np.int32)
    else:
        scale, dtype = epilogue.spread("out_scale", out.scale, np.float32), _out_dtype(out.dtype, x)
        zero = epilogue.spread("out_zero_point", out.zero_point, np.int32)
        if out.requantize is None:
            factors += rule.factors(x.scale, weight_scale, scale)
        else:
            factors += epilogue.fixed_point("requantize", out.requantize)
    if isinstance(activation, LeakyRelu):
        factors += rule.leak_factors(activation.alpha)
    operands = [
        weight_zero,
        offset,
        zero,
        *epilogue.bounds(activation, scale, zero, dtype),
        *factors,
    ]
    operands = [jnp.broadcast_to(operand.ravel(), epilogue.channels) for operand in operands]
    requantization = Requantization(
        rounding, out.scale is not None, isinstance(activation, LeakyRelu)
    )
    run = QuantizedLayer(layer, g, requantization, dtype).run
    y = restore_batch(run(data, w, x.zero_point.reshape(()), *operands))
    axis = y.ndim - (1 if layer.channels_last else g.rank + 1)
    return QArray(y, scale, zero, axis if scale.size > 1 or zero.size > 1 else None)


def _out_dtype(out_dtype: Any, x: QArray) -> np.dtype:
    dtype = x.dtype if out_dtype is None else read_dtype("out_dtype", out_dtype)
    if dtype not in (np.int8, np.uint8):
        raise BadTypeError(
            f"out_dtype must be int8 or uint8, not {dtype}. Drop out_scale for int32."
        )
    return dtype
