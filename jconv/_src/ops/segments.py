"""A causal convolution whose taps stop at the boundaries of segments."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.arguments.activations import AwaitingActivation, activate_later
from jconv._src.backends.xla.arrays import slice_at, write_at, zero_pad
from jconv._src.compat import is_symbolic
from jconv._src.core.layouts import permute, split_axis
from jconv._src.core.problem import nominal
from jconv._src.ops.causal import Stream
from jconv._src.primitives import copies

BLOCK_BYTES = 2 << 20  # Each tap has a masked copy of the samples, so they are taken in blocks.


def number_runs(segment_ids: Array, first_id: Array) -> Array:
    """Count the changes of id since `first_id`, so that a reused id is a new run."""
    cast = first_id.astype(segment_ids.dtype)
    ids = jnp.concatenate([cast, segment_ids], axis=1)
    # An id that the chunk's dtype cannot hold equals none of the chunk's.
    has_wrapped = (cast.astype(first_id.dtype) != first_id) | ((cast < 0) != (first_id < 0))
    changes = (ids[:, 1:] != ids[:, :-1]).at[:, :1].max(has_wrapped[:, : segment_ids.shape[1]])
    return jnp.cumsum(changes, axis=1, dtype=np.int32)


def segmented(stream: Stream, past: Array, runs: Array, keep: Array) -> Any:
    """The finished result. `runs` covers the past and the chunk; where `keep` is False it is 0."""
    x, axis, history, finishing = stream.x, stream.axis, stream.span - 1, stream.finishing
    g, keep = stream.geometry(0, 0, 0, 0), stream.per_sample(keep)
    waits = finishing.activation is activate_later

    @jax.checkpoint  # Or a gradient would keep every block's copies.
    def block(samples: Array, start: Any) -> Array:
        length = samples.shape[axis]
        sums = _sums(stream, samples, slice_at(runs, start, length, 1))
        y = finishing.finish(g, sums, keep=slice_at(keep, start, length - history, axis))
        return y.values if waits else y

    per_sample = nominal(stream.batch) * x.shape[g.channel_axis] * g.taps
    length = max(1, BLOCK_BYTES // (4 * max(per_sample, 1)))
    # The first block reaches the past.
    later = 0 if is_symbolic(stream.length) else max(0, (stream.length - history) // length - 1)
    first = stream.length - later * length
    y = block(lax.concatenate([past, lax.slice_in_dim(x, 0, first, axis=axis)], axis), 0)

    def step(number: Array, y: Array) -> Array:
        start = first + number * length
        return write_at(
            y, block(slice_at(x, start - history, length + history, axis), start), start, axis
        )

    if later:
        y = lax.fori_loop(0, later, step, zero_pad(y, axis, [(0, later * length)]))
    return AwaitingActivation(y, keep, finishing.dtype) if waits else y


def _sums(stream: Stream, samples: Array, runs: Array) -> Array:
    """Convolve, leaving out each tap whose run differs from that of the window's last tap."""
    length = samples.shape[stream.axis]
    g = stream.geometry(length, length - stream.span + 1, 0, 0)

    def taps(array: Array) -> Array:
        call = copies.CopyCall(geometry=g, dtype=array.dtype, name=None)
        columns = copies.unfold(call, array)
        columns = split_axis(columns, g.channel_axis, array.shape[g.channel_axis])
        return permute(columns, "NLCT", "NTLC") if g.channels_last else columns

    tap_runs = taps(stream.per_sample(runs))
    current = lax.slice_in_dim(tap_runs, g.taps - 1, g.taps, axis=stream.axis)
    # Select rather than multiply, so that a NaN stays in its own segment.
    columns = jnp.where(tap_runs == current, taps(samples), 0)
    # The taps are now a spatial axis of their own, which the kernel spans exactly.
    ones, unpadded = (1, 1), ((0, 0), (0, 0))
    plane = replace(
        g,
        size=(g.taps, *g.grid),
        grid=(1, *g.grid),
        kernel=(g.taps, 1),
        stride=ones,
        dilation=ones,
        padding=unpadded,
    )
    w = jnp.expand_dims(stream.w, stream.layer.weight_layout.index("K") + 1)
    return stream.finishing.sums(stream.layer, plane, columns, w).squeeze(stream.axis)
