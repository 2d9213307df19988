"""Have a program's temporary memory backed by huge pages, if it may be large."""

from collections.abc import Sequence
from functools import partial

from jconv._src.backends.native import huge_pages
from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import is_native, size_in_bytes, target_at
from jconv._src.primitives.linear_op import PREFIX
from jconv._src.primitives.packing import PACK


def with_huge_pages(graph: Graph, lowering: Lowering) -> Graph:
    """The advice goes in front of the first kernel, on which the rest of a model depends."""
    kernels = [node for node in graph.nodes if node.primitive.name.startswith(PREFIX)]
    kernels = [node for node in kernels if node.primitive is not PACK]
    outputs = set(jaxprs.variables(graph.outputs))
    made = [size_in_bytes(atom) for node in kernels for atom in node.outvars if atom not in outputs]
    # XLA's own loops make a few times as much again.
    if not huge_pages.need_advice() or 4 * sum(made) < huge_pages.MAPPED_BYTES:
        return graph
    first = next((node for node in kernels if is_native(node, lowering)), None)
    if first is None or not target_at(first, lowering).is_one_cpu:
        return graph
    # XLA would put the scratch into any output that can hold it.
    hosts = [size for size in map(size_in_bytes, outputs) if size < huge_pages.MAPPED_BYTES // 2]
    advise = partial(huge_pages.after_advice, max(made + hosts) + 1)

    def rule(advised: Graph, node: Equation) -> Sequence[Atom]:
        if node.outvars != first.outvars:
            return advised.add(node)
        least = min(node.invars, key=size_in_bytes)
        (copy,) = advised.call(advise, [least], node)
        return advised.add(node.replace(invars=[copy if a is least else a for a in node.invars]))

    return graph.rewritten(rule)
