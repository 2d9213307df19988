"""A formula's operations, on vectors. A NaN stays a NaN in each."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from jconv._src.backends.native.codegen import functions
from jconv._src.backends.native.codegen.ir import Value
from jconv._src.backends.native.codegen.vectors import rounded
from jconv._src.core.formula import FUNCTIONS


def on_vectors(op: Any, *values: Value) -> Value:
    """For a term of a `spelled` formula."""
    return _OPERATIONS[op](*values)


def _extreme(is_max: bool, a: Value, b: Value) -> Value:
    """As lax has it, -0.0 is less than 0.0."""
    f, (y, other) = a.f, (b, a) if a.is_literal else (a, b)
    choose = f.maximum if is_max else f.minimum
    if other.is_literal:
        if (other.name == f.literal(y.type, 0.0).name) != is_max:
            return choose(other, y)  # `y` wins a tie, and as a NaN.
        return f.where(y <= other if is_max else y >= other, other, y)
    bits = [value.view(f"i{y.type.bits}") for value in (y, other)]
    tie = (operator.and_ if is_max else operator.or_)(*bits).view(y.type.element)
    return f.where(y.equals(other), tie, f.where(y.equals(y), choose(y, other), y))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "gt", "ge", "lt", "le")
    },
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "at_least": lambda y, bound: y.f.maximum(bound, y),
    "at_most": lambda y, bound: y.f.minimum(bound, y),
    "select_n": lambda which, *cases: which.f.where(which, *cases[::-1]),
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "eq": Value.equals,
    "abs": lambda y: y.apply("fabs"),
    "ne": lambda a, b: ~a.equals(b),
    "and_bits": lambda a, b: (a.view("i32") & b.view("i32")).view("float"),
    "not": operator.invert,
    "sqrt": lambda y: y.apply("sqrt"),
    "rsqrt": lambda y: 1 / y.apply("sqrt"),
    **{name: partial(rounded, name) for name in ("bfloat16", "float16")},
    **{name: getattr(functions, name) for name in FUNCTIONS},
    "sigmoid": functions.logistic,
    "silu": lambda y: y * functions.logistic(y),
}
