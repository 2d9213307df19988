"""Run a channels-first model with its channels last, if that repays the transposes at its ends."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jconv._src.compat import is_symbolic, jaxprs, marks
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.graph import layout_rules
from jconv._src.graph.graph import Graph
from jconv._src.graph.layout_rules import RESHAPES, Moved, moved
from jconv._src.graph.nodes import plan_of, product_of, target_at
from jconv._src.graph.terms import placed_sizes
from jconv._src.planning.choice import cpu_for


def _reorders(shape: Sequence[int], order: Sequence[int]) -> bool:
    long = [axis for axis in order if shape[axis] != 1]
    return long != sorted(long)


def _move(source: int, target: int, array: Array) -> Array:
    order = list(range(array.ndim))
    order.insert(target % array.ndim, order.pop(source))
    if _reorders(array.shape, order):
        return lax.transpose(array, order)
    return lax.reshape(array, [array.shape[axis] for axis in order])


class _Relayout:
    """Builds the new graph. A value is transposed only once something needs it in that form."""

    def __init__(self, old: Graph, notes: Sequence[dict[Atom, Any]]) -> None:
        self.old, self.new, self.notes = old, Graph(old.source), notes
        self.axes: dict[Atom, int] = {}  # Of the values that are made with that one last.
        self.forms: dict[tuple[Atom, int | None], Atom] = {(a, None): a for a in old.inputs}

    def form(self, atom: Atom, axis: int | None, place: Equation) -> Atom:
        if jaxprs.is_literal(atom):
            return (
                atom if axis is None else self.new.call(partial(_move, axis, -1), [atom], place)[0]
            )
        if (atom, axis) not in self.forms:
            self.forms[atom, axis] = self._make(atom, axis, place)
        return self.forms[atom, axis]

    def _make(self, atom: Atom, axis: int | None, place: Equation) -> Atom:
        if axis is None:
            made = self.forms[atom, self.axes[atom]]
            return self.new.call(partial(_move, -1, self.axes[atom]), [made], place)[0]
        source = self.old.producer(atom)
        is_broadcast = source and source.primitive.name == "broadcast_in_dim"
        if source and is_broadcast and (sizes := placed_sizes(source)):  # No kernel would store it.

            def broadcast(small: Array) -> Array:
                small = _move(axis, -1, small.reshape(sizes))
                return jnp.broadcast_to(small, moved(atom.aval.shape, axis))

            return self.new.call(broadcast, [self.form(source.invars[0], None, place)], place)[0]
        return self.new.call(partial(_move, axis, -1), [self.form(atom, None, place)], place)[0]

    def _rule(self, node: Equation) -> Moved | None:
        if marks.is_annotated(node) or node.effects:
            return None
        if product_of(node):
            return layout_rules.of_a_layer(node)
        known = [atom for atom in jaxprs.variables(node.invars) if atom in self.axes]
        lead = max(known, key=lambda atom: atom.aval.size, default=None)
        if lead is None:
            return None
        return layout_rules.of_another_node(node, lead.aval.shape, self.axes[lead])

    def add(self, node: Equation) -> None:
        operands, axis, changes = self._rule(node) or Moved([None] * len(node.invars), None, {})
        inputs = [self.form(*pair, node) for pair in zip(node.invars, operands, strict=True)]
        results = node.outvars
        if axis is not None:
            self.axes.update(dict.fromkeys(results, axis))
            results = [jaxprs.with_shape(atom, moved(atom.aval.shape, axis)) for atom in results]
            for notes in self.notes:
                if node.outvars[0] in notes:
                    notes[results[0]] = notes[node.outvars[0]]
        order = changes.get("permutation")
        is_in_order = order is not None and not _reorders(inputs[0].aval.shape, order)
        if axis is not None and (node.primitive.name in RESHAPES or is_in_order):
            results = self.new.call(
                partial(lax.reshape, new_sizes=results[0].aval.shape), inputs, node
            )
        else:
            self.new.add(node.replace(invars=inputs, outvars=results, params=node.params | changes))
        self.forms.update(zip(((atom, axis) for atom in node.outvars), results, strict=True))


def _transposing_cycles(graph: Graph) -> float:
    transposes = (node for node in graph.nodes if node.primitive.name == "transpose")
    pairs = ((node.invars[0].aval.shape, node.params["permutation"]) for node in transposes)
    return rates.LAYOUT_CYCLES * sum(
        prod(shape) for shape, order in pairs if _reorders(shape, order)
    )


def _cycles(graph: Graph, lowering: Lowering) -> float:
    plans = (plan_of(node, lowering) for node in graph.nodes if product_of(node))
    return _transposing_cycles(graph) + sum(p.cost for p in plans if p and p.backend == "native")


def is_cheaper(new: Graph, old: Graph, lowering: Lowering) -> bool:
    """Planning takes long, and a kernel moves its data at least twice as fast as XLA does."""
    layers = filter(layout_rules.of_a_layer, old.nodes)
    staged = sum(node.invars[0].aval.size + node.outvars[0].aval.size for node in layers)
    added = _transposing_cycles(new) - _transposing_cycles(old)
    may_gain = added < rates.LAYOUT_CYCLES * staged / 2
    return may_gain and _cycles(new, lowering) < _cycles(old, lowering)


def with_channels_last(graph: Graph, notes: Sequence[dict[Atom, Any]], lowering: Lowering) -> Graph:
    """`notes` are on nodes, by their results. They are copied to the nodes that stand for those."""
    if any(product and product.op == "weight_grad" for product in map(product_of, graph.nodes)):
        return graph  # A training step gains a few percent, and takes 40% longer to compile.
    layers = [node for node in graph.nodes if layout_rules.of_a_layer(node)]
    if len(layers) < 2 or not target_at(layers[0], lowering).is_one_cpu:
        return graph
    types = [atom.aval for atom in graph.inputs if hasattr(atom.aval, "sharding")]
    if any(is_symbolic(*kind.shape) or kind.sharding.mesh.explicit_axes for kind in types):
        return graph
    if not all(cpu_for(target_at(n, lowering), n.params["call"].options) for n in layers):
        return graph
    relayout = _Relayout(graph, notes)
    for node in graph.nodes:
        relayout.add(node)
    new = relayout.new.closed([relayout.form(atom, None, layers[-1]) for atom in graph.outputs])
    return new if is_cheaper(new, graph, lowering) else graph
