"""Causal 1-D transposed convolution, offline and a chunk at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import public_op
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import Int, PerAxis
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.core.activations import Activation
from jconv._src.core.geometry import Geometry, ceil_div
from jconv._src.errors import BadValueError
from jconv._src.ops.causal import Stream, check_lengths
from jconv._src.ops.finishing import Finishing
from jconv._src.ops.layer import Layer


@public_op("x", "weight", "bias", sums=3)
def causal_conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    padding_mode: str = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "IOK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """A 1-D transposed convolution that looks only back in time. Its output has length L*stride.

    >>> import jconv, numpy as np
    >>> x, weight = np.float32([[[1, 2]]]), np.float32([[1, 10, 100]])
    >>> jconv.causal_conv_transpose1d(x, weight, stride=2).tolist()
    [[[1.0, 10.0, 102.0, 20.0]]]

    Args:
        x: `(N, C, L)`, or `(N, L, C)` with `channels_last`.
        weight: `(C, C_out // groups, K)`, or `(C, K)` for a depthwise layer.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The number of outputs per sample.
        dilation: The step between taps.
        groups: The number of independent blocks of channels.
        padding_mode: Only "zeros".
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(N, C_out, L * stride)`.
    """
    layer = Layer.read(
        "causal_conv_transpose1d",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        transposed=True,
        causal=True,
    )
    finishing = Finishing(x, weight, bias, activation, out_dtype)
    stream = Stream(layer, finishing, x, weight, stride, dilation)
    g = _geometry(stream, tail=0)
    return finishing.result(stream.layer, g, stream.x, stream.w)


@public_op("x", "state", "weight", "bias", "lengths", sums=4, check=check_lengths)
def causal_conv_transpose1d_update(
    x: ArrayLike,
    state: ArrayLike | None,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    padding_mode: str = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "IOK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
    lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`causal_conv_transpose1d` on one chunk of a stream. Returns the output and the next state.

    >>> import jconv, numpy as np
    >>> weight = np.float32([[1, 10, 100]])
    >>> y, state = jconv.causal_conv_transpose1d_update(np.float32([[[1]]]), None, weight, stride=2)
    >>> y.tolist(), state.tolist()
    ([[[1.0, 10.0]]], [[[100.0]]])

    The state is the outputs that later samples still add to, without bias and unrounded. None
    starts a stream, and with an empty chunk it returns the first state.

    Args:
        x: `(N, C, L)`, or `(N, L, C)` with `channels_last`.
        state: `(N, C_out, T)` in the layout of `x`, or None to start. T is the kernel's span less
            the stride, and at least 0.
        weight: `(C, C_out // groups, K)`, or `(C, K)` for a depthwise layer.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The number of outputs per sample.
        dilation: The step between taps.
        groups: The number of independent blocks of channels.
        padding_mode: Only "zeros".
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.
        lengths: `(N,)`. Only so many leading samples of each row enter the new state.

    Returns:
        `(N, C_out, L * stride)`, and the next state.
    """
    layer = Layer.read(
        "causal_conv_transpose1d_update",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        transposed=True,
        causal=True,
    )
    finishing = Finishing(x, weight, bias, activation, out_dtype)
    stream = Stream(layer, finishing, x, weight, stride, dilation)
    tail, done = max(stream.span - stream.stride, 0), stream.length * stream.stride
    g = _geometry(stream, tail)
    sums = finishing.sums(stream.layer, g, stream.x, stream.w)
    carried = None
    if state is not None:
        carried = stream.read_state(state, sums.shape[g.channel_axis], tail, sums.dtype)
        sums = sums + zero_pad(carried, stream.axis, [(0, done)])
    finished, unfinished = lax.split(sums, (done, tail), stream.axis)
    if lengths is not None:
        unfinished = _state_after(stream, stream.read_lengths(lengths), carried, unfinished)
    return finishing.finish(g, finished), unfinished


def _state_after(stream: Stream, end: Array, carried: Array | None, whole: Array) -> Array:
    """The tail of each row's first `end` samples, of which only the last few reach it."""
    axis, tail = stream.axis, whole.shape[stream.axis]

    def take(array: Array, first: Array, count: int) -> Array:
        cells = stream.per_sample(first[:, None] + np.arange(count, dtype=np.int32)[None])
        exists = (cells >= 0) & (cells < array.shape[axis])
        return jnp.where(exists, jnp.take_along_axis(array, cells, axis, mode="clip"), 0)

    if 0 in (tail, stream.length):
        return whole
    count = ceil_div(tail, stream.stride)
    done = count * stream.stride
    g = stream.geometry(tail, count, done, 0)
    state = stream.finishing.sums(stream.layer, g, take(stream.x, end - count, count), stream.w)
    return state if carried is None else state + take(carried, end * stream.stride, tail)


def _geometry(stream: Stream, tail: int) -> Geometry:
    if stream.layer.mode != "zeros":
        raise BadValueError(
            f"padding_mode={stream.layer.mode!r} would add the cropped future to the past. A "
            "causal transposed convolution takes only 'zeros'."
        )
    size = stream.length * stream.stride + tail
    return stream.geometry(size, stream.length, 0, stream.span - stream.stride - tail)
