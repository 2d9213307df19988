"""The activations that jconv knows by name or by value."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src.errors import BadTypeError, BadValueError


def _number(owner: str, name: str, value: float) -> float:
    try:
        return float(value) + 0.0  # -0.0 has the same key in a cache.
    except (TypeError, ValueError):
        raise BadTypeError(
            f"jconv.{owner}: {name} must be a plain number, not {value!r}. For a traced or learned "
            "value, pass a function as the activation."
        ) from None


@dataclass(frozen=True)
class Clip:
    """The activation min(max(y, low), high).

    >>> import jconv, jax.numpy as jnp
    >>> jconv.Clip(0, 1)(jnp.array([-1.0, 0.5, 2.0])).tolist()
    [0.0, 0.5, 1.0]

    Attributes:
        low: The least result; may be -inf.
        high: The greatest result; may be inf.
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
        y = jnp.where(y < self.low, self.low, jnp.where(y > self.high, self.high, y))
        is_real = jnp.issubdtype(y.dtype, jnp.floating)
        return jnp.where(y == 0, jnp.abs(y), y) if self.low == 0 and is_real else y  # Not -0.0.


@dataclass(frozen=True)
class LeakyRelu:
    """The activation y if y > 0, else alpha*y.

    >>> import jconv, jax.numpy as jnp
    >>> jconv.LeakyRelu(0.25)(jnp.array([-4.0, 4.0])).tolist()
    [-1.0, 4.0]

    Attributes:
        alpha: The slope below zero.
    """

    alpha: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", _number("LeakyRelu", "alpha", self.alpha))
        if not math.isfinite(self.alpha):
            raise BadValueError(f"jconv.LeakyRelu: alpha must be finite, not {self.alpha}.")

    def __call__(self, y: Array) -> Array:
        return jnp.where(y > 0, y, self.alpha * y)


def maximum(a: Array, b: Array) -> Array:
    """A NaN wins. XLA's own maximum drops it where that is part of a reduction on a CPU."""
    return lax.select(lax.bitwise_or(lax.ge(a, b), lax.ne(a, a)), a, b)


def greater(a: Array, b: Array) -> Array:
    """As `lax.max`, for which 0.0 is greater than -0.0."""
    return lax.select(lax.eq(a, b), lax.max(a, b), maximum(a, b))


def relu(y: Array) -> Array:
    """By a comparison, for the same reason."""
    return jnp.where(y <= 0, 0, y)


def relu6(y: Array) -> Array:
    return jnp.where(y >= 6, 6, relu(y))


Function = Callable[[Array], Array]
Activation = str | Function | None

NAMED: dict[str, Function] = {
    "relu": relu,
    "relu6": relu6,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def as_function(activation: Activation) -> Function | None:
    return NAMED[activation] if isinstance(activation, str) else activation
