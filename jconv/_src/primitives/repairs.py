"""Replace a result that is not finite, while JAX still sees a linear function of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src import compat
from jconv._src.compat.primitives import Lowering, define_as, define_primitive
from jconv._src.primitives.linear_op import PREFIX, MappedAxes

Repair = Callable[..., Array]


def repaired(result: Array, remake: Callable[..., Array], *operands: Array) -> Array:
    """`result`, or `remake(*operands)` if it holds an inf or a NaN. Derivatives are its own."""

    def repair(result: Array, *operands: Array) -> Array:
        # Unlike a branch, a loop that does not run leaves the result where it is.
        return lax.while_loop(
            lambda state: state[0],
            lambda _: (jnp.array(False), remake(*operands)),
            (~jnp.isfinite(result).all(), result),
        )[1]

    return _bind(repair, result, *operands)


def _bind(repair: Repair, *arrays: Array) -> Array:
    return _primitive.bind(*compat.vary_alike(arrays), call=repair)


def _lower(lowering: Lowering, repair: Repair, *arrays: Array) -> Array:
    return repair(*arrays)


def _batch(arrays: Sequence[Array], axes: MappedAxes, *, call: Repair) -> tuple[Array, int]:
    result, *operands = arrays
    count = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    result = (
        lax.broadcast(result, (count,)) if axes[0] is None else jnp.moveaxis(result, axes[0], 0)
    )
    return _bind(jax.vmap(call, (0, *axes[1:])), result, *operands), 0


def _jvp(call: Repair, arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _bind(call, *arrays)
    return result, jnp.zeros_like(result) if tangents[0] is None else tangents[0]


_primitive = define_primitive(PREFIX + "repair", lambda result, *_, call: result, _lower, _batch)
define_as(_primitive, _jvp, lambda call, result, *_: result)
