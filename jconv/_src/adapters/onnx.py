"""ONNX's operators in jconv's terms."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src.adapters.onnx_attributes import Window, as_pairs, integers, text
from jconv._src.arguments.entry import frozen
from jconv._src.arguments.qarray import QArray
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.core.geometry import with_item
from jconv._src.errors import BadValueError, names_errors
from jconv._src.ops import conv as conv_ops
from jconv._src.ops import padding as padding_ops
from jconv._src.ops import patches as patches_ops
from jconv._src.ops import streaming as streaming_ops
from jconv._src.ops.quant import conv as quant_ops

_Ints = Sequence[int] | None


@names_errors
def conv(
    X: ArrayLike,
    W: ArrayLike,
    B: ArrayLike | None = None,
    *,
    auto_pad: str | bytes = "NOTSET",
    dilations: _Ints = None,
    group: int = 1,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """Conv.

    >>> conv(np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]]), pads=[1, 0]).tolist()
    [[[10.0, 21.0, 32.0]]]
    """
    window = Window.read(X, W, auto_pad, dilations, kernel_shape, pads, strides)
    return conv_ops.conv(X, W, B, groups=group, **window.conv_options())


@names_errors
def conv_transpose(
    X: ArrayLike,
    W: ArrayLike,
    B: ArrayLike | None = None,
    *,
    auto_pad: str | bytes = "NOTSET",
    dilations: _Ints = None,
    group: int = 1,
    kernel_shape: _Ints = None,
    output_padding: _Ints = None,
    output_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """ConvTranspose. `output_shape` may add zeros, and the output may be empty."""
    window = Window.read(X, W, auto_pad, dilations, kernel_shape, pads, strides)
    size = np.shape(X)[2:]
    cuts, lengths = window.transposed_output(size, output_padding, output_shape)
    # jconv's op refuses an empty axis, so such an axis gets one cell and then loses it again.
    if 0 in size:
        X = zero_pad(jnp.asarray(X), 2, [(0, int(n == 0)) for n in size])
    cuts = tuple(
        (before, after - (n == 0)) for (before, after), n in zip(cuts, lengths, strict=True)
    )
    y = conv_ops.conv_transpose(
        X, W, B, window.stride, cuts, groups=group, dilation=window.dilation
    )
    return y[:, :, *map(slice, lengths)] if 0 in lengths else y


@names_errors
def col2im(
    input: ArrayLike,
    image_shape: Any,
    block_shape: Any,
    *,
    dilations: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """Col2Im."""
    rank = np.size(image_shape)
    return patches_ops.fold(
        input,
        integers("image_shape", image_shape, rank, 1),
        integers("block_shape", block_shape, rank, 1),
        integers("dilations", dilations, rank, 1),
        as_pairs(integers("pads", pads, 2 * rank, 0)),
        integers("strides", strides, rank, 1),
    )


@names_errors
def pad(
    data: ArrayLike,
    pads: Any,
    constant_value: ArrayLike | None = None,
    axes: Any = None,
    *,
    mode: str | bytes = "constant",
) -> Array:
    """Pad, on any axes of an array of any rank."""
    y, mode = jnp.asarray(data), text("mode", mode, ("constant", "reflect", "edge", "wrap"))
    given = tuple(range(y.ndim)) if axes is None else frozen("axes", axes)
    chosen = [axis % y.ndim for axis in given if -y.ndim <= axis < y.ndim]
    pads = frozen("pads", pads)
    if len(set(chosen)) != len(given) or np.shape(pads) != (2 * len(given),):
        raise BadValueError(
            f"axes={given} must be distinct axes of data {y.shape}, and pads={pads} must hold "
            "a beginning for each, then an end for each."
        )
    value = constant_value if mode == "constant" and constant_value is not None else 0
    for axis, pair in zip(chosen, as_pairs(pads), strict=True):
        shape = with_item(y.shape, axis, y.shape[axis] + sum(pair))
        if shape[axis] == 0:
            y = lax.slice_in_dim(y, 0, 0, axis=axis)
        elif any(pair):
            rows = y.reshape(prod(y.shape[:axis]), y.shape[axis], prod(y.shape[axis + 1 :]))
            y = padding_ops.pad(rows, pair, mode, value, channels_last=True).reshape(shape)
    return y


@names_errors
def conv_integer(
    x: ArrayLike,
    w: ArrayLike,
    x_zero_point: ArrayLike | None = None,
    w_zero_point: ArrayLike | None = None,
    *,
    auto_pad: str | bytes = "NOTSET",
    dilations: _Ints = None,
    group: int = 1,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """ConvInteger: the exact int32 sums."""
    window = Window.read(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    data = QArray(x, 1.0, 0 if x_zero_point is None else x_zero_point)
    weight = QArray(w, 1.0, 0 if w_zero_point is None else w_zero_point, axis=0)
    return quant_ops.conv(data, weight, groups=group, **window.conv_options()).values


@names_errors
def qlinear_conv(
    x: ArrayLike,
    x_scale: ArrayLike,
    x_zero_point: ArrayLike,
    w: ArrayLike,
    w_scale: ArrayLike,
    w_zero_point: ArrayLike,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike,
    B: ArrayLike | None = None,
    *,
    auto_pad: str | bytes = "NOTSET",
    dilations: _Ints = None,
    group: int = 1,
    kernel_shape: _Ints = None,
    pads: _Ints = None,
    strides: _Ints = None,
) -> Array:
    """QLinearConv, rounded as ONNX Runtime does. The result has the dtype of `y_zero_point`."""
    window = Window.read(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    return quant_ops.conv(
        QArray(x, x_scale, x_zero_point),
        QArray(w, w_scale, w_zero_point, axis=0),
        B,
        groups=group,
        out_scale=y_scale,
        out_zero_point=y_zero_point,
        out_dtype=getattr(y_zero_point, "dtype", None),
        **window.conv_options(),
    ).values


@names_errors
def causal_conv_with_state(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    past_state: ArrayLike | None = None,
    *,
    activation: str | bytes = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    """CausalConvWithState. Returns the output and the present state."""
    name = text("activation", activation, ("none", "silu", "swish"))
    return streaming_ops.causal_conv1d_update(
        input,
        past_state,
        weight,
        bias,
        dilation=dilation,
        groups=np.shape(weight)[0],
        activation=None if name == "none" else name,
    )
