"""Have a program's temporary memory backed by huge pages, if it may be large."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from jconv._src.backends.native import huge_pages, system
from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import is_native, size_in_bytes, target_at
from jconv._src.primitives.linear_op import PREFIX
from jconv._src.primitives.packing import PACK


def _peak(graph: Graph, sizes: Mapping[Atom, int]) -> int:
    """The most bytes of these values that are needed at once."""
    changes = [0] * (len(graph.nodes) + 2)
    for index, node in enumerate(graph.nodes):
        for atom in filter(sizes.__contains__, node.outvars):
            changes[index] += sizes[atom]
            changes[max(graph.users[atom], default=index) + 1] -= sizes[atom]
    return max(accumulate(changes))


def with_huge_pages(graph: Graph, lowering: Lowering) -> Graph:
    """The advice goes in front of the first kernel, on which the rest of a model depends."""
    kernels = [node for node in graph.nodes if node.primitive.name.startswith(PREFIX)]
    kernels = [node for node in kernels if node.primitive is not PACK]
    outputs = set(jaxprs.variables(graph.outputs))
    made = {a: size_in_bytes(a) for node in kernels for a in node.outvars if a not in outputs}
    # XLA's own loops make a few times as much again.
    if not system.huge_pages_need_advice() or 4 * _peak(graph, made) < huge_pages.MAPPED_BYTES:
        return graph
    first = next((node for node in kernels if is_native(node, lowering)), None)
    if first is None or not target_at(first, lowering).is_one_cpu:
        return graph
    # XLA would put the scratch into any output that can hold it.
    hosts = [size for size in map(size_in_bytes, outputs) if size < huge_pages.MAPPED_BYTES // 2]
    advise = partial(huge_pages.after_advice, max(*made.values(), *hosts, 0) + 1)

    def rule(advised: Graph, node: Equation) -> Sequence[Atom]:
        if node.outvars != first.outvars:
            return advised.add(node)
        least = min(node.invars, key=size_in_bytes)
        (copy,) = advised.call(advise, [least], node)
        return advised.add(node.replace(invars=[copy if a is least else a for a in node.invars]))

    return graph.rewritten(rule)
