"""Split a traced function in two programs: one packs its weights, and one reads what that made."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax import Array

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.graph.capture import CONVOLUTION
from jconv._src.graph.compiler import Compilation
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import product_of
from jconv._src.graph.packing import size_in_bytes, steady_values
from jconv._src.primitives.packing import PACK


class Split:
    """`sources` are the places, among the leaves of the arguments, of all that is to be packed."""

    def __init__(self, traced: Any, sources: Sequence[int]) -> None:
        self.sources, self._traced = sources, traced
        self.results = jax.tree.structure(traced.out_info)

    @classmethod
    def of(cls, traced: Any) -> "Split | None":
        """Of JAX's `Traced`. None if it has no such weights, or trains them."""
        jaxpr = traced.jaxpr
        arguments = jaxprs.opened(jaxpr).invars
        if jaxpr.effects or not all(map(_is_on_one_device, arguments)):
            return None
        graph = Graph.of(jaxpr).rewritten(Graph.add_flat)
        steady = steady_values(graph, arguments)
        layers = [n for n in graph.nodes if n.primitive.name == CONVOLUTION or product_of(n)]
        weights = jaxprs.variables([node.invars[1] for node in layers])
        large = [w for w in weights if w in steady and size_in_bytes(w) >= rates.LEAST_PACKED_BYTES]
        read = _read_by(graph.nodes_for(large), large)
        sources = [place for place, atom in enumerate(arguments) if atom in read]
        returned = {atom.aval.shape for atom in graph.outputs}
        is_trained = any(
            arguments[place].aval.shape in returned
            and size_in_bytes(arguments[place]) >= rates.LEAST_PACKED_BYTES
            for place in sources
        )
        return cls(traced, sources) if sources and not is_trained else None

    @cached_property
    def programs(self) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        """`pack(*sources)`, and `run(*packed, *leaves)`. None if no plan reads packed weights."""
        jaxpr = self._traced.jaxpr
        arguments = jaxprs.opened(jaxpr).invars
        sources = [arguments[place] for place in self.sources]
        graph = Compilation([Lowering("cpu")]).with_steady_arguments(jaxpr, sources)
        packed = [node.outvars[0] for node in graph.nodes if node.primitive is PACK]
        constants = jaxprs.constants_of(jaxpr)
        if not packed or constants is None:
            return None
        pack = self._program(graph.nodes_for(packed), constants, sources, packed)
        graph.nodes = [node for node in graph.nodes if node.primitive is not PACK]
        nodes = graph.nodes_for(graph.outputs)
        return pack, self._program(nodes, constants, [*packed, *arguments], graph.outputs)

    def _program(
        self,
        nodes: list[Equation],
        constants: dict[Atom, Any],
        inputs: list[Atom],
        outputs: list[Atom],
    ) -> Callable[..., list[Array]]:
        def run(*arrays: Array) -> list[Array]:
            known = constants | dict(zip(inputs, arrays, strict=True))
            return jaxprs.evaluate(nodes, known, outputs)

        run.__name__ = self._traced.fun_name
        return jax.jit(run)


def _is_on_one_device(atom: Atom) -> bool:
    return hasattr(atom.aval, "sharding") and atom.aval.sharding.mesh.empty


def _read_by(nodes: Sequence[Equation], results: Sequence[Atom]) -> set[Atom]:
    return {*results, *(atom for node in nodes for atom in jaxprs.variables(node.invars))}
