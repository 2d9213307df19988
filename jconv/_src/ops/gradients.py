"""The gradients of the convolutions, as functions of their own.

Each equals `jax.vjp` of its op with the same options, and takes exactly one batch axis.
"""

from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jconv._src import options
from jconv._src.arguments.entry import public_op
from jconv._src.arguments.operands import (
    as_array,
    channel_count,
    read_weight,
    result_dtype,
    spatial_size,
)
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import (
    Int,
    Mode,
    Padding,
    PerAxis,
    Placement,
    per_axis,
    read_flag,
    sliding,
    stamping,
)
from jconv._src.core.geometry import Geometry
from jconv._src.errors import BadValueError
from jconv._src.ops.layer import Layer
from jconv._src.primitives.sums import summed


@public_op("dy", "weight", sums=2)
def conv_grad_input(
    dy: ArrayLike,
    weight: ArrayLike | QArray,
    input_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Int = 1,
    padding_mode: Mode = "zeros",
    channels_last: bool = False,
    weight_layout: str = "OIK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv` in `x`, whose spatial size was `input_size`.

    >>> import jconv, numpy as np
    >>> dy, weight = np.float32([[[1, 2]]]), np.float32([[[1, 10]]])
    >>> jconv.conv_grad_input(dy, weight, (3,)).tolist()
    [[[1.0, 12.0, 20.0]]]

    Args:
        dy: `(N, C_out, *out_spatial)`, the gradient of the forward call's result.
        weight: `(C_out, C // groups, *kernel)`, or as `weight_layout` says. It is not flipped.
        input_size: The spatial size of `x` in the forward call.
        stride: The step between windows; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(N, C, *input_size)`.
    """
    layer = Layer.read(
        "conv", groups, channels_last, weight_layout, padding_mode, precision, algorithm
    )
    place = sliding(stride, padding, dilation, channels_last)
    return _input_gradient(layer, place, dy, weight, input_size, out_dtype)


@public_op("x", "dy", sums=2, replicated=True)
def conv_grad_weight(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Int = 1,
    padding_mode: Mode = "zeros",
    channels_last: bool = False,
    weight_layout: str = "OIK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv` in `weight`, in the order that `weight_layout` names.

    >>> import jconv, numpy as np
    >>> x, dy = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
    >>> jconv.conv_grad_weight(x, dy, 2).tolist()
    [[[21.0, 32.0]]]

    Args:
        x: `(N, C, *spatial)`.
        dy: `(N, C_out, *out_spatial)`, the gradient of the forward call's result.
        kernel_size: The number of taps; an int, or one per axis.
        stride: The step between windows; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(C_out, C // groups, *kernel_size)`, or as `weight_layout` says.
    """
    layer = Layer.read(
        "conv", groups, channels_last, weight_layout, padding_mode, precision, algorithm
    )
    place = sliding(stride, padding, dilation, channels_last)
    return _weight_gradient(layer, place, x, dy, kernel_size, out_dtype)


@public_op("dy", "weight", sums=2)
def conv_transpose_grad_input(
    dy: ArrayLike,
    weight: ArrayLike | QArray,
    input_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: Int = 1,
    padding_mode: Mode = "zeros",
    channels_last: bool = False,
    weight_layout: str = "IOK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv_transpose` in `x`, whose spatial size was `input_size`.

    >>> import jconv, numpy as np
    >>> dy, weight = np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 10]]])
    >>> jconv.conv_transpose_grad_input(dy, weight, (2,), stride=2).tolist()
    [[[21.0, 43.0]]]

    Args:
        dy: `(N, C_out, *out_spatial)`, the gradient of the forward call's result.
        weight: `(C, C_out // groups, *kernel)`, or as `weight_layout` says.
        input_size: The spatial size of `x` in the forward call.
        stride: The step between stamps; an int, or one per axis.
        padding: What is cropped from the output, in any form that `conv` takes.
        output_padding: Cells added at the end of each axis; below `max(stride, dilation)`.
        output_size: The forward call's `output_size`.
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(N, C, *input_size)`.
    """
    layer = Layer.read(
        "conv_transpose",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        transposed=True,
    )
    place = stamping(stride, padding, dilation, channels_last, output_padding, output_size)
    return _input_gradient(layer, place, dy, weight, input_size, out_dtype)


@public_op("x", "dy", sums=2, replicated=True)
def conv_transpose_grad_weight(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: Int = 1,
    padding_mode: Mode = "zeros",
    channels_last: bool = False,
    weight_layout: str = "IOK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv_transpose` in `weight`, in the order that `weight_layout` names.

    >>> import jconv, numpy as np
    >>> x, dy = np.float32([[[1, 10]]]), np.float32([[[1, 2, 3, 4]]])
    >>> jconv.conv_transpose_grad_weight(x, dy, 2, stride=2).tolist()
    [[[31.0, 42.0]]]

    Args:
        x: `(N, C, *spatial)`.
        dy: `(N, C_out, *out_spatial)`, the gradient of the forward call's result.
        kernel_size: The number of taps; an int, or one per axis.
        stride: The step between stamps; an int, or one per axis.
        padding: What is cropped from the output, in any form that `conv` takes.
        output_padding: Cells added at the end of each axis; below `max(stride, dilation)`.
        output_size: The forward call's `output_size`.
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(C, C_out // groups, *kernel_size)`, or as `weight_layout` says.
    """
    layer = Layer.read(
        "conv_transpose",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        transposed=True,
    )
    place = stamping(stride, padding, dilation, channels_last, output_padding, output_size)
    return _weight_gradient(layer, place, x, dy, kernel_size, out_dtype)


@public_op("dy", sums=1, replicated=True)
def conv_grad_bias(dy: ArrayLike, *, channels_last: bool = False) -> Array:
    """The gradient of `conv` or `conv_transpose` in `bias`: the sum of each channel of `dy`.

    >>> import jconv, numpy as np
    >>> jconv.conv_grad_bias(np.float32([[[1, 2], [30, 40]]])).tolist()
    [3.0, 70.0]

    Args:
        dy: `(N, C_out, *out_spatial)`, the gradient of the forward call's result.
        channels_last: Whether the channel axis of `dy` comes last.

    Returns:
        `(C_out,)`.
    """
    data = _batched("dy", dy)
    dtype, _ = result_dtype(None, dy=data)
    kept = data.ndim - 1 if read_flag("channels_last", channels_last) else 1
    axes = [axis for axis in range(data.ndim) if axis != kept]
    return summed(data.astype(dtype), axes, options.current.value)


def _input_gradient(
    layer: Layer, place: Placement, dy: Any, weight: Any, input_size: Any, out_dtype: Any
) -> Array:
    w = read_weight(weight, layer.weight_layout)
    dy = _batched("dy", dy, w.ndim)
    layer.check_channels("dy", dy, w, is_input=False)
    geometry = place(per_axis("input_size", input_size, w.ndim - 2), layer.weight_shape(w)[2:])
    _check_output_size(layer, geometry, dy)
    common, dtype = result_dtype(out_dtype, dy=dy, weight=weight)
    return layer.run(
        "conv" if layer.transposed else "data_grad",
        geometry,
        dy.astype(common),
        w.astype(common),
        dtype,
    )


def _weight_gradient(
    layer: Layer, place: Placement, x: Any, dy: Any, kernel_size: Any, out_dtype: Any
) -> Array:
    x = _batched("x", x)
    dy = _batched("dy", dy, x.ndim)
    if x.shape[0] != dy.shape[0]:
        raise BadValueError(f"x {x.shape} and dy {dy.shape} must have the same batch size.")
    for name, data in (("x", x), ("dy", dy)):
        if (channels := channel_count(data, layer.channels_last)) % layer.groups:
            raise BadValueError(
                f"groups={layer.groups} does not divide the {channels} channels of {name}, which "
                f"has shape {data.shape}. Check groups and channels_last."
            )
    kernel = per_axis("kernel_size", kernel_size, x.ndim - 2)
    geometry = place(spatial_size(x, layer.channels_last), kernel)
    _check_output_size(layer, geometry, dy)
    common, dtype = result_dtype(out_dtype, x=x, dy=dy)
    image, grid = (dy, x) if layer.transposed else (x, dy)
    return layer.run("weight_grad", geometry, image.astype(common), grid.astype(common), dtype)


def _batched(name: str, value: Any, ndim: int | None = None) -> Array:
    data = as_array(name, value)
    if data.ndim < 3 or ndim not in (None, data.ndim):
        spatial = "1 or more" if ndim is None else ndim - 2
        raise BadValueError(
            f"{name} has shape {data.shape}, but it needs exactly one batch axis, a channel axis "
            f"and {spatial} spatial axes. Use jax.vjp for other batch axes."
        )
    return data


def _check_output_size(layer: Layer, g: Geometry, dy: Array) -> None:
    given = spatial_size(dy, layer.channels_last)
    source, expected = (g.grid, g.size) if layer.transposed else (g.size, g.grid)
    if given != expected:
        raise BadValueError(
            f"dy has spatial size {given}, but input size {source} gives {expected} with kernel "
            f"{g.kernel}, stride {g.stride}, padding {g.padding} and dilation {g.dilation}. "
            "Pass the same options as in the forward call."
        )
