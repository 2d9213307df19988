"""What follows a float convolution's sums: bias, activation, and one rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._errors import BadTypeError, BadValueError


def _number(owner: str, name: str, value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise BadTypeError(
            f"jconv.{owner}: {name} must be a plain number, not {value!r}. For a traced or learned "
            "value, pass a function as the activation."
        ) from None


@dataclass(frozen=True)
class Clip:
    """The activation min(max(y, low), high).

    >>> Clip(0, 1)(jnp.array([-1.0, 0.5, 2.0])).tolist()
    [0.0, 0.5, 1.0]
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", _number("Clip", "low", self.low))
        object.__setattr__(self, "high", _number("Clip", "high", self.high))
        if not self.low <= self.high:
            raise BadValueError(f"jconv.Clip: low={self.low} must not exceed high={self.high}.")

    def __call__(self, y: Array) -> Array:
        # The gradient at a bound is 1, as in torch.clamp; jnp.clip's would be 1/2.
        return jnp.where(y < self.low, self.low, jnp.where(y > self.high, self.high, y))


@dataclass(frozen=True)
class LeakyRelu:
    """The activation y if y > 0, else alpha*y.

    >>> LeakyRelu(0.25)(jnp.array([-4.0, 4.0])).tolist()
    [-1.0, 4.0]
    """

    alpha: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", _number("LeakyRelu", "alpha", self.alpha))
        if not math.isfinite(self.alpha):
            raise BadValueError(f"jconv.LeakyRelu: alpha must be finite, not {self.alpha}.")

    def __call__(self, y: Array) -> Array:
        return jnp.where(y > 0, y, self.alpha * y)


Function = Callable[[Array], Array]
Activation = str | Function | None

NAMED: dict[str, Function] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def is_callers_function(activation: object) -> bool:
    return callable(activation) and not isinstance(activation, Clip | LeakyRelu)


def deferred(y: Array) -> Array:
    """Stands in for the caller's own function, which runs outside jconv's `jit`.

    Inside, a new lambda would compile anew on every call, and a closure would go stale.
    """
    return y


def read_activation(activation: Activation, dtype: np.dtype) -> Function | None:
    if activation is None:
        return None
    function = NAMED.get(activation.lower()) if isinstance(activation, str) else activation
    if not callable(function):
        error = BadValueError if isinstance(activation, str) else BadTypeError
        raise error(
            f"activation={activation!r} is unknown. Use one of {', '.join(map(repr, NAMED))}, "
            "jconv.Clip, jconv.LeakyRelu or a function."
        )
    ordered = function in (jax.nn.relu, jax.nn.relu6) or isinstance(function, Clip | LeakyRelu)
    if ordered and jnp.issubdtype(dtype, jnp.complexfloating):
        raise BadTypeError(
            f"activation={activation!r} compares values, but {dtype} has no order. Pass a function."
        )
    return function


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrounded:
    """Sums with their bias, which still wait for the activation."""

    values: Array
    keep: Array | None  # Where this is False, the result is 0.
    dtype: np.dtype = field(metadata={"static": True})

    def finish(self, activation: Function | None) -> Array:
        y = self.values if activation is None else activation(self.values)
        if self.keep is not None:
            y = jnp.where(self.keep, y, 0)
        return y.astype(self.dtype)
