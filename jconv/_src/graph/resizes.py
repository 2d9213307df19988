"""Read `jax.image.resize` and its gradient as jconv's own resampling.

On each axis it multiplies by a dense matrix, or it gathers or scatters. Where the matrix or the
indices follow from constants alone, they are computed now.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jconv._src.compat import is_symbolic, jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.compat.primitives import Lowering
from jconv._src.compat.shards import like_result
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import Ints
from jconv._src.core.resampling import Taps
from jconv._src.graph.fold import constant_of
from jconv._src.graph.graph import Graph
from jconv._src.graph.nodes import has_a_plan, is_native
from jconv._src.options import Options
from jconv._src.primitives.sampling import resampled

RESIZE_WORK = ("dot_general", "gather", "scatter-add")
_NAME = "_resize"  # Of the jitted function inside jax.image.resize.


def is_resize(part: Equation | Jaxpr) -> bool:
    """Of a node or a whole program. Other products stay as they are, and pass on every NaN."""
    if hasattr(part, "primitive"):
        return part.primitive.name == "jit" and part.params["name"] == _NAME
    return jaxprs.opened(part).debug_info.func_name == _NAME


class _Step(NamedTuple):
    """A node that resamples one axis of its data, and may move that axis."""

    data: int  # Among its inputs.
    constant: int
    axis: int
    place: int  # Of that axis in the result.
    taps_of: Callable[[np.ndarray], Taps | None]


class _Chain(NamedTuple):
    """A value as a resampled source, transposed."""

    source: Atom
    taps: Mapping[int, Taps]
    axes: Ints  # The source's, in the value's order.


def _of_matrix(summed_axis: int, matrix: np.ndarray) -> Taps | None:
    matrix = np.moveaxis(matrix, summed_axis, 0)
    cells, results = np.nonzero(matrix)
    weights = matrix[cells, results].astype(float)
    size, count = matrix.shape
    return (
        Taps.of_entries(size, count, results, cells, weights)
        if np.isfinite(weights).all()
        else None
    )


def _of_indices(size: int, indices: np.ndarray) -> Taps | None:
    is_plain = ((indices >= 0) & (indices < size)).all() and (np.diff(indices[:, 0]) >= 0).all()
    return Taps.of(size, indices, np.ones(indices.shape)) if is_plain else None


def _product(node: Equation, constants: set[Atom]) -> _Step | None:
    summed, batch = node.params["dimension_numbers"]
    for side, matrix in enumerate(node.invars):
        if jaxprs.variables([matrix]) and matrix in constants and matrix.aval.ndim == 2:
            if any(batch) or len(summed[0]) != 1:
                return None
            place = side * (node.outvars[0].aval.ndim - 1)
            return _Step(
                1 - side, side, summed[1 - side][0], place, partial(_of_matrix, summed[side][0])
            )
    return None


def _indexing(graph: Graph, node: Equation, constants: set[Atom]) -> _Step | None:
    """Whole slices along one axis, which a scatter adds to zeros."""
    (whole, indices, *updates), numbers = node.invars, node.params["dimension_numbers"]
    kept, dropped, indexed, *batching = numbers
    parts = (updates or node.outvars)[0].aval.shape
    if not jaxprs.variables([indices]) or indices not in constants or any(batching):
        return None
    if len(indexed) != 1 or dropped != indexed or indices.aval.shape[1:] != (1,):
        return None
    (axis,), (place,) = indexed, set(range(len(parts))) - set(kept)
    if [parts[n] for n in kept] != [n for a, n in enumerate(whole.aval.shape) if a != axis]:
        return None
    size = whole.aval.shape[axis]
    if not updates:
        return _Step(0, 1, axis, place, lambda cells: _of_indices(size, cells))
    if constant_of(graph, whole) != 0:
        return None
    return _Step(2, 1, place, axis, lambda cells: (t := _of_indices(size, cells)) and t.transposed)


def _constants(graph: Graph) -> set[Atom]:
    found: set[Atom] = set()
    for node in graph.nodes:
        # The only jaxpr in a scatter is its addition.
        has_a_body = any(jaxprs.inner_jaxprs(node)) and node.primitive.name != "scatter-add"
        is_pure = not (node.effects or has_a_body or node.primitive.name == "axis_index")
        if is_pure and found.issuperset(jaxprs.variables(node.invars)):
            found.update(node.outvars)
    return found


def _steps(graph: Graph, wanted: Mapping[Atom, Options]) -> dict[Atom, tuple[_Step, Taps]]:
    """By the results of the nodes."""
    constants, found = _constants(graph), []
    for node in graph.nodes:
        if node.outvars and (result := node.outvars[0]) in wanted and result not in constants:
            is_product = node.primitive.name == "dot_general"
            step = _product(node, constants) if is_product else _indexing(graph, node, constants)
            types = [result.aval, node.invars[step.data].aval] if step else []
            if step and all(
                t.dtype.name in FLOATS and not is_symbolic(*t.shape) and t.size for t in types
            ):
                found.append((result, step, node.invars[step.constant]))
    atoms = list(dict.fromkeys(atom for *_, atom in found))
    values = dict(
        zip(atoms, jaxprs.compute_now(graph.nodes_for(atoms), atoms) if atoms else (), strict=True)
    )
    return {r: (step, taps) for r, step, atom in found if (taps := step.taps_of(values[atom]))}


def take_resizes(graph: Graph, wanted: Mapping[Atom, Options], lowering: Lowering) -> Graph:
    """`wanted` has the results of the nodes inside a resize, with their options."""
    steps = _steps(graph, wanted) if wanted else {}
    chains: dict[Atom, tuple[_Chain, Options]] = {}

    def is_open(atom: Atom) -> bool:
        """Whether the node that reads it may join its chain."""
        return not jaxprs.is_literal(atom) and atom in chains and len(graph.users[atom]) == 1

    def chain_of(atom: Atom, axis: int | None = None) -> _Chain:
        """One that leaves this axis of the value as it is."""
        source = graph.producer(atom)
        if is_open(atom):
            chain, _ = chains[atom]
            if axis is None or chain.axes[axis] not in chain.taps:
                return chain
        elif source is not None and source.primitive.name == "transpose":
            order = source.params["permutation"]
            chain = chain_of(source.invars[0], None if axis is None else order[axis])
            return chain._replace(axes=tuple(chain.axes[n] for n in order))
        return _Chain(atom, {}, tuple(range(atom.aval.ndim)))

    originals = {node.outvars[0]: node.invars for node in graph.nodes if node.outvars}

    def rule(rewritten: Graph, node: Equation) -> Sequence[Atom]:
        result: Atom = node.outvars[0] if node.outvars else None
        if result in steps:
            (step, taps), options = steps[result], wanted[result]
            chain = chain_of(originals[result][step.data], step.axis)
            axes = list(chain.axes)
            axes.insert(step.place, axis := axes.pop(step.axis))
            chain = _Chain(chain.source, {**chain.taps, axis: taps}, tuple(axes))
        elif node.primitive.name == "transpose" and is_open(given := originals[result][0]):
            chain, options = chain_of(result), chains[given][1]
        else:
            return rewritten.add(node)
        inputs = rewritten.successors([chain.source])
        body = jaxprs.trace_at(_function(chain, result.aval, options), inputs, node)
        if not all(
            is_native(own, lowering) for own in jaxprs.all_equations(body) if has_a_plan(own)
        ):
            return rewritten.add(node)
        chains[result] = chain, options
        return rewritten.inline(body, inputs, node, Graph.add_flat)

    return graph.rewritten(rule) if steps else graph


def _function(chain: _Chain, result: Any, options: Options) -> Callable[..., Array]:
    def run(x: Array) -> Array:
        return lax.transpose(resampled("resize", x, chain.taps, result.dtype, options), chain.axes)

    return like_result(run, result)
