"""Find the values that are constants, and make a value only once."""

from collections.abc import Sequence
from math import isnan
from typing import Any

import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.formula import OPERATIONS
from jconv._src.graph.graph import Graph
from jconv._src.primitives.linear_op import PREFIX

# These change no value but by rounding, and only a reshape or a broadcast can change their order.
MOVES = ("reshape", "squeeze", "broadcast_in_dim", "copy", "convert_element_type")
PURE = {*MOVES, *OPERATIONS, "transpose", "rev", "pad", "slice", "concatenate"}
PURE |= {"square", "integer_pow", "add_any", "reduce_sum", "reduce_max", "round", "clamp"}


def constant_of(graph: Graph, atom: Atom) -> float | None:
    """The number that fills an array, if the program states it."""
    if atom.aval.dtype == bool:
        return None
    if jaxprs.is_literal(atom):
        value = atom.val
    elif (source := graph.producer(atom)) and source.primitive.name in (*MOVES, "pvary"):
        value = constant_of(graph, source.invars[0])
        if atom.aval.dtype.name not in FLOATS and atom.aval.dtype != source.invars[0].aval.dtype:
            return None
    else:
        return None
    if value is None or np.size(value) != 1 or atom.aval.dtype.kind == "c":
        return None
    with np.errstate(over="ignore"):
        number = float(np.asarray(value).astype(atom.aval.dtype).item())
    return None if isnan(number) else number


def unmoved(graph: Graph, atom: Atom) -> Atom:
    """The value of which this one is only a reshape or a conversion."""
    source = graph.producer(atom)
    is_move = source and source.primitive.name in MOVES
    return unmoved(graph, source.invars[0]) if source and is_move else atom


def fold(graph: Graph) -> Graph:
    """XLA would merge two equal convolutions, but not once each is fused with what follows it."""
    seen: dict[Any, Sequence[Atom]] = {}

    def rule(folded: Graph, node: Equation) -> Sequence[Atom]:
        name = node.primitive.name
        if name not in PURE and not name.startswith(PREFIX):
            return folded.add(node)
        key = name, node.ctx, tuple(map(_identity, node.invars)), tuple(node.params.items())
        if key not in seen:
            seen[key] = folded.add(node)
        return seen[key]

    return graph.rewritten(rule)


def _identity(atom: Atom) -> Any:
    if not jaxprs.is_literal(atom):
        return atom
    is_number = not atom.aval.shape and isinstance(atom.aval.dtype, np.dtype)
    return atom.aval, np.asarray(atom.val).tobytes() if is_number else id(atom.val)
