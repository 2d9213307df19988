"""Read lax's convolutions and poolings as jconv's own nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.graph.convolutions import translate
from jconv._src.graph.fold import constant_of
from jconv._src.graph.graph import Graph
from jconv._src.graph.windows import WINDOW_PRIMITIVES, translate_pooling, translate_spreading

CONVOLUTION = "conv_general_dilated"
LAX_WORK = {CONVOLUTION, *WINDOW_PRIMITIVES}


def translation(graph: Graph, node: Equation) -> tuple[Callable[..., Array] | str, list[Atom]]:
    """A function that does a node's work by jconv's ops, or why there is none; and its inputs."""
    name, result = node.primitive.name, node.outvars[0].aval
    source = graph.producer(node.invars[0])
    if name == "reduce_window_sum" and source and source.primitive.name == "pad":
        (windows, fill), pads = source.invars, source.params["padding_config"]
        if constant_of(graph, fill) == 0 and any(gap for *_, gap in pads):
            spread = translate_spreading(node.params, pads, windows.aval, result)
            if callable(spread):
                return spread, [windows]
    if name != CONVOLUTION:
        types = [atom.aval for atom in node.invars]
        return translate_pooling(name, node.params, types, result), node.invars
    # jconv reads a kernel in any order, so it need not be transposed or reversed first.
    (lhs, rhs), numbers, is_reversed = node.invars, node.params["dimension_numbers"], False
    while (source := graph.producer(rhs)) is not None:
        spec = numbers.rhs_spec
        if source.primitive.name == "transpose":
            spec = tuple(source.params["permutation"][axis] for axis in spec)
            if spec[2:] != tuple(range(spec[2], spec[2] + len(spec) - 2)):
                break
            numbers = numbers._replace(rhs_spec=spec)
        elif source.primitive.name == "rev" and set(source.params["dimensions"]) == set(spec[2:]):
            is_reversed = not is_reversed
        else:
            break
        (rhs,) = source.invars
    params = node.params | {"dimension_numbers": numbers}
    return translate(params, lhs.aval, rhs.aval, result, is_reversed), [lhs, rhs]


def by_own_ops(function: Callable[..., Array], *arrays: Any) -> Array:
    """Call one of lax's functions now, with its convolution replaced wherever that can be."""

    def rule(graph: Graph, node: Equation) -> Sequence[Atom]:
        if node.primitive.name == CONVOLUTION:
            replacement, inputs = translation(graph, node)
            if callable(replacement):
                body = jaxprs.trace_at(replacement, inputs, node)
                return graph.inline(body, inputs, node, Graph.add)
        return graph.add(node)

    traced = jax.make_jaxpr(function)(*arrays)
    graph = Graph.of(traced).rewritten(Graph.add_flat).rewritten(rule)
    known = dict(zip(graph.inputs, (*traced.consts, *arrays), strict=True))
    return jaxprs.evaluate(graph.nodes, known, graph.outputs)[0]
