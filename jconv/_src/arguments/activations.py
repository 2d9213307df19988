"""Check an activation, and keep the caller's own function outside jconv's `jit`."""

from dataclasses import dataclass, field
from functools import partial
from math import ceil, floor, inf
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.core.activations import NAMED, Activation, Clip, Function, LeakyRelu, relu, relu6
from jconv._src.errors import BadTypeError, BadValueError


def is_callers_function(activation: object) -> bool:
    return callable(activation) and not isinstance(activation, Clip | LeakyRelu)


def activate_later(y: Array) -> Array:
    """Stands in for the caller's own function, which runs outside jconv's `jit`.

    Inside, a new lambda would compile anew on every call, and a closure would go stale.
    """
    return y


def read_activation(activation: Activation, dtype: np.dtype) -> Any:
    """Its canonical name, or else its function."""
    if activation is None:
        return None
    function = NAMED.get(activation.lower()) if isinstance(activation, str) else activation
    if not callable(function):
        error = BadValueError if isinstance(activation, str) else BadTypeError
        raise error(
            f"activation={activation!r} is unknown. Use one of {', '.join(map(repr, NAMED))}, "
            "jconv.Clip, jconv.LeakyRelu or a function."
        )
    if jnp.issubdtype(dtype, jnp.integer):
        return _for_integers(function, dtype)
    ordered = function in (relu, relu6) or isinstance(function, Clip | LeakyRelu)
    if ordered and jnp.issubdtype(dtype, jnp.complexfloating):
        raise BadTypeError(
            f"activation={activation!r} compares values, but {dtype} has no order. Pass a function."
        )
    return next((name for name, known in NAMED.items() if known is function), function)


def _for_integers(function: Any, dtype: np.dtype) -> Function:
    """A clamp that never passes through floats."""
    clip = Clip(0, inf) if function is relu else Clip(0, 6) if function is relu6 else function
    if not isinstance(clip, Clip):
        raise BadTypeError(
            "integer sums take only the activations 'relu', 'relu6' and jconv.Clip. For another, "
            "pass a float out_dtype."
        )
    limits = np.iinfo(dtype)
    low, high = (min(max(bound, limits.min), limits.max) for bound in (clip.low, clip.high))
    return partial(jnp.clip, min=dtype.type(ceil(low)), max=dtype.type(floor(high)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AwaitingActivation:
    """Sums with their bias, which still wait for the activation."""

    values: Array
    keep: Array | None  # Where this is False, the result is 0.
    dtype: np.dtype = field(metadata={"static": True})

    def finish(self, activation: Function | None) -> Array:
        y = self.values if activation is None else activation(self.values)
        if self.keep is not None:
            y = jnp.where(self.keep, y, 0)
        return y.astype(self.dtype)
