"""Partition a graph into regions, each of which is one call of a kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.formula import IDENTITY, Formula
from jconv._src.graph.fold import MOVES, constant_of, unmoved
from jconv._src.graph.formulas import FormulaReader, UnfusableError
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import is_native, product_of, sampling_of
from jconv._src.graph.terms import spelling
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.regions import Product, Region
from jconv._src.primitives.sampling import SamplingCall


class Head(NamedTuple):
    """A native kernel that can finish its own results."""

    node: Equation
    step: Product | SamplingCall  # Which makes the unrounded sums.
    inputs: list[Atom]  # Of that step.
    epilogue: Formula  # What the node has fused already.
    channel_axis: int

    @property
    def call(self) -> ConvCall | SamplingCall:
        return self.step.call if isinstance(self.step, Product) else self.step

    def sums_alike_for(self, dtype: np.dtype) -> bool:
        """Whether the sums keep their dtype if the result has this one."""
        types, call = [atom.aval for atom in self.inputs], replace(self.call, dtype=dtype)
        op = [self.step.op] if isinstance(self.step, Product) else []
        return call.problem(*op, *types).sum_dtype == self.call.dtype


class Fused(NamedTuple):
    """A region in the place of some nodes, of whose results only the last is read elsewhere."""

    region: Region
    inputs: list[Atom]
    head: Head
    result: Atom

    def run(self, *arrays: Array) -> Array:
        formula, shape, own = self.region.formula, self.region.result.shape, len(self.head.inputs)
        operands = [
            array.reshape(shape)
            if len(operand.axes) > 1
            else jnp.broadcast_to(array.ravel(), shape[operand.axes[0]]).astype(
                self.head.call.dtype
            )
            for operand, array in zip(formula.operands, arrays[own:], strict=True)
        ]
        return self.region(*arrays[:own], *operands).reshape(self.result.aval.shape)


class _Partition:
    """Grows a region from each head in turn. It edits the graph's comparisons in place."""

    def __init__(self, graph: Graph, is_loop: bool) -> None:
        self.graph, self.users = graph, graph.users
        self.taken = {len(graph.nodes)}  # The index that stands for the graph's outputs.
        self.results: set[Atom] = set()  # Of the regions so far.
        self.carried = set(jaxprs.variables([unmoved(graph, a) for a in graph.outputs if is_loop]))

    def grow(self, head: Head) -> Fused | None:
        """The longest run of users that ends in a single value."""
        (sums,), call = head.node.outvars, head.call
        reader = FormulaReader(self.graph, head.node, head.epilogue, head.channel_axis, call.dtype)
        values, members, found, kept = [sums], set[int](), None, set[int]()
        while waiting := set().union(*(self.users[value] for value in values)) - members:
            if (index := min(waiting)) in self.taken:
                break
            try:
                reader.take(self.graph.nodes[index])
            except UnfusableError:
                break
            members.add(index)
            self._compare_the_result(reader, index, values)
            values = [value for value in values if self.users[value] - members]
            (result,) = self.graph.nodes[index].outvars
            is_last = reader.numbers[result] == len(reader.terms) > len(head.epilogue.terms)
            if not values and is_last and result.aval.dtype != bool:
                inputs = [*head.inputs, *reader.atoms]
                adds_a_pass = self._needs_a_copy(inputs, result) or (
                    self._stays_in_registers(result)
                    and any(self._is_never_stored(atom, result) for atom in reader.atoms)
                )
                if head.sums_alike_for(result.aval.dtype) and not adds_a_pass:
                    formula = Formula(tuple(reader.terms), tuple(reader.operands))
                    kind = jax.ShapeDtypeStruct(sums.aval.shape, result.aval.dtype)
                    found = Fused(Region(head.step, formula, kind), inputs, head, result)
                    kept = set(members)
            values.append(result)
        self.taken |= kept
        self.results.update([found.result] if found else [])
        return found

    def _stays_in_registers(self, atom: Atom) -> bool:
        """Whether only elementwise work and sums read it, which could make it again."""
        for index in self.users[atom]:
            node = self.graph.nodes[index] if index < len(self.graph.nodes) else None
            if node is None or (
                node.primitive.name in MOVES and not self._stays_in_registers(node.outvars[0])
            ):
                return False
            if not (spelling(node) or node.primitive.name in (*MOVES, "reduce_sum")):
                return False
        return True

    def _is_never_stored(self, operand: Atom, result: Atom) -> bool:
        """Unless a kernel reads it, as the input of an activation after a norm."""
        source = self.graph.producer(operand := unmoved(self.graph, operand))
        is_made = source and spelling(source) and operand.aval.size == result.aval.size
        return bool(is_made) and operand not in self.results and self._stays_in_registers(operand)

    def _needs_a_copy(self, inputs: list[Atom], result: Atom) -> bool:
        """XLA's own last step can update a loop's state in place, where a kernel cannot."""
        if unmoved(self.graph, result) not in self.carried:
            return False
        sources = jaxprs.variables([unmoved(self.graph, atom) for atom in inputs])
        return any(a.aval.size == result.aval.size for a in sources if not self.graph.producer(a))

    def _compare_the_result(self, reader: FormulaReader, index: int, values: list[Atom]) -> None:
        """The derivative of a relu asks whether its input is positive. So is its result."""
        (result,) = self.graph.nodes[index].outvars
        for number, low, high in reader.clamped(result):
            for value in values:
                if reader.numbers[value] != number or value.aval != result.aval:
                    continue
                for user in [n for n in self.users[value] - self.taken if n > index]:
                    node = self.graph.nodes[user]
                    if (name := node.primitive.name) not in ("gt", "lt"):
                        continue
                    if (bound := constant_of(self.graph, node.invars[1])) is None:
                        continue
                    if low <= bound < high if name == "gt" else low < bound <= high:
                        self.graph.set_inputs(user, [result, node.invars[1]])


def _head(node: Equation, lowering: Lowering) -> Head | None:
    """XLA fuses what follows its own forms by itself."""
    product, sampling = product_of(node), sampling_of(node)
    if product and product.op != "weight_grad" and not product.call.dequantizes:
        (op, call), inputs = product, node.invars[:2]
        dtype = call.problem(op, *(atom.aval for atom in inputs)).sum_dtype
        bare = Product(op, replace(call, dtype=dtype, epilogue=IDENTITY))
        head = Head(node, bare, inputs, call.epilogue, call.geometry.channel_axis)
    elif sampling and sampling.fuses:
        p = sampling.problem(*(atom.aval for atom in node.invars))
        head = Head(
            node, replace(sampling, dtype=p.sum_dtype), node.invars, IDENTITY, p.channel_axis
        )
    else:
        return None
    return head if node.outvars[0].aval.dtype.name in FLOATS and is_native(node, lowering) else None


def partition(graph: Graph, lowering: Lowering, is_loop: bool) -> Graph:
    growth = _Partition(graph, is_loop)
    heads = [head for node in graph.nodes if (head := _head(node, lowering))]
    layers = {fused.result: fused for head in heads if (fused := growth.grow(head))}

    def rule(parted: Graph, node: Equation) -> Sequence[Atom]:
        result = node.outvars[0] if node.outvars else None
        if fused := layers.get(result):
            return parted.call(fused.run, parted.successors(fused.inputs), fused.head.node)
        return parted.add(node)

    return graph.rewritten(rule)
