"""Split a traced function in two programs: one packs its weights, and one reads what that made."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.graph.capture import CONVOLUTION
from jconv._src.graph.compiler import Compilation
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import product_of, size_in_bytes, weight_of
from jconv._src.graph.packing import steady_values
from jconv._src.primitives.packing import PACK


class Split(NamedTuple):
    sources: list[int]  # The places, among the leaves of the arguments, of all that is packed.
    pack: Callable[..., list[Array]]  # Of those.
    others: list[int]  # Those of the leaves that are still read.
    run: Callable[..., list[Array]]  # Of what was packed, and then of those leaves.
    results: Any  # Their structure.


def weights_of(jaxpr: Jaxpr) -> list[int]:
    """The places of the arguments that large weights follow from, the largest first.

    There are none if the program trains them, which shows in a result of such a weight's shape.
    """
    arguments = jaxprs.opened(jaxpr).invars
    if jaxpr.effects or jaxprs.names_a_mesh(jaxpr):
        return []
    graph = Graph.of(jaxpr).rewritten(Graph.add_flat)
    layers = [n for n in graph.nodes if n.primitive.name == CONVOLUTION or product_of(n)]
    layers += [node for node in graph.nodes if layers and node.primitive.name == "dot_general"]
    steady = steady_values(graph, arguments)
    weights = [jaxprs.variables(weight_of(node)) for node in layers if _is_large(node.invars[1])]
    places = _places(graph, [a for w in weights if steady.issuperset(w) for a in w], arguments)
    returned = {atom.aval.shape for atom in graph.outputs}
    if any(_is_large(arguments[n]) and arguments[n].aval.shape in returned for n in places):
        return []
    return sorted(places, key=lambda place: -arguments[place].aval.size)


def split(traced: Any, steady: Sequence[int]) -> Split | None:
    """Of JAX's `Traced`, whose arguments at these places may be packed. None if none would be."""
    jaxpr, arguments = traced.jaxpr, jaxprs.opened(traced.jaxpr).invars
    compilation = Compilation([Lowering("cpu")])
    graph = compilation.with_steady_arguments(jaxpr, [arguments[place] for place in steady])
    packed = [node.outvars[0] for node in graph.nodes if node.primitive is PACK]
    sources, constants = _places(graph, packed, arguments), jaxprs.constants_of(jaxpr)
    if not sources or constants is None:
        return None

    def program(nodes: list[Equation], inputs: list[Atom], outputs: list[Atom]) -> Any:
        def run(*arrays: Array) -> list[Array]:
            known = constants | dict(zip(inputs, arrays, strict=True))
            return jaxprs.evaluate(nodes, known, outputs)

        run.__name__ = traced.fun_name
        return jax.jit(run)

    pack = program(graph.nodes_for(packed), [arguments[place] for place in sources], packed)
    graph.nodes = [node for node in graph.nodes if node.primitive is not PACK]
    others = _places(graph, graph.outputs, arguments)
    inputs = [*packed, *(arguments[place] for place in others)]
    run = program(graph.nodes_for(graph.outputs), inputs, graph.outputs)
    return Split(sources, pack, others, run, jax.tree.structure(traced.out_info))


def _is_large(atom: Atom) -> bool:
    return size_in_bytes(atom) >= rates.LEAST_PACKED_BYTES


def _places(graph: Graph, values: Sequence[Atom], arguments: Sequence[Atom]) -> list[int]:
    """Of the arguments that these values follow from."""
    inputs = [atom for node in graph.nodes_for(values) for atom in node.invars]
    read = set(jaxprs.variables([*values, *inputs]))
    return [place for place, atom in enumerate(arguments) if atom in read]
