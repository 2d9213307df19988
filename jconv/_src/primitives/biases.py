"""Repeating a bias over all positions, and the adjoint of that.

XLA's own sum reads large channels-last data three times slower than a kernel does, and JAX would
sum the gradient of a 16-bit bias in 16 bits.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.core.dtypes import FLOATS, accumulation_dtype
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.core.pooling import Pooling, Span
from jconv._src.options import Options
from jconv._src.primitives.linear_op import PREFIX, Call, LinearOp, MappedAxes
from jconv._src.primitives.pooling import PoolCall, pool

POSITIONS_AT_ONCE = 64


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
    shape, dtype = _total_shape(call, array.shape), accumulation_dtype(array.dtype)
    is_channels_last = prod(shape[:-1]) == 1 < shape[-1] and array.dtype == dtype
    if call.target.is_one_cpu and is_channels_last and array.size:
        rows = array.reshape(-1, shape[-1])
        span = Span(len(rows), ceil_div(len(rows), POSITIONS_AT_ONCE), (0, 0), POSITIONS_AT_ONCE)
        sums = PoolCall(
            dtype=dtype,
            name=None,
            target=call.target,
            pooling=Pooling("sum", 0, (span,)),
            options=call.options,
        )
        if sums.plan(sums.problem(rows.shape)).backend == "native":
            return pool(sums, rows).sum(0).reshape(shape)
    axes = [axis for axis, count in enumerate(call.counts) if count != 1]
    return array.astype(dtype).sum(axes, keepdims=True).astype(array.dtype)


repeat.defvjp(lambda call, x: (repeat(call, x), None), lambda call, _, dy: (total(call, dy),))
total.defvjp(lambda call, y: (total(call, y), None), lambda call, _, dx: (repeat(call, dx),))


class _Biases(jaxprs.Builder):
    def __init__(self, options: Options, cotangents: set[Atom], repeats: bool) -> None:
        super().__init__()
        self.options, self.cotangents, self.repeats = options, cotangents, repeats

    def add(self, equation: Equation) -> list[Atom]:
        name, params = equation.primitive.name, equation.params
        types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        if name not in ("reduce_sum", "add", "sub", "broadcast_in_dim") or not all(
            kind.ndim and kind.dtype.name in FLOATS and not kind.sharding.mesh.explicit_axes
            for kind in types
        ):
            return self.keep(equation)
        if name == "reduce_sum" and equation.invars[0] in self.cotangents:
            return self.call(
                partial(summed, axes=params["axes"], options=self.options),
                equation.invars,
                equation,
            )
        if (
            name == "reduce_sum"
            or not self.repeats
            or all(kind.size == types[-1].size for kind in types)
        ):
            return self.keep(equation)

        def explicit(*arrays: Array) -> Array:
            shape = types[-1].shape
            if name == "broadcast_in_dim":
                added = set(range(len(shape))) - set(params["broadcast_dimensions"])
                return repeated(lax.expand_dims(arrays[0], tuple(added)), shape, self.options)
            return getattr(lax, name)(
                *(a if a.shape == shape else repeated(a, shape, self.options) for a in arrays)
            )

        return self.call(explicit, equation.invars, equation)


def with_repeats(jaxpr: Jaxpr, options: Options) -> Jaxpr:
    """For the tangent of a layer, whose transpose will then sum as `total` does."""
    return _Biases(options, set(), repeats=True).rebuilt(jaxpr)


def with_totals(jaxpr: Jaxpr, options: Options) -> Jaxpr:
    """For a backward pass. It takes over the sums of what a weight gradient reads anyway."""
    gradients = [e for e in jaxprs.opened(jaxpr).eqns if e.primitive.name == PREFIX + "weight_grad"]
    cotangents = {
        atom for equation in gradients for atom in equation.invars if not jaxprs.is_literal(atom)
    }
    return _Biases(options, cotangents, repeats=False).rebuilt(jaxpr) if cotangents else jaxpr
