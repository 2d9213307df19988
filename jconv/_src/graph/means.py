"""A sum pool that is divided by its window's size is a mean pool, which saves a pass."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.graph.fold import constant_of
from jconv._src.graph.graph import Graph
from jconv._src.primitives.pooling import PoolCall


def _mean_call(graph: Graph, node: Equation) -> PoolCall | None:
    source = graph.producer(node.invars[0]) if node.primitive.name == "div" else None
    if source is None or not isinstance(call := source.params.get("call"), PoolCall):
        return None
    pooling, (sums,) = call.pooling, source.outvars
    is_plain = all(span.is_regular and span.dilation == 1 for span in pooling.spans)
    if (call.op, pooling.reduction) != ("pool", "sum") or not is_plain:
        return None
    if len(graph.users[sums]) > 1 or sums.aval != node.outvars[0].aval:
        return None
    if constant_of(graph, node.invars[1]) != prod(span.kernel for span in pooling.spans):
        return None
    spans = tuple(replace(n, counted=(-n.before, n.stop(n.count - 1))) for n in pooling.spans)
    return replace(call, name="avg_pool", pooling=replace(pooling, reduction="mean", spans=spans))


def take_means(graph: Graph) -> Graph:
    calls = {node.outvars[0]: call for node in graph.nodes if (call := _mean_call(graph, node))}

    def rule(rewritten: Graph, node: Equation) -> Sequence[Atom]:
        call = calls.get(node.outvars[0]) if node.outvars else None
        if call is None or (sums := rewritten.producer(node.invars[0])) is None:
            return rewritten.add(node)
        return rewritten.add(sums.replace(params={"call": call}, outvars=node.outvars))

    return graph.rewritten(rule) if calls else graph
