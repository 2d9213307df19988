"""ONNX's operators in jconv's terms."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src.adapters.onnx_attributes import Window, as_pairs, integers, spatial_part, text
from jconv._src.arguments.entry import as_operand, frozen, shape_of
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import is_int, read_groups
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.core.geometry import with_item
from jconv._src.errors import BadTypeError, BadValueError, names_errors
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

    >>> import jconv, numpy as np
    >>> jconv.onnx.conv(np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]]), pads=[1, 0]).tolist()
    [[[10.0, 21.0, 32.0]]]

    Args:
        X: `(N, C, *spatial)`.
        W: `(C_out, C // group, *kernel)`.
        B: `(C_out,)`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        dilations: One per spatial axis; by default 1.
        group: The number of independent blocks of channels.
        kernel_shape: If given, it must be the weight's.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C_out, *out_spatial)`.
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
    """ConvTranspose. `output_shape` may add zeros, and the output may be empty.

    >>> import jconv, numpy as np
    >>> x, w = np.float32([[[1, 2]]]), np.float32([[[1, 10]]])
    >>> jconv.onnx.conv_transpose(x, w, strides=[2]).tolist()
    [[[1.0, 10.0, 2.0, 20.0]]]

    Args:
        X: `(N, C, *spatial)`.
        W: `(C, C_out // group, *kernel)`.
        B: `(C_out,)`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        dilations: One per spatial axis; by default 1.
        group: The number of independent blocks of channels.
        kernel_shape: If given, it must be the weight's.
        output_padding: Cells added at the end of each axis; below `max(stride, dilation)`.
        output_shape: The spatial size of the result, in place of `pads`.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C_out, *out_spatial)`.
    """
    window = Window.read(X, W, auto_pad, dilations, kernel_shape, pads, strides)
    size = np.shape(X)[2:]
    output_shape = spatial_part(
        output_shape, np.shape(W)[1] * read_groups(frozen("group", group)), len(size)
    )
    cuts, lengths = window.transposed_output(size, output_padding, output_shape)
    # jconv's op refuses an empty axis, so such an axis gets one cell and then loses it again.
    if 0 in size:
        X = zero_pad(jnp.asarray(as_operand("X", X)), 2, [(0, int(n == 0)) for n in size])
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
    """Col2Im.

    >>> import jconv, numpy as np
    >>> jconv.onnx.col2im(np.float32([[[1, 2], [10, 20]]]), [3], [2]).tolist()
    [[[1.0, 12.0, 20.0]]]

    Args:
        input: `(N, C * prod(block_shape), blocks)`.
        image_shape: The spatial size of the result.
        block_shape: The taps on each axis.
        dilations: One per spatial axis; by default 1.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C, *image_shape)`.
    """
    rank = prod(shape_of("image_shape", image_shape))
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
    value: float | None = None,
) -> Array:
    """Pad, on any axes of an array of any rank.

    >>> import jconv, numpy as np
    >>> jconv.onnx.pad(np.int32([1, 2, 3]), [1, 2], mode="edge").tolist()
    [1, 1, 2, 3, 3, 3]

    Args:
        data: An array of any shape.
        pads: The beginning of each of `axes`, then the end of each. Negative amounts crop.
        constant_value: The scalar that fills the border in mode "constant".
        axes: By default all.
        value: What `constant_value` was called before opset 11.
        mode: "constant", "reflect", "edge" or "wrap".

    Returns:
        `data` with longer or shorter axes.
    """
    if value is not None and constant_value is not None:
        raise BadValueError("value is the old name of constant_value; give only one.")
    y, mode = (
        as_array("data", jax.tree.map(jnp.asarray, as_operand("data", data))),
        text("mode", mode, ("constant", "reflect", "edge", "wrap")),
    )
    given = tuple(range(y.ndim)) if axes is None else frozen("axes", axes)
    pads = frozen("pads", pads)
    if not all(isinstance(values, tuple) and all(map(is_int, values)) for values in (given, pads)):
        raise BadTypeError(f"pads={pads} and axes={axes} must be lists of integers.")
    chosen = [axis % y.ndim for axis in given if -y.ndim <= axis < y.ndim]
    if len(set(chosen)) != len(given) or len(pads) != 2 * len(given):
        raise BadValueError(
            f"axes={given} must be distinct axes of data {y.shape}, and pads={pads} must hold "
            "a beginning for each, then an end for each."
        )
    fill = constant_value if value is None else value
    if y.dtype.kind in "iu" and isinstance(fill, np.ndarray | np.generic):
        fill = as_operand("constant_value", fill)
    fill = fill if mode == "constant" and fill is not None else 0
    for axis, pair in zip(chosen, as_pairs(pads), strict=True):
        shape = with_item(y.shape, axis, y.shape[axis] + sum(pair))
        if shape[axis] == 0:
            y = lax.slice_in_dim(y, 0, 0, axis=axis)
        elif any(pair):
            rows = y.reshape(prod(y.shape[:axis]), y.shape[axis], prod(y.shape[axis + 1 :]))
            y = padding_ops.pad(rows, pair, mode, fill, channels_last=True).reshape(shape)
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
    """ConvInteger: the exact int32 sums.

    >>> import jconv, numpy as np
    >>> x, w = np.uint8([[[11, 12, 13]]]), np.int8([[[1, 10]]])
    >>> jconv.onnx.conv_integer(x, w, np.uint8(10)).tolist()
    [[[21, 32]]]

    Args:
        x: `(N, C, *spatial)`, int8 or uint8.
        w: `(C_out, C // group, *kernel)`, int8 or uint8.
        x_zero_point: A scalar.
        w_zero_point: A scalar, or `(C_out,)`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        dilations: One per spatial axis; by default 1.
        group: The number of independent blocks of channels.
        kernel_shape: If given, it must be the weight's.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C_out, *out_spatial)`.
    """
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
    """QLinearConv, rounded as ONNX Runtime does. The result has the dtype of `y_zero_point`.

    >>> import jconv, numpy as np
    >>> x, w, zero = np.int8([[[2, 4, 6]]]), np.int8([[[1, 10]]]), np.int8(0)
    >>> jconv.onnx.qlinear_conv(x, 0.5, zero, w, 1.0, zero, 1.0, zero).tolist()
    [[[21, 32]]]

    Args:
        x: `(N, C, *spatial)`, int8 or uint8.
        x_scale: A scalar.
        x_zero_point: A scalar.
        w: `(C_out, C // group, *kernel)`, int8 or uint8.
        w_scale: A scalar, or `(C_out,)`.
        w_zero_point: A scalar, or `(C_out,)`.
        y_scale: A scalar.
        y_zero_point: A scalar, int8 or uint8.
        B: `(C_out,)`, int32 at the scale `x_scale * w_scale`.
        auto_pad: "NOTSET", "VALID", "SAME_UPPER" or "SAME_LOWER".
        dilations: One per spatial axis; by default 1.
        group: The number of independent blocks of channels.
        kernel_shape: If given, it must be the weight's.
        pads: The beginning of each spatial axis, then the end of each; by default 0.
        strides: One per spatial axis; by default 1.

    Returns:
        `(N, C_out, *out_spatial)`.
    """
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
    """CausalConvWithState. Returns the output and the present state.

    >>> import jconv, numpy as np
    >>> x, w = np.float32([[[1, 2]]]), np.float32([[[1, 10]]])
    >>> y, state = jconv.onnx.causal_conv_with_state(x, w)
    >>> y.tolist(), state.tolist()
    ([[[10.0, 21.0]]], [[[2.0]]])

    Args:
        input: `(N, C, L)`.
        weight: `(C, 1, K)`.
        bias: `(C,)`.
        past_state: `(N, C, dilation * (K - 1))`, or None for zeros.
        activation: "none", "silu" or "swish".
        dilation: The step between taps.

    Returns:
        `(N, C, L)`, and a state like `past_state`.
    """
    name = text("activation", activation, ("none", "silu", "swish"))
    return streaming_ops.causal_conv1d_update(
        input,
        past_state,
        weight,
        bias,
        dilation=dilation,
        groups=(*shape_of("weight", weight), 1)[0],
        activation=None if name == "none" else name,
    )
