"""The graph on which every pass works. Its nodes are JAX's equations, in the order they run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr

# Adds what stands for a node to a graph that is being built, and returns its results.
Rule = Callable[["Graph", Equation], Sequence[Atom]]


class Graph:
    def __init__(self, source: Jaxpr) -> None:
        """With the inputs of a jaxpr, and as yet no nodes."""
        self.source = source
        self.inputs = [*jaxprs.opened(source).constvars, *jaxprs.opened(source).invars]
        self.nodes: list[Equation] = []
        self.outputs: list[Atom] = []
        self._producers: dict[Atom, Equation] = {}
        self._successors: dict[Atom, Atom] = {}

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Graph":
        graph = cls(jaxpr)
        for equation in jaxprs.opened(jaxpr).eqns:
            graph.add(equation)
        graph.outputs = list(jaxprs.opened(jaxpr).outvars)
        return graph

    def as_jaxpr(self) -> Jaxpr:
        return jaxprs.with_equations(self.source, self.nodes, outvars=self.outputs)

    def producer(self, atom: Atom) -> Equation | None:
        return None if jaxprs.is_literal(atom) else self._producers.get(atom)

    @cached_property
    def users(self) -> dict[Atom, set[int]]:
        """The indices of the nodes that read each value. The outputs count as one more node."""
        users = defaultdict(set)
        for index, atoms in enumerate([*(node.invars for node in self.nodes), self.outputs]):
            for variable in jaxprs.variables(atoms):
                users[variable].add(index)
        return users

    def add(self, node: Equation) -> Sequence[Atom]:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outvars, node))
        return node.outvars

    def set_inputs(self, index: int, inputs: list[Atom]) -> None:
        for variable in jaxprs.variables(self.nodes[index].invars):
            self.users[variable].discard(index)
        for variable in jaxprs.variables(inputs):
            self.users[variable].add(index)
        node = self.nodes[index] = self.nodes[index].replace(invars=inputs)
        self._producers.update(dict.fromkeys(node.outvars, node))

    def successors(self, atoms: Sequence[Atom]) -> list[Atom]:
        """What stands here for values of the graph that this one is rewritten from."""
        return _renamed(atoms, self._successors)

    def inline(
        self, body: Jaxpr, inputs: Sequence[Atom], caller: Equation, rule: Rule
    ) -> list[Atom]:
        body = jaxprs.opened(body)
        names = dict(zip(body.invars, inputs, strict=True))
        for equation in body.eqns:
            node = jaxprs.copy_at(equation, _renamed(equation.invars, names), caller)
            names.update(zip(equation.outvars, rule(self, node), strict=True))
        return _renamed(body.outvars, names)

    def add_flat(self, node: Equation) -> Sequence[Atom]:
        """Add a node, or the nodes that it calls."""
        body = jaxprs.plain_body(node)
        return self.inline(body, node.invars, node, Graph.add_flat) if body else self.add(node)

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Atom], place: Equation
    ) -> list[Atom]:
        """Add what a function does, as if it had been called in the place of a node."""
        return self.inline(jaxprs.trace_at(function, inputs, place), inputs, place, Graph.add_flat)

    def copy(self, node: Equation, rule: Rule) -> None:
        """Add what the rule makes of a node of the graph that this one is rewritten from."""
        results = rule(self, node.replace(invars=self.successors(node.invars)))
        self._successors.update(zip(node.outvars, results, strict=True))

    def nodes_for(self, values: Sequence[Atom], with_effects: bool = False) -> list[Equation]:
        needed, kept = set(jaxprs.variables(values)), []
        for node in reversed(self.nodes):
            if (with_effects and node.effects) or not needed.isdisjoint(node.outvars):
                kept.append(node)
                needed.update(jaxprs.variables(node.invars))
        return kept[::-1]

    def closed(self, outputs: Sequence[Atom]) -> "Graph":
        """With that graph's outputs, and without the nodes that nothing needs."""
        self.outputs = self.successors(outputs)
        self.nodes = self.nodes_for(self.outputs, with_effects=True)
        return self

    def rewritten(self, rule: Rule) -> "Graph":
        graph = Graph(self.source)
        for node in self.nodes:
            graph.copy(node, rule)
        return graph.closed(self.outputs)

    def verify(self) -> None:
        """Each value is made once, before it is read, with the type that its node gives it."""
        made = set(self.inputs)
        for node in self.nodes:
            assert made.issuperset(jaxprs.variables(node.invars)), f"read too early: {node}"
            assert made.isdisjoint(node.outvars), f"made twice: {node}"
            made.update(node.outvars)
        assert made.issuperset(jaxprs.variables(self.outputs)), "an output is never made"
        for new, old in zip(self.outputs, jaxprs.opened(self.source).outvars, strict=True):
            assert jaxprs.have_one_type(new, old), f"an output is {new.aval}, and was {old.aval}"
        jaxprs.check_types(self.as_jaxpr())


def _renamed(atoms: Sequence[Atom], names: dict[Atom, Atom]) -> list[Atom]:
    return [atom if jaxprs.is_literal(atom) else names.get(atom, atom) for atom in atoms]
