"""The exact int32 sums of (x - its zero point) times (w - its zero point)."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.arguments.operands import default_layout
from jconv._src.backends.xla.fence import fenced
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel, permute, split_axis
from jconv._src.core.target import UNKNOWN_TARGET
from jconv._src.ops.layer import Layer

INT32 = np.dtype(np.int32)
MAX_SAFE_TERMS = 2**31 // 255**2  # No sum of so many products overflows.


def exact_sums(
    layer: Layer, g: Geometry, x: Array, x_zero: Array, w: Array, w_zero: Array
) -> Array:
    """Multiply raw int8 values, then take out the zero points' share. All is exact modulo 2**32.

    A convolution's padding must be zeros. `w_zero` is a scalar, or is per output channel.
    """
    (x, x_zero), (w, w_zero) = _signed(x, x_zero), _signed(w, w_zero)
    helper = _helper(layer)
    y_channels, x_channels, *_ = layer.weight_shape(w)
    if not layer.transposed:
        # With the zero point as padding, every window has all its taps.
        config = g.shape((0, 0, 0), (0, 0, 0), tuple((*pair, 0) for pair in g.padding))
        if any(pair != (0, 0) for pair in g.padding):
            x = fenced(UNKNOWN_TARGET, lambda x: lax.pad(x, x_zero.astype(np.int8), config), x)
        g = g.prepadded(g.padded_size)

    def centred_sums(layer: Layer, w: Array) -> Array:
        """The sums of (x - x_zero) * w."""
        usual = permute(w, layer.weight_order, "OIK")
        if layer.transposed:
            per_tap = split_axis(usual, 0, layer.groups).sum(1, INT32)
            present = jnp.ones(g.shape(1, layer.groups, g.grid), INT32)
            weight_sums = helper.forward(g, present, per_tap, INT32)
        else:
            weight_sums = per_channel(g, usual.sum(range(1, w.ndim), INT32))
        return layer.forward(g, x, w, INT32) - x_zero * weight_sums

    def without_weight_zero(sums: Array) -> Array:
        channels = (y_channels, 1) if layer.transposed else (layer.groups, x_channels)
        window_sums = centred_sums(helper, jnp.ones((*channels, *g.kernel), np.int8))
        repeats = sums.shape[g.channel_axis] // layer.groups
        return sums - per_channel(g, w_zero) * jnp.repeat(window_sums, repeats, g.channel_axis)

    # Weights are mostly symmetric, and then the second convolution is not needed.
    return lax.cond(
        jnp.any(w_zero != 0), without_weight_zero, lambda sums: sums, centred_sums(layer, w)
    )


def can_overflow(layer: Layer, w: Array) -> bool:
    return w.size // layer.output_channels(w) > MAX_SAFE_TERMS


def estimated_sums(
    layer: Layer, g: Geometry, x: Array, x_zero: Array, w: Array, w_zero: Array
) -> Array:
    """The sums in float32, to tell which have overflowed int32."""
    w = permute(w, layer.weight_order, "OIK")
    x, w = x.astype(INT32) - x_zero, split_axis(w.astype(INT32), 0, layer.groups)
    if w_zero.size > 1:
        per_group = (layer.groups, 1, -1) if layer.transposed else (layer.groups, -1, 1)
        w_zero = w_zero.reshape(*per_group, *[1] * g.rank)
    w = lax.collapse(w - w_zero, 0, 2)
    rough = replace(_helper(layer), precision=(lax.Precision.HIGHEST,) * 2)
    return rough.forward(g, x.astype(np.float32), w.astype(np.float32), np.dtype(np.float32))


def _helper(layer: Layer) -> Layer:
    """The layer for a convolution that corrects the sums, with a weight in PyTorch's layout."""
    return replace(layer, name=None, algorithm=None, weight_layout=default_layout(layer.transposed))


def _signed(values: Array, zero_point: Array) -> tuple[Array, Array]:
    """Shift uint8 to int8, whose matrix products are several times faster."""
    if values.dtype == np.int8:
        return values, zero_point
    return lax.bitcast_convert_type(values ^ np.uint8(128), np.int8), zero_point - 128
