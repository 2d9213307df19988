"""Name the parts of a formula, for `explain`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.core.activations import NAMED
from jconv._src.core.formula import CONSTANT, OPERAND, Formula, Term

_PER_CHANNEL: dict[Any, str] = {"add": "bias", "sub": "shift", "mul": "scale", "div": "scale"}
_PER_CELL: dict[Any, str] = {"add": "residual"}


def part_names(formula: Formula) -> Iterator[str]:
    terms = dict(enumerate(formula.terms, 1))
    reads = (number for number, term in terms.items() if term.op == OPERAND)
    roles = {
        number: _PER_CELL if len(operand.axes) > 1 else _PER_CHANNEL
        for number, operand in zip(reads, formula.operands, strict=True)
    }

    def role(number: int) -> str | None:
        op, inputs, _ = terms[number]
        return next(filter(None, (roles[n].get(op) for n in inputs if n in roles)), None)

    for name, run in itertools.groupby((n for n, term in terms.items() if term.inputs), role):
        numbers = list(run)
        ops = dict.fromkeys(str(terms[number].op) for number in numbers)
        spelling = "mask" if "select_n" in ops else ", ".join(ops)
        yield name or _activation(terms, numbers) or spelling


def _activation(terms: dict[int, Term], numbers: list[int]) -> str | None:
    """An activation has many spellings, so it is known by its values."""
    sources = {n for number in numbers for n in terms[number].inputs} - set(numbers)
    constants = [n for n in sorted(sources) if n and terms[n].op == CONSTANT]
    if len(sources) - len(constants) != 1:
        return None
    places = {old: new for new, old in enumerate([*constants, *numbers], 1)}
    part = [
        terms[n]._replace(inputs=tuple(places.get(i, 0) for i in terms[n].inputs)) for n in places
    ]
    with jax.ensure_compile_time_eval():
        x = jnp.linspace(-8, 8, 33)
        (y,) = Formula(tuple(part)).evaluate(x)
        known: dict[str, Any] = {
            **NAMED,
            "gelu": jax.nn.gelu,
            "hard_swish": jax.nn.hard_swish,
            "hard_sigmoid": jax.nn.hard_sigmoid,
            "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=y[0] / x[0]),
        }
        return next((name for name, f in known.items() if np.allclose(y, f(x), atol=2e-3)), None)
