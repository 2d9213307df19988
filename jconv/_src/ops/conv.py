"""Convolution and transposed convolution."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import public_op, shape_of
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import Int, Mode, Padding, PerAxis, Placement, sliding, stamping
from jconv._src.core.activations import Activation
from jconv._src.errors import BadValueError, names_errors
from jconv._src.ops.finishing import Finishing
from jconv._src.ops.layer import Layer

P = ParamSpec("P")


@public_op("x", "weight", "bias", sums=3)
def conv(
    x: ArrayLike,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    padding_mode: Mode = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "OIK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """Convolution as in PyTorch and ONNX, with as many spatial axes as `weight` has kernel axes.

    >>> import jconv, numpy as np
    >>> x, weight = np.float32([[1, 2, 3, 4]]), np.float32([[[1, 10, 100]]])
    >>> jconv.conv(x, weight, stride=2, padding="same").tolist()
    [[321.0, 43.0]]

    Args:
        x: `(..., C, *spatial)`, with any number of batch axes.
        weight: `(C_out, C // groups, *kernel)`, or as `weight_layout` says. It is not flipped.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The step between windows; an int, or one per axis.
        padding: An int, one int or `(before, after)` pair per axis (negative crops), "valid",
            "same", "same_upper", "same_lower", "causal" or "full".
        dilation: The step between taps; an int, or one per axis.
        groups: The number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "symmetric", "replicate" or "circular"; or one per axis.
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether `x` and the result are `(..., *spatial, C)`.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(..., C_out, *out_spatial)`.
    """
    layer = Layer.read(
        "conv", groups, channels_last, weight_layout, padding_mode, precision, algorithm
    )
    place = sliding(stride, padding, dilation, channels_last)
    return _convolve(layer, place, x, weight, Finishing(x, weight, bias, activation, out_dtype))


@public_op("x", "weight", "bias", sums=3)
def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: Int = 1,
    dilation: PerAxis = 1,
    *,
    output_size: PerAxis | None = None,
    padding_mode: Mode = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "IOK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """Transposed convolution as in PyTorch and ONNX: each input cell stamps the kernel.

    >>> import jconv, numpy as np
    >>> x, weight = np.float32([[1, 2, 3]]), np.float32([[[1, 10, 100]]])
    >>> jconv.conv_transpose(x, weight, stride=2).tolist()
    [[1.0, 10.0, 102.0, 20.0, 203.0, 30.0, 300.0]]

    Args:
        x: `(..., C, *spatial)`, with any number of batch axes.
        weight: `(C, C_out // groups, *kernel)`, or as `weight_layout` says.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The step between stamps; an int, or one per axis.
        padding: What is cropped from the output. "causal" and the "same" names make the output
            `stride` times as long as the input.
        output_padding: Cells added at the end of each axis; below `max(stride, dilation)`.
        groups: The number of independent blocks of channels.
        dilation: The step between taps; an int, or one per axis.
        output_size: The spatial size of the result, in place of `output_padding`.
        padding_mode: Other modes than "zeros" add the cropped cells to those they would repeat.
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`. "highest" also rules out Winograd's algorithm.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(..., C_out, *out_spatial)`.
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
    return _convolve(layer, place, x, weight, Finishing(x, weight, bias, activation, out_dtype))


def _convolve(
    layer: Layer, place: Placement, x: object, weight: object, finishing: Finishing
) -> Array:
    data, w, geometry, restore_batch = layer.operands(x, weight, place)
    return finishing.result(layer, geometry, data, w, restore_batch)


def _with_rank(op: Callable[P, Array], rank: int) -> Callable[P, Array]:
    @functools.wraps(op)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Array:
        weight = args[1] if len(args) > 1 else kwargs.get("weight")
        shape = shape_of("weight", weight)
        if shape and len(shape) != rank + 2:
            raise BadValueError(
                f"weight has shape {tuple(shape)}, but a {rank}-D convolution needs {rank + 2} "
                f"axes. jconv.{op.__name__} takes its rank from the weight."
            )
        return op(*args, **kwargs)

    checked.__name__ = checked.__qualname__ = f"{op.__name__}{rank}d"
    checked.__doc__ = f"`{op.__name__}` that insists on a {rank}-D kernel."
    return names_errors(checked)


conv1d = _with_rank(conv, 1)
"""`conv` that insists on a 1-D kernel."""
conv2d = _with_rank(conv, 2)
"""`conv` that insists on a 2-D kernel."""
conv3d = _with_rank(conv, 3)
"""`conv` that insists on a 3-D kernel."""
conv_transpose1d = _with_rank(conv_transpose, 1)
"""`conv_transpose` that insists on a 1-D kernel."""
conv_transpose2d = _with_rank(conv_transpose, 2)
"""`conv_transpose` that insists on a 2-D kernel."""
conv_transpose3d = _with_rank(conv_transpose, 3)
"""`conv_transpose` that insists on a 3-D kernel."""
