"""A convolution or a transposed one with its epilogue, as one primitive that a kernel can run.

JAX's transformations see through it, to the linear op and the epilogue that define it.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src import compat
from jconv._src.core.epilogue import NO_EPILOGUE, Epilogue
from jconv._src.core.layouts import along_weight, axes_of, per_channel, split_axis
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import OPS, ConvCall, run
from jconv._src.primitives.linear_op import PREFIX, MappedAxes


def layer(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    """The epilogue's operands come in the dtype of the sums."""
    if not call.epilogue:
        return OPS[call.forward_op](call, x, w)
    return _primitive.bind(*compat.vary_alike((x, w, *extras)), call=call)


def _unrounded(call: ConvCall, x: Array, w: Array, epilogue: Epilogue = NO_EPILOGUE) -> ConvCall:
    return replace(call, dtype=call.problem(call.forward_op, x, w).sum_dtype, epilogue=epilogue)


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


def _unfused(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    if call.epilogue.dequantizes:
        return _with_float_weight(_unfused, call, x, w, *extras)
    sums = layer(_unrounded(call, x, w), x, w)
    return call.epilogue.apply(call.geometry, sums, extras).astype(call.dtype)


def layer_type(*types: Any, call: ConvCall) -> Any:
    shape = call.problem(call.forward_op, *types[:2]).shapes[2]
    return compat.unsharded_type(types[0], shape, call.dtype)


def _lower(lowering: compat.Lowering, call: ConvCall, *arrays: Array) -> Array:
    op, call = call.forward_op, replace(call, target=target_of(lowering))
    if call.epilogue.dequantizes and call.plan(call.problem(op, *arrays[:2])).backend != "native":
        return _with_float_weight(partial(run, op), call, *arrays)
    return run(op, call, *arrays)


def batch_layer(
    fused: Callable[..., Array],
    unfused: Callable[..., Array],
    arrays: Sequence[Array],
    axes: MappedAxes,
) -> tuple[Array, int]:
    """A layer stays whole if only its data is mapped."""
    if axes[0] is None or any(axis is not None for axis in axes[1:]):
        return jax.vmap(unfused, tuple(axes))(*arrays), 0
    x = jnp.moveaxis(arrays[0], axes[0], 0)
    y = fused(lax.collapse(x, 0, 2), *arrays[1:])
    return y.reshape(*x.shape[:2], *y.shape[1:]), 0


def _batch(arrays: Sequence[Array], axes: MappedAxes, *, call: ConvCall) -> tuple[Array, int]:
    return batch_layer(partial(layer, call), partial(_unfused, call), arrays, axes)


def _jvp(call: ConvCall, arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    if call.epilogue.dequantizes:
        moving = {i: arrays[i] for i, tangent in enumerate(tangents) if tangent is not None}

        def plain(moving: dict[int, Array]) -> Array:
            return _with_float_weight(
                layer, call, *(moving.get(i, a) for i, a in enumerate(arrays))
            )

        return jax.jvp(plain, (moving,), ({i: tangents[i] for i in moving},))
    (x, w, *_), (dx, dw, *dextras) = arrays, tangents
    # The activation stays in the kernel if its slope can be read from its result.
    activation = call.epilogue.activation
    is_fused = activation in ("relu", "relu6") and call.dtype == _unrounded(call, x, w).dtype
    before = call.epilogue if is_fused else replace(call.epilogue, activation=None)
    values = layer(_unrounded(call, x, w, before), *arrays)
    terms = [
        layer(_unrounded(call, x, w), a, b)
        for a, b in [(dx, w), (x, dw)]
        if a is not None and b is not None
    ]
    terms += [
        jnp.broadcast_to(per_channel(call.geometry, d), values.shape)
        for d in dextras
        if d is not None
    ]
    y, dy = jax.jvp(call.epilogue.activate, (values,), (reduce(operator.add, terms),))
    return (values if is_fused else y).astype(call.dtype), dy.astype(call.dtype)


_primitive = compat.define_primitive(PREFIX + "layer", layer_type, _lower, _batch)
compat.define_as(_primitive, _jvp, _unfused)
