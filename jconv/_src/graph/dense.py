"""Read a matrix product as a convolution of one tap, or as its weight gradient."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from jax import Array

from jconv._src import options
from jconv._src.backends.xla import costs
from jconv._src.compat import is_symbolic, jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import Ints
from jconv._src.core.target import Cpu
from jconv._src.graph.fold import MOVES
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import has_a_plan, plan_of, size_in_bytes, target_at
from jconv._src.graph.terms import spelling
from jconv._src.ops.conv import conv
from jconv._src.ops.gradients import conv_grad_weight
from jconv._src.planning.choice import cpu_for


class _Matrix(NamedTuple):
    atom: Atom
    is_summed_first: bool  # Otherwise its summed axes are the last.
    free: Ints  # The sizes of the others.


def _matrix(atom: Atom, summed: Sequence[int]) -> _Matrix | None:
    """None if it would take a transposition to make it one."""
    shape = atom.aval.shape
    free = [axis for axis in range(len(shape)) if axis not in summed]
    for is_first, axes in enumerate([[*free, *summed], [*summed, *free]]):
        long = [axis for axis in axes if shape[axis] != 1]
        if long == sorted(long):
            return _Matrix(atom, bool(is_first), tuple(shape[axis] for axis in free))
    return None


def _matrices(node: Equation) -> tuple[_Matrix, _Matrix] | None:
    (summed, batch), precision = node.params["dimension_numbers"], node.params["precision"]
    types = [atom.aval for atom in (*node.invars, *node.outvars)]
    if any(batch) or not (precision is None or isinstance(precision, tuple)):
        return None
    if any(is_symbolic(*t.shape) or t.sharding.mesh.explicit_axes for t in types):
        return None
    if types[0].dtype != types[1].dtype or not {t.dtype.name for t in types} <= set(FLOATS):
        return None
    first, second = map(_matrix, node.invars, summed)
    return first and second and (first, second)


def _product(first: _Matrix, second: _Matrix, node: Equation, a: Array, b: Array) -> Array:
    rows, columns = prod(first.free), prod(second.free)
    given: dict[str, Any] = {"channels_last": True, "out_dtype": node.outvars[0].aval.dtype}
    given["precision"] = node.params["precision"]
    if first.is_summed_first:
        x, y = a.reshape(1, -1, rows), b.reshape(1, -1, columns)
        made = conv_grad_weight(x, y, 1, weight_layout="KIO", **given)
    elif second.is_summed_first:
        made = conv(a.reshape(1, rows, -1), b.reshape(1, -1, columns), weight_layout="KIO", **given)
    else:
        made = conv(a.reshape(1, rows, -1), b.reshape(columns, -1, 1), **given)
    return made.reshape(*first.free, *second.free)


def _is_exchanged(graph: Graph, node: Equation, first: _Matrix) -> bool:
    """Whether its only reader is a transposition that puts the second operand's axes in front."""
    index, *others = graph.users[node.outvars[0]]
    if others or index == len(graph.nodes) or graph.nodes[index].primitive.name != "transpose":
        return False
    axes, count = tuple(range(node.outvars[0].aval.ndim)), len(first.free)
    return tuple(graph.nodes[index].params["permutation"]) == axes[count:] + axes[:count]


def _ends_in_one_value(graph: Graph, product: Atom) -> bool:
    """Whether the elementwise work on it does, so that a kernel would finish its own sums."""
    values, taken = [product], set[int]()
    while waiting := set().union(*(graph.users[value] for value in values)) - taken:
        index = min(waiting)
        node = graph.nodes[index] if index < len(graph.nodes) else None
        if node is None or not (spelling(node) or node.primitive.name in MOVES):
            break
        taken.add(index)
        values = [value for value in values if graph.users[value] - taken] + list(node.outvars)
    return bool(taken) and len(values) == 1


def _cycles_in_serving(graph: Graph, node: Equation, rows: int, cpu: Cpu) -> float:
    """XLA packs the weight for several rows, and finishes the result in a loop on other cores.

    In a training step, which reads each weight twice, it hides that behind other products.
    """
    (result,) = node.outvars
    packing = (rows > 1) * node.invars[1].aval.size * rates.XLA_PACKING_CYCLES
    cached = min(size_in_bytes(result), rates.USUAL_WORKERS * cpu.cache_bytes)
    return packing + _ends_in_one_value(graph, result) * 2 * cached / rates.CROSSING_BYTES_PER_CYCLE


def _replacement(
    graph: Graph, node: Equation, known: options.Options, lowering: Lowering
) -> tuple[Atom, Jaxpr, list[Atom]] | None:
    """If a kernel wins: the value that it makes, its body, and its inputs."""
    cpu, matrices = cpu_for(target_at(node, lowering), known), _matrices(node)
    if not (cpu and matrices):
        return None
    (first, second), (result,) = matrices, node.outvars
    rows, columns = prod(first.free), prod(second.free)
    if first.atom.aval.size * columns < rates.XLA_LIBRARY_PRODUCTS:
        return None
    sizes = rows, columns, first.atom.aval.size // rows
    xla = costs.matrix_cycles(*sizes, first.atom.aval.dtype, first.is_summed_first, cpu)
    if not jaxprs.is_literal(second.atom) and len(graph.users[second.atom]) == 1:
        xla += _cycles_in_serving(graph, node, rows, cpu)
    if _is_exchanged(graph, node, first):
        (index,), (first, second) = graph.users[result], (second, first)
        (result,) = graph.nodes[index].outvars
    if first.is_summed_first and not second.is_summed_first:
        return None
    inputs = [first.atom, second.atom]
    with options.current(known._replace(algorithm=None)):
        body = jaxprs.trace_at(partial(_product, first, second, node), inputs, node)
    (plan,) = (plan_of(e, lowering) for e in jaxprs.all_equations(body) if has_a_plan(e))
    wins = plan and plan.backend == "native" and plan.cost + rates.CALL_CYCLES < xla
    return (result, body, inputs) if wins else None


def take_dense(graph: Graph, wanted: Mapping[Atom, options.Options], lowering: Lowering) -> Graph:
    """`wanted` has the results of the accelerated nodes, with their options."""
    found: dict[Atom, tuple[Jaxpr, list[Atom], Equation]] = {}  # By the value that each makes.
    for node in graph.nodes:
        known = node.primitive.name == "dot_general" and wanted.get(node.outvars[0])
        if known and (taken := _replacement(graph, node, known, lowering)):
            result, body, inputs = taken
            found[result] = body, inputs, node

    def rule(rewritten: Graph, node: Equation) -> Sequence[Atom]:
        if not node.outvars or node.outvars[0] not in found:
            return rewritten.add(node)
        body, inputs, place = found[node.outvars[0]]
        return rewritten.inline(body, rewritten.successors(inputs), place, Graph.add_flat)

    return graph.rewritten(rule) if found else graph
