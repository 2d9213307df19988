"""Which nodes are elementwise, and how each is spelled in a formula's terms."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from jax import lax

from jconv._src.compat import marks
from jconv._src.compat.jaxprs import Equation
from jconv._src.core.formula import COMPARISONS, CONSTANT, LOGIC, OPERATIONS
from jconv._src.core.geometry import Ints

MAX_POWER = 4
MASKS = (*COMPARISONS, *LOGIC)
_BOOLEAN_INPUTS = {
    "and": [True] * 2,
    "or": [True] * 2,
    "not": [True],
    "select_n": [True, False, False],
}

AddTerm = Callable[..., int]  # From an op and its inputs' numbers to the new value's.
Spelling = Callable[..., int]  # From an AddTerm and the numbers of a node's inputs to its result's.


def _is_mask(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == "bool"


def _number(term: AddTerm, value: float) -> int:
    return term(CONSTANT, constant=float(value).hex())


def _power(exponent: int, term: AddTerm, base: int) -> int:
    product = reduce(partial(term, "mul"), [base] * abs(exponent))
    return product if exponent > 0 else term("div", _number(term, 1), product)


def _polynomial(term: AddTerm, x: int, *rising: int) -> int:
    return reduce(lambda total, lower: term("add", term("mul", total, x), lower), reversed(rising))


def _one_minus_square(term: AddTerm, x: int) -> int:
    return term("mul", term("add", _number(term, 1), x), term("sub", _number(term, 1), x))


def _sign(term: AddTerm, x: int) -> int:
    for comparison, value in [("gt", 1), ("lt", -1)]:
        x = term("select_n", term(comparison, x, _number(term, 0)), x, _number(term, value))
    return x


_COMPOSED: dict[str, Spelling] = {
    "clamp": lambda term, low, y, high: term("min", term("max", y, low), high),
    "polynomial": _polynomial,
    "one_minus_square": _one_minus_square,
    "sign": _sign,
}


def spelling(node: Equation) -> Spelling | None:
    """None for a node that no formula can hold. Its reader sees to the dtypes of real values."""
    name = "add" if node.primitive.name == "add_any" else node.primitive.name
    if len(node.outvars) != 1 or marks.is_annotated(node):
        return None
    if isinstance(node.params.get("accuracy"), lax.Tolerance):
        return None
    kinds = [_is_mask(atom.aval) for atom in node.invars]
    if name == "convert_element_type" and kinds[0] and not _is_mask(node.outvars[0].aval):
        return lambda term, mask: term("select_n", mask, _number(term, 0), _number(term, 1))
    if kinds != _BOOLEAN_INPUTS.get(name, [False] * len(kinds)):
        return None
    if name in _COMPOSED:
        return _COMPOSED[name]
    if name == "square" or (name == "integer_pow" and 0 < abs(node.params["y"]) <= MAX_POWER):
        return partial(_power, node.params.get("y", 2))
    return (lambda term, *inputs: term(name, *inputs)) if name in OPERATIONS else None


def placed_sizes(node: Equation) -> Ints | None:
    """The shape of a broadcast's operand on the result's axes, unless it is transposed too."""
    pairs = zip(node.params["broadcast_dimensions"], node.invars[0].aval.shape, strict=True)
    sizes = {axis: size for axis, size in pairs if size != 1}
    if list(sizes) != sorted(sizes):
        return None
    return tuple(sizes.get(axis, 1) for axis in range(node.outvars[0].aval.ndim))


def keeps_order(node: Equation) -> bool:
    if node.primitive.name == "broadcast_in_dim":
        return placed_sizes(node) is not None
    return node.primitive.name != "reshape" or node.params["dimensions"] is None
