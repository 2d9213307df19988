"""Bring a quantized convolution's operands into the form that the integer kernels read."""

import operator
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.native.steps.view import View
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.core.layouts import along_weight, axes_of, split_axis
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu


def channels_per_lane(p: Problem, cpu: Cpu) -> int:
    return 4 if cpu.sums_bytes and p.epilogue.is_symmetric else 2


def integer_operands(
    view: View, x: Array, w: Array, x_zero: Array, w_zero: Array, *rest: Array
) -> tuple[Array, ...]:
    """The data's zero point comes as it is stored and as uint8. The weight's is used up here."""
    zero_points = jnp.stack([x_zero, x_zero + 128 * (x.dtype == np.int8)])
    lanes = w if view.problem.is_steady else lanes_of_weight(view, w, w_zero)
    return _in_whole_lanes(view, x), lanes, zero_points, w_zero, *rest


def _padded(array: Array, axis: int, length: int) -> Array:
    return zero_pad(array, axis, [(0, length - array.shape[axis])])


def _in_whole_lanes(view: View, x: Array) -> Array:
    axis = view.problem.geometry.channel_axis
    if view.groups * view.stored_channels == x.shape[axis]:
        return x
    groups = _padded(split_axis(x, axis, view.groups), axis + 1, view.stored_channels)
    return lax.collapse(groups, axis, axis + 2)


def lanes_of_weight(view: View, w: Array, zero: Array) -> Array:
    order, bits = view.problem.weight_order.replace("O", "GO"), 8 if view.pack == 4 else 16
    axes = {letter: span[0] for letter, span in axes_of(order, w.ndim + 1).items()}
    w = split_axis(w, axes["G"], view.groups).astype(np.int32)
    made, summed = "IO" if view.transposed else "OI"
    w -= along_weight(zero, view.problem.weight_order, w.ndim - 1, view.groups, made)
    w = _padded(w & (1 << bits) - 1, axes[summed], view.summed * view.pack)
    fields = [
        lax.slice_in_dim(w, n, None, view.pack, axes[summed]) << bits * n for n in range(view.pack)
    ]
    return lax.collapse(reduce(operator.or_, fields), axes["G"], axes["G"] + 2)
