"""Repeating a bias over all positions, and the adjoint of that.

XLA's own sum reads large channels-last data three times slower than a kernel does, and JAX would
sum the gradient of a 16-bit bias in 16 bits.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src.core.dtypes import FLOATS, accumulation_dtype
from jconv._src.core.geometry import Ints
from jconv._src.core.maps import MapProblem
from jconv._src.options import Options
from jconv._src.planning.choice import choose_map
from jconv._src.primitives.linear_op import Call, LinearOp, MappedAxes


@dataclass(frozen=True, kw_only=True)
class RepeatCall(Call):
    counts: Ints  # For each axis. Where it is not 1, the bias has one value.
    options: Options


def repeated(bias: Array, shape: Ints, options: Options) -> Array:
    """`jnp.broadcast_to`, for a bias of the same rank."""
    counts = tuple(n if size == 1 else 1 for n, size in zip(shape, bias.shape, strict=True))
    return repeat(RepeatCall(dtype=bias.dtype, name=None, counts=counts, options=options), bias)


def summed(array: Array, axes: Sequence[int], options: Options) -> Array:
    counts = tuple(n if axis in axes else 1 for axis, n in enumerate(array.shape))
    call = RepeatCall(dtype=array.dtype, name=None, counts=counts, options=options)
    return lax.squeeze(total(call, array), axes)


def _repeated_shape(call: RepeatCall, shape: Ints) -> Ints:
    return tuple(map(operator.mul, shape, call.counts))


def _total_shape(call: RepeatCall, shape: Ints) -> Ints:
    return tuple(size if count == 1 else 1 for size, count in zip(shape, call.counts, strict=True))


def _vmapped(
    name: str, call: RepeatCall, arrays: Sequence[Array], axes: MappedAxes
) -> tuple[Array, int]:
    assert axes[0] is not None
    op = repeat if name == "repeat" else total
    return op(replace(call, counts=(1, *call.counts)), jnp.moveaxis(arrays[0], axes[0], 0)), 0


@partial(LinearOp, result_shape=_repeated_shape, vmapped=partial(_vmapped, "repeat"), linear=[True])
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def repeat(call: RepeatCall, bias: Array) -> Array:
    return jnp.broadcast_to(bias, _repeated_shape(call, bias.shape))


@partial(LinearOp, result_shape=_total_shape, vmapped=partial(_vmapped, "total"), linear=[True])
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def total(call: RepeatCall, array: Array) -> Array:
    axes = tuple(axis for axis, count in enumerate(call.counts) if count != 1)
    shape = _total_shape(call, array.shape)
    if axes and call.target.is_one_cpu and array.size and array.dtype.name in FLOATS:
        p = MapProblem.summing(array.shape, array.dtype, axes)
        if plan := choose_map(p, call.target, call.options):
            return plan.recipe([jax.ShapeDtypeStruct(shape, array.dtype)], array)[0]
    return array.sum(axes, accumulation_dtype(array.dtype), keepdims=True).astype(array.dtype)


repeat.defvjp(lambda call, x: (repeat(call, x), None), lambda call, _, dy: (total(call, dy),))
total.defvjp(lambda call, y: (total(call, y), None), lambda call, _, dx: (repeat(call, dx),))
