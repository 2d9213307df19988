"""Write some of a graph's elementwise work as the problem of one map."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom
from jconv._src.core.formula import CONSTANT, OPERAND, Formula, Operand, Result, Term
from jconv._src.core.maps import MapProblem
from jconv._src.graph.elementwise import Elementwise, Small
from jconv._src.graph.spans import axes_of


class MapFormula:
    def __init__(self, e: Elementwise, computed: set[Atom], results: Sequence[Atom]) -> None:
        strides = e.strides(computed)
        assert strides is not None
        self._e, self._strides = e, strides
        self._terms: list[Term] = []
        self._operands: list[Operand] = []
        self._numbers: dict[Any, int] = {}  # Of the values so far.
        self.inputs: list[Atom] = []  # One for each operand.
        for atom in e.ordered(computed):
            work = e.work[atom]
            value = work.spell(self._term, *map(self._read, work.reads))
            is_rounded = self._must_round(atom, atom in results)
            self._numbers[atom] = self._term(atom.aval.dtype.name, value) if is_rounded else value
        made = tuple(map(self._result, results))
        is_wide = any(atom.aval.dtype == "float64" for atom in (*self.inputs, *computed))
        self.problem = MapProblem(
            tuple(a // b for a, b in pairwise(strides)),
            Formula(tuple(self._terms), tuple(self._operands), made),
            np.dtype("float64" if is_wide else "float32"),
        )

    def _term(self, op: str, *inputs: int, constant: str = "") -> int:
        self._terms.append(Term(op, inputs, constant))
        return len(self._terms)

    def _read(self, source: Atom | Small | float) -> int:
        if isinstance(source, float):
            return self._term(CONSTANT, constant=source.hex())
        key: Any = source
        atom, spans = (
            source if isinstance(source, Small) else Small(source, ((1, self._strides[0]),))
        )
        if isinstance(source, Small):
            key = id(atom) if jaxprs.is_literal(atom) else self._e.origin(atom), spans
        if key not in self._numbers:
            self._operands.append(Operand(axes_of(spans, self._strides), atom.aval.dtype.name))
            self.inputs.append(atom)
            self._numbers[key] = self._term(OPERAND)
        return self._numbers[key]

    def _must_round(self, atom: Atom, is_stored: bool) -> bool:
        """Several readers must see one value, since JAX's derivative of a maximum compares them."""
        e, work = self._e, self._e.work[atom]
        if atom.aval.dtype.itemsize != 2 or work.kept is not None:
            return False
        is_asked = work.node.primitive.name == "convert_element_type" and not is_stored
        return is_asked or e.readers[atom] > 1 or atom in e.compared

    def _result(self, atom: Atom) -> Result:
        kept, axes = self._e.work[atom].kept, range(len(self._strides) - 1)
        summed = () if kept is None else (a for a in axes if a not in axes_of(kept, self._strides))
        return Result(self._numbers[atom], tuple(summed), atom.aval.dtype.name)
