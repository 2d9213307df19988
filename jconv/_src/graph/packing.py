"""Pack a constant weight when its program is compiled, with all the work that leads to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.graph.fold import PURE
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import is_native, product_of, size_in_bytes, target_at, weight_of
from jconv._src.primitives.packing import PACK, PACKED_LAYER, PackedCall
from jconv._src.primitives.regions import Product


def steady_values(graph: Graph, arguments: Sequence[Atom]) -> set[Atom]:
    """Those that follow from the constants and these arguments alone."""
    steady = {*jaxprs.opened(graph.source).constvars, *arguments}
    for node in graph.nodes:
        if node.primitive.name in PURE and steady.issuperset(jaxprs.variables(node.invars)):
            steady.update(node.outvars)
    return steady


def _packed_call(node: Equation, steady: set[Atom], lowering: Lowering) -> PackedCall | None:
    product = product_of(node)
    if not product or product.op == "weight_grad" or product.call.dequantizes:
        return None
    data, weight = node.invars[:2]
    if jaxprs.is_literal(weight) or not steady.issuperset(jaxprs.variables(weight_of(node))):
        return None
    if not target_at(node, lowering).is_one_cpu or not is_native(node, lowering):
        return None
    if size_in_bytes(weight) < rates.LEAST_PACKED_BYTES or not weight.aval.sharding.mesh.empty:
        return None
    layer = Product(product.op, replace(product.call, is_steady=True))
    return PackedCall(layer, (data.aval, weight.aval, node.outvars[0].aval), lowering)


def split_packing(graph: Graph, lowering: Lowering, arguments: Sequence[Atom]) -> Graph:
    """`arguments` are as steady as the constants."""
    # An effect may name an input by its place after the constants.
    if jaxprs.opened(graph.source).effects:
        return graph
    steady = steady_values(graph, arguments)
    calls = {n.outvars[0]: c for n in graph.nodes if (c := _packed_call(n, steady, lowering))}
    weights = {node.invars[1] for node in graph.nodes if node.outvars and node.outvars[0] in calls}
    room = rates.packing_budget(sum(map(size_in_bytes, weights)))
    packed: dict[tuple[object, ...], Atom] = {}

    def rule(split: Graph, node: Equation) -> Sequence[Atom]:
        nonlocal room
        call = calls.get(node.outvars[0]) if node.outvars else None
        if call is None or not call.packed_bytes:
            return split.add(node)
        (data, _, *extras), weight = node.invars, weight_of(node)
        if (key := (*map(id, weight), call)) not in packed:
            if call.packed_bytes > room:
                return split.add(node)
            room -= call.packed_bytes
            (packed[key],) = split.call(lambda *w: PACK.bind(*w, call=call), weight, node)
        inputs = [data, packed[key], *extras]
        return split.add(node.replace(primitive=PACKED_LAYER, params={"call": call}, invars=inputs))

    return graph.rewritten(rule) if calls else graph


def fold_packing(graph: Graph) -> Graph:
    """The packed weights become the program's constants, in the place of those they came from."""
    results = [node.outvars[0] for node in graph.nodes if node.primitive is PACK]
    known = jaxprs.constants_of(graph.source)
    if not results or known is None:
        return graph
    work = graph.nodes_for(results)
    read = {atom for node in work for atom in jaxprs.variables(node.invars)}
    values = jaxprs.compute_from(work, {a: v for a, v in known.items() if a in read}, results)
    known |= zip(results, map(np.asarray, values), strict=True)
    graph.nodes = [node for node in graph.nodes if node.primitive is not PACK]
    nodes = graph.nodes_for(graph.outputs, with_effects=True)
    read = set(jaxprs.variables([*graph.outputs, *(a for node in nodes for a in node.invars)]))
    constants = {atom: value for atom, value in known.items() if atom in read}
    return Graph.of(jaxprs.with_constants(graph.source, nodes, graph.outputs, constants))
