"""Spell a formula for a kernel. Its numbers become data, so that one kernel serves all values."""

from typing import Any

import numpy as np

from jconv._src.core.activations import Clip, LeakyRelu
from jconv._src.core.formula import CONSTANT, NUMBER, OPERAND, Formula, Term
from jconv._src.core.geometry import Ints

_CLIPS = {"relu": Clip(0, float("inf")), "relu6": Clip(0, 6)}
_WITH_A_NUMBER = {"max": "at_least", "min": "at_most"}


def spelled(formula: Formula, dtype: np.dtype) -> tuple[Formula, Ints]:
    """The formula with only zeros for constants, and the bits of the other numbers."""
    terms: list[Term] = []
    numbers: list[float] = []

    def term(op: str, *inputs: int, constant: str = "") -> int:
        terms.append(Term(op, inputs, constant))
        return len(terms)

    def constant(value: float) -> int:
        if value == 0:
            return term(CONSTANT, constant=float(value).hex())
        numbers.append(value)
        return term(NUMBER)

    def operate(op: Any, y: int, *others: int) -> int:
        match _CLIPS.get(op, op):
            case Clip(low, high):
                y = operate("max", y, constant(low))
                return y if op == "relu" else operate("min", y, constant(high))
            case LeakyRelu(alpha):
                scaled = term("mul", y, constant(alpha))
                return term("select_n", term("gt", y, constant(0)), scaled, y)
            case "max" | "min":  # A number is neither a NaN nor a zero, which spares the checks.
                for value, bound in [(y, *others), (*others, y)]:
                    if bound and terms[bound - 1].op == NUMBER:
                        return term(_WITH_A_NUMBER[op], value, bound)
        return term(op, y, *others)

    operands = [term(OPERAND) for _ in formula.operands]
    values = formula.run(0, operands, constant, operate)
    results = tuple(
        result._replace(value=-1 if value == len(terms) else value)
        for result, value in zip(formula.results, values, strict=True)
    )
    with np.errstate(over="ignore"):
        bits = np.array(numbers, dtype).view(f"i{dtype.itemsize}")
    return Formula(tuple(terms), formula.operands, results), tuple(bits.tolist())
