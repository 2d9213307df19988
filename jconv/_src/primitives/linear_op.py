"""Tell JAX that a `jax.custom_vjp` function is linear in each of its arrays.

`custom_vjp` states an op's adjoint, but alone it forbids `jax.jvp` and `jax.linear_transpose`, and
under `vmap` it builds one weight gradient per example. As a primitive, the op is its own
derivative, its `custom_vjp` rule is its transpose, and its body runs once the target is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src import compat
from jconv._src.compat.primitives import Curved, Lowering, define_linear, define_primitive
from jconv._src.core.geometry import Ints
from jconv._src.core.target import UNKNOWN_TARGET, Target
from jconv._src.errors import check_size
from jconv._src.planning.targets import target_of

MappedAxes = Sequence[int | None]
PREFIX = "jconv_"


@dataclass(frozen=True, kw_only=True)
class Call:
    """The static arguments of a linear op."""

    dtype: np.dtype  # Of the result.
    name: str | None  # The public op, for `explain`; None for a mere step of one.
    target: Target = UNKNOWN_TARGET  # Filled in when the op is lowered.


def result_type(like: Any, shape: Ints, dtype: np.dtype) -> Any:
    """Public ops hand explicit mesh axes to the compiler, so no sharding is left to infer."""
    check_size(shape)
    return compat.unsharded_type(like, shape, dtype)


class LinearOp:
    """Wraps `rule(call, *arrays)`, a `custom_vjp` function whose `call` is not differentiated."""

    def __init__(
        self,
        rule: jax.custom_vjp,
        result_shape: Callable[..., Ints],
        vmapped: Callable[[Any, Sequence[Array], MappedAxes], tuple[Array, int]],
        *,
        linear: Sequence[bool],
        curved: Curved | None = None,
    ) -> None:
        self.defvjp = rule.defvjp
        self._rule, self._result_shape, self._vmapped = rule, result_shape, vmapped
        self._primitive = define_primitive(
            PREFIX + rule.fun.__name__, self._result_type, self._lower, self._batch
        )
        define_linear(self._primitive, linear, self, rule, curved)

    def __call__(self, call: Call, *arrays: Array) -> Array:
        return self._primitive.bind(*compat.vary_alike(arrays), call=call)

    def _result_type(self, *types: Any, call: Call) -> Any:
        shape = self._result_shape(call, *(operand.shape for operand in types))
        return result_type(types[0], shape, call.dtype)

    def _lower(self, lowering: Lowering, call: Call, *arrays: Array) -> Array:
        return self._rule.fun(replace(call, target=target_of(lowering)), *arrays)

    def _batch(self, arrays: Sequence[Array], axes: MappedAxes, *, call: Call) -> tuple[Array, int]:
        pairs = list(zip(arrays, axes, strict=True))
        if any(axis is not None and array.shape[axis] == 0 for array, axis in pairs):
            shapes = [tuple(n for i, n in enumerate(a.shape) if i != axis) for a, axis in pairs]
            return jnp.zeros((0, *self._result_shape(call, *shapes)), call.dtype), 0
        return self._vmapped(call, arrays, axes)
