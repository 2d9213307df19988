"""Take over a large concatenation of arrays that lie in memory anyway."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
from jax import Array

from jconv._src.backends.native import joins
from jconv._src.backends.native.codegen.vectors import LINE_BYTES
from jconv._src.backends.native.runtime.threads import MAX_EXTRAS
from jconv._src.compat import is_symbolic, jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering, define_lowered
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.target import Cpu
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import size_in_bytes, target_at
from jconv._src.options import Options
from jconv._src.planning.choice import cpu_for
from jconv._src.primitives.linear_op import PREFIX


class JoinCall(NamedTuple):
    cpu: Cpu
    axis: int
    type: Any  # Of the result.


def _lower(_: Lowering, call: JoinCall, *arrays: Array) -> Array:
    result = jax.ShapeDtypeStruct(call.type.shape, call.type.dtype)
    return joins.join(call.cpu, call.axis, result, *arrays)


JOIN = define_lowered(PREFIX + "join", lambda *_, call: call.type, _lower)


def _is_worth_a_kernel(graph: Graph, node: Equation) -> bool:
    """XLA would fuse it with its own work on an operand."""
    result, axis = node.outvars[0], node.params["dimension"]
    if is_symbolic(*result.aval.shape) or result.aval.dtype.name not in FLOATS:
        return False
    sources = [graph.producer(atom) for atom in node.invars]
    least = LINE_BYTES // 2 * len(sources) * prod(result.aval.shape[:axis])
    return (
        size_in_bytes(result) >= max(least, 2 * joins.TASK_BYTES)
        and len(jaxprs.variables(node.invars)) == len(sources) <= MAX_EXTRAS
        and any(sources)
        and all(source.primitive.name.startswith((PREFIX, "split")) for source in sources if source)
    )


def take_joins(graph: Graph, wanted: Mapping[Atom, Options], lowering: Lowering) -> Graph:
    """`wanted` has the results of the accelerated nodes, with their options."""

    def rule(joined: Graph, node: Equation) -> Sequence[Atom]:
        options = node.primitive.name == "concatenate" and wanted.get(node.outvars[0])
        cpu = options and cpu_for(target_at(node, lowering), options)
        if not cpu or not _is_worth_a_kernel(joined, node):
            return joined.add(node)
        call = JoinCall(cpu, node.params["dimension"], node.outvars[0].aval)
        return joined.add(node.replace(primitive=JOIN, params={"call": call}))

    has_any = any(node.primitive.name == "concatenate" for node in graph.nodes)
    return graph.rewritten(rule) if has_any else graph
