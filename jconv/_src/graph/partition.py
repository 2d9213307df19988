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
from jconv._src.graph.fold import constant_of, unmoved
from jconv._src.graph.formulas import FormulaReader, UnfusableError
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import is_native, product_of, sampling_of, target_at
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.regions import Product, Region, partial_sums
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
        formula, shape, own = (
            self.region.steps[-1],
            self.region.results[0].shape,
            len(self.head.inputs),
        )
        assert isinstance(formula, Formula)
        operands = [
            array.reshape(shape)
            if len(operand.axes) > 1
            else jnp.broadcast_to(array.ravel(), shape[operand.axes[0]]).astype(
                self.head.call.dtype
            )
            for operand, array in zip(formula.operands, arrays[own:], strict=True)
        ]
        return self.region(*arrays[:own], *operands)[0].reshape(self.result.aval.shape)


class _Partition:
    """Grows a region from each head in turn. It edits the graph's comparisons in place."""

    def __init__(self, graph: Graph, is_loop: bool) -> None:
        self.graph, self.users = graph, graph.users
        self.taken = {len(graph.nodes)}  # The index that stands for the graph's outputs.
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
                if head.sums_alike_for(result.aval.dtype) and not self._needs_a_copy(
                    inputs, result
                ):
                    steps = head.step, Formula(tuple(reader.terms), tuple(reader.operands))
                    kind = jax.ShapeDtypeStruct(sums.aval.shape, result.aval.dtype)
                    region = Region(steps, (kind,), call.options)
                    found = Fused(region, inputs, head, result)
                    kept = set(members)
            values.append(result)
        self.taken |= kept
        return found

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


def _sum_region(graph: Graph, node: Equation, lowering: Lowering) -> Region | None:
    """For a sum of what a weight gradient reads, which must be in memory anyway."""
    if node.primitive.name != "reduce_sum" or not jaxprs.variables(node.invars):
        return None
    (atom,), axes = node.invars, tuple(node.params["axes"])
    readers = [graph.nodes[n] for n in graph.users[atom] if n < len(graph.nodes)]
    for op, call in filter(None, map(product_of, readers)):
        array, target = atom.aval, target_at(node, lowering)
        if op == "weight_grad" and partial_sums(
            array.shape, array.dtype, axes, target, call.options
        ):
            return Region.summing(array, axes, call.options)
    return None


def partition(graph: Graph, lowering: Lowering, is_loop: bool) -> Graph:
    growth = _Partition(graph, is_loop)
    heads = [head for node in graph.nodes if (head := _head(node, lowering))]
    layers = {fused.result: fused for head in heads if (fused := growth.grow(head))}
    sums = {
        n.outvars[0]: region for n in graph.nodes if (region := _sum_region(graph, n, lowering))
    }

    def rule(parted: Graph, node: Equation) -> Sequence[Atom]:
        result = node.outvars[0] if node.outvars else None
        if fused := layers.get(result):
            return parted.call(fused.run, parted.successors(fused.inputs), fused.head.node)
        return parted.call(sums[result], node.invars, node) if result in sums else parted.add(node)

    return graph.rewritten(rule)
