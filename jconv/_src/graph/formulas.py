"""Read the elementwise nodes that follow a kernel as a Formula."""

from collections.abc import Iterator
from math import inf, prod

import numpy as np

from jconv._src.backends.native.runtime.threads import MAX_EXTRAS
from jconv._src.compat import jaxprs, marks
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.formula import CONSTANT, OPERAND, Formula, Operand, Term
from jconv._src.core.geometry import Ints
from jconv._src.graph.fold import MOVES, constant_of
from jconv._src.graph.graph import Graph
from jconv._src.graph.terms import MASKS, keeps_order, placed_sizes, spelling

MAX_TERMS = 64


class UnfusableError(Exception):
    pass


class FormulaReader:
    """Grows a formula by one node at a time.

    Each value holds the cells of the kernel's result in their order, in any shape.
    """

    def __init__(
        self, graph: Graph, head: Equation, formula: Formula, channel_axis: int, dtype: np.dtype
    ) -> None:
        """`formula` is what the head has fused already, and `dtype` is that of its sums."""
        (result,) = head.outvars
        self.graph, self.dtype = graph, dtype
        self.shape, self.channel_axis = result.aval.shape, channel_axis
        self.terms, self.operands = list(formula.terms), list(formula.operands)
        self.atoms: list[Atom] = head.invars[
            len(head.invars) - len(self.operands) :
        ]  # One for each operand.
        self.numbers = {result: len(self.terms)}  # Of the values that depend on the sums.
        self.is_rounded = False  # A kernel rounds as it stores, so no term can follow.

    def take(self, node: Equation) -> None:
        if len(node.outvars) != 1 or marks.is_annotated(node):
            raise UnfusableError
        self.numbers[node.outvars[0]] = self._operate(node)
        if len(self.terms) > MAX_TERMS or len(self.operands) > MAX_EXTRAS:
            raise UnfusableError

    def _term(self, op: str, *inputs: int, constant: str = "") -> int:
        if self.is_rounded:
            raise UnfusableError
        self.terms.append(Term(op, inputs, constant))
        return len(self.terms)

    def _holds(self, dtype: np.dtype) -> bool:
        return dtype.name in ("bool", *FLOATS) and dtype.itemsize <= self.dtype.itemsize

    def _operate(self, node: Equation) -> int:
        spell, result = spelling(node), node.outvars[0].aval
        if not (spell or (node.primitive.name in MOVES and keeps_order(node))):
            raise UnfusableError
        if result.size != prod(self.shape) or not self._holds(result.dtype):
            raise UnfusableError
        inputs = [self._read(atom, result.shape) for atom in node.invars]
        if spell:
            return spell(self._term, *inputs)
        self._convert(node.invars[0].aval.dtype, result.dtype)
        return inputs[0]

    def _convert(self, given: np.dtype, wanted: np.dtype) -> None:
        if given != wanted:
            if self.is_rounded or bool in (given, wanted):
                raise UnfusableError
            self.is_rounded = wanted.itemsize <= given.itemsize

    def _read(self, atom: Atom, shape: Ints) -> int:
        """The number of an atom's value, as an operation of this shape sees it."""
        if not jaxprs.is_literal(atom) and atom in self.numbers:
            return self.numbers[atom]
        if not self._holds(atom.aval.dtype):
            raise UnfusableError
        if (constant := constant_of(self.graph, atom)) is not None:
            return self._term(CONSTANT, constant=constant.hex())
        source, sizes = self.graph.producer(atom), atom.aval.shape
        if source and source.primitive.name in MASKS:  # A mask is cheaper to make than to read.
            return self._operate(source)
        if source and source.primitive.name == "broadcast_in_dim" and keeps_order(source):
            atom, sizes = source.invars[0], placed_sizes(source)
        if atom.aval.dtype == bool:
            raise UnfusableError
        axes = self._axes(sizes, shape)
        self.operands.append(Operand(axes, atom.aval.dtype.name if len(axes) > 1 else ""))
        self.atoms.append(atom)
        return self._term(OPERAND)

    def _axes(self, sizes: Ints, shape: Ints) -> Ints:
        """Those of the kernel's result along which an operand varies. Kernels read two kinds.

        `sizes` is the operand's shape, in an operation of this `shape`.
        """
        varying = [axis for axis, size in enumerate(sizes) if size != 1]
        if not varying:
            return (self.channel_axis,)
        channels, *inner = self.shape[self.channel_axis :]
        first, end = varying[0], varying[-1] + 1
        if prod(sizes) == prod(shape[first:end]) == channels and prod(shape[end:]) == prod(inner):
            return (self.channel_axis,)
        if sizes != shape:
            raise UnfusableError
        return tuple(range(len(self.shape)))

    def clamped(self, atom: Atom) -> Iterator[tuple[int, float, float]]:
        """Each value that this one is a clamp of, with the bounds."""
        number, low, high = self.numbers[atom], -inf, inf
        while number and (term := self.terms[number - 1]).op in ("max", "min"):
            bounds = [n for n in term.inputs if n and self.terms[n - 1].op == CONSTANT]
            if len(bounds) != 1:
                return
            bound = float.fromhex(self.terms[bounds[0] - 1].constant)
            low, high = (max(low, bound), high) if term.op == "max" else (low, min(high, bound))
            number = sum(term.inputs) - bounds[0]
            yield number, low, high
