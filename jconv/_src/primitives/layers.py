"""A convolution or a transposed one with its epilogue, as one primitive that a kernel can run.

JAX's transformations see through it, to the linear op and the epilogue that define it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src import compat
from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Jaxpr
from jconv._src.compat.primitives import Lowering, define_as, define_primitive
from jconv._src.core.epilogue import NO_EPILOGUE
from jconv._src.core.layouts import along_weight, axes_of, split_axis
from jconv._src.planning.targets import target_of
from jconv._src.primitives.biases import with_repeats
from jconv._src.primitives.convolutions import OPS, ConvCall, run
from jconv._src.primitives.fusion import FusedCall, fuse
from jconv._src.primitives.linear_op import PREFIX, MappedAxes, result_type


def layer(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    """The epilogue's operands come in the dtype of the sums."""
    if not call.epilogue:
        return OPS[call.forward_op](call, x, w)
    return _primitive.bind(*compat.vary_alike((x, w, *extras)), call=call)


def _with_float_weight(
    op: Callable[..., Array], call: ConvCall, x: Array, w: Array, *extras: Array
) -> Array:
    (zero_point, scale, *rest), g, order = extras, call.geometry, call.weight_order
    spread = partial(
        along_weight, order=order, ndim=w.ndim, groups=g.groups, made="OI"[call.transposed]
    )
    steps = split_axis(w, axes_of(order, w.ndim)["O"][0], g.groups).astype(scale.dtype)
    w = ((steps - spread(zero_point)) * spread(scale)).reshape(w.shape)
    return op(replace(call, epilogue=replace(call.epilogue, dequantizes=False)), x, w, *rest)


def unfused(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    if isinstance(call, FusedCall):
        return call.definition(x, w, *extras)
    if call.epilogue.dequantizes:
        return _with_float_weight(unfused, call, x, w, *extras)
    dtype = call.problem(call.forward_op, x, w).sum_dtype
    sums = layer(replace(call, dtype=dtype, epilogue=NO_EPILOGUE), x, w)
    return call.epilogue.apply(call.geometry, sums, extras).astype(call.dtype)


def _fused_again(jaxpr: Jaxpr) -> Jaxpr:
    """As far as a transformation of an unfused layer allows. The layer's own op comes first."""
    return fuse(jaxprs.Flattener().rebuilt(jaxpr), layer, limit=1)


def layer_type(*types: Any, call: ConvCall) -> Any:
    shape = call.problem(call.forward_op, *types[:2]).shapes[2]
    return result_type(types[0], shape, call.dtype)


def _lower(lowering: Lowering, call: ConvCall, *arrays: Array) -> Array:
    op, call = call.forward_op, replace(call, target=target_of(lowering))
    if call.epilogue.dequantizes and call.plan(call.problem(op, *arrays[:2])).backend != "native":
        return _with_float_weight(partial(run, op), call, *arrays)
    return run(op, call, *arrays)


def batch_layer(
    fused: Callable[..., Array],
    apart: Callable[..., Array],
    arrays: Sequence[Array],
    axes: MappedAxes,
) -> tuple[Array, int]:
    """A layer stays whole if only its data is mapped."""
    if axes[0] is None or any(axis is not None for axis in axes[1:]):
        return jax.vmap(apart, tuple(axes))(*arrays), 0
    x = jnp.moveaxis(arrays[0], axes[0], 0)
    y = fused(lax.collapse(x, 0, 2), *arrays[1:])
    return y.reshape(*x.shape[:2], *y.shape[1:]), 0


def _batch(arrays: Sequence[Array], axes: MappedAxes, *, call: ConvCall) -> tuple[Array, int]:
    if isinstance(call, FusedCall):
        return jaxprs.rewritten(jax.vmap(call.definition, tuple(axes)), _fused_again, *arrays), 0
    return batch_layer(partial(layer, call), partial(unfused, call), arrays, axes)


def _jvp(call: ConvCall, arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    def derivative(arrays: Sequence[Array], moving: dict[int, Array]) -> tuple[Array, Array]:
        def plain(moved: dict[int, Array]) -> Array:
            return unfused(call, *(moved.get(i, array) for i, array in enumerate(arrays)))

        return jax.jvp(plain, ({i: arrays[i] for i in moving},), (moving,))

    def rewrite(jaxpr: Jaxpr) -> Jaxpr:
        return with_repeats(_fused_again(jaxpr), call.options)

    moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    return jaxprs.rewritten(derivative, rewrite, arrays, moving)


_primitive = define_primitive(PREFIX + "layer", layer_type, _lower, _batch)
define_as(_primitive, _jvp, unfused)
