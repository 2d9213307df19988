"""One of jconv's own layers with its bias and activation, as one primitive that a kernel can run.

So it is one call even in a program that the compiler never sees.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src import compat
from jconv._src.compat.primitives import Lowering, define_as, define_primitive
from jconv._src.core.activations import as_function
from jconv._src.core.formula import IDENTITY, Formula
from jconv._src.core.layouts import along_weight, axes_of, per_channel, split_axis
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import OPS, ConvCall, run
from jconv._src.primitives.linear_op import PREFIX, MappedAxes, result_type
from jconv._src.primitives.sums import repeated

LAYER = PREFIX + "layer"


def layer(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    """Any bias, and then an 8-bit weight's zero point and scale, come in the dtype of the sums."""
    if not (call.epilogue or call.dequantizes):
        return OPS[call.forward_op](call, x, w)
    return _primitive.bind(*compat.vary_alike((x, w, *extras)), call=call)


def _with_float_weight(
    op: Callable[..., Array], call: ConvCall, x: Array, w: Array, *extras: Array
) -> Array:
    (*bias, zero_point, scale), g, order = extras, call.geometry, call.weight_order
    spread = partial(
        along_weight, order=order, ndim=w.ndim, groups=g.groups, made="OI"[call.transposed]
    )
    steps = split_axis(w, axes_of(order, w.ndim)["O"][0], g.groups).astype(scale.dtype)
    w = ((steps - spread(zero_point)) * spread(scale)).reshape(w.shape)
    return op(replace(call, dequantizes=False), x, w, *bias)


def _bare(call: ConvCall, x: Array, w: Array) -> ConvCall:
    """The call that makes the unrounded sums."""
    return replace(call, dtype=call.problem(call.forward_op, x, w).sum_dtype, epilogue=IDENTITY)


def _unfused(call: ConvCall, x: Array, w: Array, *extras: Array) -> Array:
    if call.dequantizes:
        return _with_float_weight(_unfused, call, x, w, *extras)
    (y,) = call.epilogue.evaluate(layer(_bare(call, x, w), x, w), *extras)
    return y.astype(call.dtype)


def layer_type(*types: Any, call: ConvCall) -> Any:
    shape = call.problem(call.forward_op, *types[:2]).shapes[2]
    return result_type(types[0], shape, call.dtype)


def _lower(lowering: Lowering, call: ConvCall, *arrays: Array) -> Array:
    op, call = call.forward_op, replace(call, target=target_of(lowering))
    if call.dequantizes and call.plan(call.problem(op, *arrays[:2])).backend != "native":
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
    return batch_layer(partial(layer, call), partial(_unfused, call), arrays, axes)


def _jvp(call: ConvCall, arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    if call.dequantizes:
        moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

        def of_moving(moved: dict[int, Array]) -> Array:
            return _with_float_weight(
                layer, call, *(moved.get(*pair) for pair in enumerate(arrays))
            )

        return jax.jvp(of_moving, ({i: arrays[i] for i in moving},), (moving,))
    (x, w, *bias), (dx, dw, *dbias), g = arrays, tangents, call.geometry
    bare, shape = _bare(call, x, w), call.problem(call.forward_op, x, w).shapes[2]
    parts = [layer(bare, a, b) for a, b in [(dx, w), (x, dw)] if a is not None and b is not None]
    parts += [repeated(per_channel(g, t), shape, call.options) for t in dbias if t is not None]
    tangent, last = reduce(jnp.add, parts), call.epilogue.terms[-1].op
    if last == "add":
        return layer(call, *arrays), tangent.astype(call.dtype)
    activation: Any = as_function(last)
    if last in ("relu", "relu6") and call.dtype == bare.dtype:  # The result shows the slope.
        y = layer(call, *arrays)
        return y, jax.jvp(activation, (y,), (tangent,))[1]
    biased = layer(replace(bare, epilogue=Formula.of(g.channel_axis if bias else None)), *arrays)
    return jax.jvp(lambda z: activation(z).astype(call.dtype), (biased,), (tangent,))


_primitive = define_primitive(LAYER, layer_type, _lower, _batch)
define_as(_primitive, _jvp, _unfused)
