"""The ops without a weight, as adjoint pairs: pad and pad_grad, unfold and fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.borders import extend, retract
from jconv._src.backends.xla.fence import fenced
from jconv._src.backends.xla.indexing import overlap_add_by_index, windows_by_index
from jconv._src.backends.xla.overlap import overlap_add
from jconv._src.backends.xla.windows import windows
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Geometry, Ints, Modes
from jconv._src.core.layouts import split_axis
from jconv._src.primitives.linear_op import Call, LinearOp, MappedAxes


@dataclass(frozen=True, kw_only=True)
class CopyCall(Call):
    geometry: Geometry
    modes: Modes = ()


def _adjoint_pair(
    copy: Callable[[CopyCall, Array], Array],
    add: Callable[[CopyCall, Array], Array],
    copied_shape: Callable[[Geometry, Ints], Ints],
    image_shape: Callable[[Geometry, Ints], Ints],
) -> tuple[LinearOp, LinearOp]:
    """Make ops of a function that copies an image's cells and the one that adds them back."""

    def make(
        move: Callable[[CopyCall, Array], Array],
        shape: Callable[[Geometry, Ints], Ints],
        working_form: Callable[[Callable[[Array], Array], Array], Array],
    ) -> LinearOp:
        def body(call: CopyCall, array: Array) -> Array:
            chex.assert_rank(array, call.geometry.rank + 2)
            expected = shape(call.geometry, array.shape)
            if 0 in array.shape or 0 in expected:
                return jnp.zeros(expected, array.dtype)
            result = working_form(partial(move, call), array)
            chex.assert_shape(result, expected)
            return result

        def vmapped(call: CopyCall, arrays: Sequence[Array], axes: MappedAxes) -> tuple[Array, int]:
            assert axes[0] is not None
            array = jnp.moveaxis(arrays[0], axes[0], 0)
            return split_axis(op(call, lax.collapse(array, 0, 2)), 0, array.shape[0]), 0

        body.__name__ = move.__name__.lstrip("_")
        rule = jax.custom_vjp(body, nondiff_argnums=(0,))
        op = LinearOp(
            rule, lambda call, given: shape(call.geometry, given), vmapped, linear=(True,)
        )
        return op

    copier, adder = make(copy, copied_shape, _as_bits), make(add, image_shape, _widened)
    copier.defvjp(lambda call, x: (copier(call, x), None), lambda call, _, dy: (adder(call, dy),))
    adder.defvjp(lambda call, y: (adder(call, y), None), lambda call, _, dx: (copier(call, dx),))
    return copier, adder


def _as_bits(move: Callable[[Array], Array], array: Array) -> Array:
    """XLA's CPU back end takes narrow floats through float32, which can change their bits."""
    if array.dtype.itemsize > 2 or not jnp.issubdtype(array.dtype, jnp.floating):
        return move(array)
    bits = lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))
    return lax.bitcast_convert_type(move(bits), array.dtype)


def _widened(move: Callable[[Array], Array], array: Array) -> Array:
    return move(array.astype(accumulation_dtype(array.dtype))).astype(array.dtype)


def _pad(call: CopyCall, x: Array) -> Array:
    padded = partial(extend, call.geometry, x, call.modes)
    # Fused into a convolution, the padding would be worked out again at every tap.
    return fenced(call.target, padded) if call.name is None else padded()


def _pad_grad(call: CopyCall, y: Array) -> Array:
    return retract(call.geometry, y, call.modes)


def _unfold(call: CopyCall, x: Array) -> Array:
    g = call.geometry
    form = windows_by_index if g.is_symbolic else partial(windows, call.target)
    return form(g, x, g.layout.replace("C", "CK")).reshape(_columns_shape(g, x.shape))


def _fold(call: CopyCall, columns: Array) -> Array:
    g, shape = call.geometry, columns.shape
    axis = g.channel_axis
    columns = columns.reshape(*shape[:axis], shape[axis] // g.taps, *g.kernel, *shape[axis + 1 :])
    form = overlap_add_by_index if g.is_symbolic else partial(overlap_add, call.target)
    return form(g, columns, g.layout.replace("C", "CK"))


def _columns_shape(g: Geometry, image: Ints) -> Ints:
    return g.shape(image[0], image[g.channel_axis] * g.taps, g.grid)


pad, pad_grad = _adjoint_pair(
    _pad,
    _pad_grad,
    lambda g, shape: g.shape(shape[0], shape[g.channel_axis], g.padded_size),
    lambda g, shape: g.shape(shape[0], shape[g.channel_axis], g.size),
)
unfold, fold = _adjoint_pair(
    _unfold,
    _fold,
    _columns_shape,
    lambda g, shape: g.shape(shape[0], shape[g.channel_axis] // g.taps, g.size),
)
