"""Causal 1-D convolution, offline and a chunk at a time."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import concrete, frozen, public_op
from jconv._src.arguments.operands import channel_count
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import Int, PerAxis, per_axis, read_name
from jconv._src.core.activations import Activation
from jconv._src.core.geometry import ceil_div, with_item
from jconv._src.errors import BadValueError, check_size
from jconv._src.ops.causal import Stream, check_lengths
from jconv._src.ops.finishing import Finishing
from jconv._src.ops.layer import Layer
from jconv._src.ops.segments import number_runs, segmented


@public_op("x", "weight", "bias", "segment_ids", sums=3)
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    align: str = "start",
    segment_ids: ArrayLike | None = None,
    padding_mode: str = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "OIK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> Array:
    """A 1-D convolution that looks only back in time. Its output has length ceil(L / stride).

    >>> import jconv, numpy as np
    >>> x, weight = np.float32([[[1, 2, 3, 4, 5]]]), np.float32([[1, 10, 100]])
    >>> jconv.causal_conv1d(x, weight, segment_ids=[[0, 0, 0, 1, 1]]).tolist()
    [[[100.0, 210.0, 321.0, 400.0, 540.0]]]

    Args:
        x: `(N, C, L)`, or `(N, L, C)` with `channels_last`.
        weight: As in `conv`, or `(C, K)` for a depthwise layer.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The step between windows.
        dilation: The step between taps.
        groups: The number of independent blocks of channels.
        align: Whether an output's last tap is at the "start" of its block of `stride` samples, as
            in Flax, or at the "end", as in EnCodec and Mimi.
        segment_ids: `(N, L)` integers. No tap crosses a change of id, and a negative id marks
            padding, whose output is 0. Needs stride 1 and zero padding.
        padding_mode: What precedes the stream: "zeros", "reflect", "symmetric" or "replicate".
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(N, C_out, ceil(L / stride))`.
    """
    layer = Layer.read(
        "causal_conv1d",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        causal=True,
    )
    finishing = Finishing(x, weight, bias, activation, out_dtype)
    stream = Stream(layer, finishing, x, weight, stride, dilation)
    _check_mode(layer, "zeros", "reflect", "symmetric", "replicate")
    count = ceil_div(stream.length, stream.stride)
    fill = count * stream.stride - stream.length if _at_end(align) else 0
    g = stream.geometry(stream.length, count, 0 if count == 0 else _history(stream, align), fill)
    if segment_ids is None:
        return finishing.result(stream.layer, g, stream.x, stream.w)
    ids = stream.read_integers("segment_ids", segment_ids, (stream.batch, stream.length))
    runs = jnp.pad(number_runs(ids, ids[:, :1]), [(0, 0), (stream.span - 1, 0)])
    return segmented(stream, _past(stream, None, stream.span - 1), runs, ids >= 0)


def _check_lengths(given: dict[str, Any]) -> None:
    check_lengths(given)
    lengths, stride = (
        concrete("lengths", given.get("lengths")),
        frozen("stride", given.get("stride", 1)),
    )
    if lengths is not None and np.any(lengths % per_axis("stride", stride, 1)):
        raise BadValueError(f"lengths={lengths} must be multiples of stride={stride}.")


@public_op(
    "x",
    "state",
    "weight",
    "bias",
    "segment_ids",
    "lengths",
    "state_segment_id",
    sums=4,
    check=_check_lengths,
)
def causal_conv1d_update(
    x: ArrayLike,
    state: ArrayLike | None,
    weight: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: Int = 1,
    *,
    lengths: ArrayLike | None = None,
    state_segment_id: ArrayLike | None = None,
    align: str = "start",
    segment_ids: ArrayLike | None = None,
    padding_mode: str = "zeros",
    activation: Activation = None,
    channels_last: bool = False,
    weight_layout: str = "OIK",
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """`causal_conv1d` on one chunk of a stream. Returns the output and the next state.

    >>> import jconv, numpy as np
    >>> weight = np.float32([[1, 10, 100]])
    >>> y, state = jconv.causal_conv1d_update(np.float32([[[1, 2]]]), None, weight)
    >>> y, state = jconv.causal_conv1d_update(np.float32([[[3]]]), state, weight)
    >>> y.tolist(), state.tolist()
    ([[[321.0]]], [[[2.0, 3.0]]])

    Args:
        x: The chunk. Its length is a multiple of `stride`, and may be 0.
        state: The past inputs, oldest first, or None to start. An empty chunk with `state=None`
            returns the first state, as `lax.scan` needs it.
        weight: `(C_out, C // groups, K)`, or `(C, K)` for a depthwise layer.
        bias: `(C_out,)` or `(C_out, 1, ...)`.
        stride: The step between windows.
        dilation: The step between taps.
        groups: The number of independent blocks of channels.
        lengths: `(N,)`. Only so many leading samples of each row enter the new state. Each is a
            multiple of the stride.
        state_segment_id: `(N,)`. The segment that `state` belongs to; by default the chunk's first.
        align: As in `causal_conv1d`.
        segment_ids: `(N, L)`, as in `causal_conv1d`.
        padding_mode: "zeros", or "replicate" to start from copies of the first sample.
        activation: A name, `Clip`, `LeakyRelu` or any function, applied after the bias.
        channels_last: Whether the channel axis of the data and of the result comes last.
        weight_layout: The order of O (output channels), I (input channels) and K (the kernel).
        precision: As in `jax.lax`.
        out_dtype: The result's dtype; by default what the arrays promote to.
        algorithm: None chooses. A name runs that algorithm, or raises and says why it cannot.

    Returns:
        `(N, C_out, L // stride)`, and the next state: `(N, C, history)` in the layout and dtype of
            `x`.
    """
    layer = Layer.read(
        "causal_conv1d_update",
        groups,
        channels_last,
        weight_layout,
        padding_mode,
        precision,
        algorithm,
        causal=True,
    )
    finishing = Finishing(x, weight, bias, activation, out_dtype)
    stream = Stream(layer, finishing, x, weight, stride, dilation)
    _check_mode(layer, "zeros", "replicate")
    history, batch, length, axis = _history(stream, align), stream.batch, stream.length, stream.axis
    if length % stream.stride != 0:
        raise BadValueError(
            f"the chunk has length {length}, but it must be a multiple of stride={stream.stride}. "
            f"Keep its last {length % stream.stride} samples for the next call."
        )
    if state_segment_id is not None and segment_ids is None:
        raise BadValueError("state_segment_id says nothing without segment_ids; pass both.")
    past = _past(stream, state, history)
    samples = lax.concatenate([past, stream.x], axis)
    g = stream.geometry(history + length, length // stream.stride, 0, 0)
    end = None  # For each row, how many samples of the chunk the state moves past.
    if lengths is not None:
        end = stream.read_lengths(lengths) // stream.stride * stream.stride

    if segment_ids is None:
        unpadded = replace(stream.layer, modes=("zeros",))
        y = finishing.result(unpadded, g, samples, stream.w)
        if end is None:
            return y, lax.slice_in_dim(samples, length, length + history, axis=axis)
        return y, jnp.take_along_axis(samples, stream.per_sample(_cells(end, history)), axis)

    ids = stream.read_integers("segment_ids", segment_ids, (batch, length))
    first = ids[:, :1]
    if state_segment_id is not None:
        first = stream.read_integers("state_segment_id", state_segment_id, (batch,))[:, None]
    runs = jnp.pad(number_runs(ids, first), [(0, 0), (history, 0)])
    y = segmented(stream, past, runs, ids >= 0)
    counts = jnp.arange(1, length + 1, dtype=np.int32)[None]
    real = ids >= 0 if end is None else (ids >= 0) & (counts <= end[:, None])
    cells = _cells(jnp.where(real, counts, 0).max(axis=1, initial=0), history)
    kept_runs = jnp.take_along_axis(runs, cells, 1)
    kept = jnp.take_along_axis(samples, stream.per_sample(cells), axis)
    return y, jnp.where(stream.per_sample(kept_runs == kept_runs[:, -1:]), kept, 0)


def _cells(end: Array, history: int) -> Array:
    """Where each row's new state lies among the old state and the chunk."""
    return end[:, None] + np.arange(history, dtype=np.int32)[None]


def _past(stream: Stream, state: Any, history: int) -> Array:
    x, axis = stream.x, stream.axis
    if state is not None:
        return stream.read_state(
            state, channel_count(x, stream.layer.channels_last), history, x.dtype
        )
    check_size(shape := with_item(x.shape, axis, history))
    if stream.layer.mode == "zeros":
        return jnp.zeros(shape, x.dtype)
    if stream.length == 0:
        raise BadValueError(
            "padding_mode='replicate' repeats the first sample, so the first chunk cannot be empty."
        )
    return jnp.repeat(lax.slice_in_dim(x, 0, 1, axis=axis), history, axis)


def _at_end(align: Any) -> bool:
    return read_name("align", align, ("start", "end")) == "end"


def _history(stream: Stream, align: Any) -> int:
    """The number of past samples that the first output needs."""
    history = stream.span - (stream.stride if _at_end(align) else 1)
    if history < 0:
        raise BadValueError(
            f"align='end' needs a kernel that spans at least stride={stream.stride}, but it spans "
            f"{stream.span}. Use align='start'."
        )
    return history


def _check_mode(layer: Layer, *allowed: str) -> None:
    if layer.mode not in allowed:
        raise BadValueError(
            f"padding_mode={layer.mode!r} needs samples that have not come yet. Use "
            f"{' or '.join(map(repr, allowed))}."
        )
