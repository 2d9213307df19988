"""Elementwise work and the sums that follow it, as data that XLA and a kernel can both run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jconv._src.core import rates
from jconv._src.core.activations import NAMED, Clip, LeakyRelu, greater
from jconv._src.core.geometry import Ints

T = TypeVar("T")

COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
LOGIC = ("and", "or", "not")
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "logistic", "erf", "erfc")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "rsqrt", "select_n")
OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in (*_ARITHMETIC, *COMPARISONS, *FUNCTIONS)},
    **{name: getattr(lax, f"bitwise_{name}") for name in LOGIC},
    "max": greater,
    "min": lambda a, b: -greater(-a, -b),
    # These two round, and keep the dtype.
    "bfloat16": lambda y: y.astype("bfloat16").astype(y.dtype),
    "float16": lambda y: y.astype("float16").astype(y.dtype),
}
CONSTANT, OPERAND, NUMBER = "constant", "operand", "number"


class Term(NamedTuple):
    """Makes one value from earlier ones. Value 0 is the formula's input, and term n is value n + 1.

    Its `op` is an activation, one of OPERATIONS, a CONSTANT, or a read of the next OPERAND. In
    a kernel it may also be a read of the next NUMBER.
    """

    op: str | Clip | LeakyRelu
    inputs: Ints = ()
    constant: str = ""  # In hexadecimal, so that 0.0 and -0.0 differ.


class Operand(NamedTuple):
    """An array that a formula reads beside its input. It repeats along the axes that it lacks."""

    axes: Ints  # For each of its own axes, the input's axis that it runs along.
    dtype: str = ""  # If it is not the input's.


class Result(NamedTuple):
    value: int = -1
    summed: Ints = ()  # The axes over which it is summed.
    dtype: str = ""  # In a map.


@dataclass(frozen=True)
class Formula:
    """All of its values have the shape and the dtype of its input, or are boolean."""

    terms: tuple[Term, ...] = ()
    operands: tuple[Operand, ...] = ()
    results: tuple[Result, ...] = (Result(),)

    @classmethod
    def of(cls, bias_axis: int | None, activation: Any = None) -> "Formula":
        """A layer's bias, if it has an axis, and then its activation."""
        operands = () if bias_axis is None else (Operand((bias_axis,)),)
        terms = (Term(OPERAND), Term("add", (0, 1))) * len(operands)
        return cls(terms + (Term(activation, (len(terms),)),) * bool(activation), operands)

    def __bool__(self) -> bool:
        return self != IDENTITY

    @property
    def cycles(self) -> float:
        """For each vector."""
        return sum(cycles_of(term.op) for term in self.terms if term.inputs)

    def run(
        self,
        first: T,
        operands: Sequence[T],
        constant: Callable[[float], T],
        operate: Callable[..., T],
        numbers: Iterable[T] = (),
    ) -> list[T]:
        """The value of each result before its sum, on values of any kind."""
        values, unread = [first], {OPERAND: iter(operands), NUMBER: iter(numbers)}
        for op, inputs, digits in self.terms:
            if inputs:
                values.append(operate(op, *(values[number] for number in inputs)))
            elif op == CONSTANT:
                values.append(constant(float.fromhex(digits)))
            else:
                values.append(next(unread[str(op)]))
        return [values[result.value] for result in self.results]

    def evaluate(self, first: Array, *arrays: Array) -> list[Array]:
        """The results of an epilogue, in JAX's own operations."""

        def aligned(operand: Operand, array: Array) -> Array:
            sizes = dict(zip(operand.axes, array.shape, strict=True))
            shape = [sizes.get(axis, 1) for axis in range(first.ndim)]
            return lax.broadcast_in_dim(array.astype(first.dtype), shape, operand.axes)

        operands = [aligned(*pair) for pair in zip(self.operands, arrays, strict=True)]
        return self.run(first, operands, partial(lax.full_like, first), _operate)


def cycles_of(op: Any) -> float:
    return rates.SLOW_OPERATION_CYCLES.get(op, 1 / rates.FMA_PER_CYCLE)


def _operate(op: Any, *values: Array) -> Array:
    operands = jnp.broadcast_arrays(*values) if op in ("select_n", "max", "min") else values
    return (OPERATIONS.get(op) or NAMED.get(op, op))(*operands)


IDENTITY = Formula()
