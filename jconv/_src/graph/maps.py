"""Partition elementwise work and its sums into maps. Norms and activations follow from that.

A map makes all that is needed at one level from the same arrays. Another level begins where a sum,
or any other kind of node, needs its input whole. What lies between is computed again by each map
that reads it, unless it is cheaper that an earlier map stores it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jconv._src.backends.native.runtime.threads import MAX_EXTRAS
from jconv._src.backends.xla import costs
from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core import rates
from jconv._src.core.formula import FUNCTIONS
from jconv._src.graph.elementwise import Elementwise, Small
from jconv._src.graph.graph import Graph
from jconv._src.graph.map_formulas import MapFormula
from jconv._src.graph.nodes import target_at
from jconv._src.options import Options
from jconv._src.planning.choice import cpu_for
from jconv._src.primitives.linear_op import PREFIX
from jconv._src.primitives.maps import MAP, MapCall

MAX_NODES = 128  # Of one map.
# XLA would do these in the loop of the elementwise work beside them.
_FUSED_BY_XLA = ("transpose", "slice", "split", "concatenate", "pad", "rev", "dynamic_slice")


class _Map(NamedTuple):
    level: int
    computed: set[Atom]
    results: list[Atom]
    operands: int


def _connected(items: Iterable[Atom], links: Callable[[Atom], Iterable[Atom]]) -> list[list[Atom]]:
    """The groups of items that share links, each in order."""
    parents: dict[Atom, Atom] = {}

    def find(atom: Atom) -> Atom:
        while (parent := parents.get(atom, atom)) is not atom:
            parents[atom] = atom = parents.get(parent, parent)
        return atom

    items, groups = list(items), defaultdict(list)
    for item in items:
        for link in links(item):
            parents[find(link)] = find(item)
    for item in items:
        groups[find(item)].append(item)
    return list(groups.values())


def _levels(e: Elementwise) -> list[int]:
    """Of each node. Nodes with effects keep their order."""
    levels, of_value, floor = [], defaultdict[Atom, int](int), 0
    for node in e.graph.nodes:
        atoms = jaxprs.variables(node.invars)
        level = max((of_value[atom] + e.waits_for(node, atom) for atom in atoms), default=0)
        if node.effects:
            floor = level = max(level, floor)
        levels.append(level)
        of_value.update(dict.fromkeys(node.outvars, level))
    return levels


class _Planner:
    """Of one connected stretch of elementwise work."""

    def __init__(self, e: Elementwise, levels: Sequence[int], values: Sequence[Atom]) -> None:
        self.e, self.maps = e, list[_Map]()
        self.stored: set[Atom] = set()
        self.makers: dict[Atom, _Map] = {}  # The latest map that has each value in its registers.
        roots = defaultdict(list)
        for atom in values:
            if atom in e.needed:
                roots[levels[e.work[atom].index]].append(atom)
        for level, atoms in sorted(roots.items()):
            for group in _connected(atoms, lambda a: set().union(*e.expression([a], self.stored))):
                self._make(level, group)

    def _make(self, level: int, roots: list[Atom]) -> None:
        e, roots = self.e, [atom for atom in roots if atom not in self.stored]
        if not roots:
            return
        asked = self._worth_storing(roots)
        computed, loaded = e.expression(roots, self.stored | asked)
        smalls = sum(isinstance(read, Small) for atom in computed for read in e.work[atom].reads)
        arrays = len(loaded) + smalls
        if len(computed) > MAX_NODES or arrays + len(roots) > MAX_EXTRAS or not e.strides(computed):
            if len(roots) > 1:
                parts = roots[: len(roots) // 2], roots[len(roots) // 2 :]
            else:  # One node alone always fits.
                parts = [e.ordered(computed)[(len(computed) - 1) // 2]], roots
            for part in parts:
                self._make(level, part)
            return
        for atom in e.ordered(asked & loaded):
            self.makers[atom].results.append(atom)
        self.maps.append(_Map(level, computed, roots, arrays))
        self.stored.update(roots, asked & loaded)
        self.makers.update(dict.fromkeys(computed, self.maps[-1]))

    def _worth_storing(self, roots: list[Atom]) -> set[Atom]:
        """The values that earlier maps should keep for these."""
        e, asked = self.e, set[Atom]()

        def cycles(asked: set[Atom]) -> float:
            computed, loaded = e.expression(roots, _Either(self.stored, asked))
            moved = sum(a.aval.dtype.itemsize * (1 + 2 * (a in asked)) for a in loaded)
            arithmetic = sum(e.work[atom].cycles for atom in computed) / rates.USUAL_LANES
            return arithmetic + moved / rates.STREAMED_BYTES_PER_CYCLE

        def can_be_kept(atom: Atom) -> bool:
            maker = self.makers.get(atom)
            has_room = maker and maker.operands + len(maker.results) + len(asked) < MAX_EXTRAS
            return bool(has_room) and e.readers[atom] > 1 and atom not in roots

        while True:
            computed, _ = e.expression(roots, _Either(self.stored, asked))
            options = [asked | {atom} for atom in e.ordered(filter(can_be_kept, computed))]
            if (best := min([asked, *options], key=cycles)) is asked:
                return asked
            asked = best


class _Either(NamedTuple):
    first: set[Atom]
    second: set[Atom]

    def __contains__(self, atom: object) -> bool:
        return atom in self.first or atom in self.second


def _node(e: Elementwise, planned: _Map, options: Options) -> Equation:
    """It makes the same variables as the nodes that it stands for."""
    written = MapFormula(e, planned.computed, planned.results)
    call = MapCall(written.problem, tuple(atom.aval for atom in planned.results), options)
    place = e.work[planned.results[0]].node
    return place.replace(
        primitive=MAP, params={"call": call}, invars=written.inputs, outvars=planned.results
    )


def _may_gain(e: Elementwise, values: Sequence[Atom]) -> bool:
    """XLA's own loops are as quick at plain arithmetic. A map computes in one dtype."""
    works = [e.work[atom] for atom in values]
    atoms = [atom for work in works for atom in (*work.node.invars, *work.node.outvars)]
    if len({a.aval.dtype == "float64" for a in atoms if a.aval.dtype != bool}) > 1:
        return False
    return any(w.kept is not None or w.node.primitive.name in FUNCTIONS for w in works)


def _cycles_around(e: Elementwise, values: Sequence[Atom]) -> float:
    """What XLA's work beside the maps loses when it cannot be fused with theirs."""
    inputs = {atom for value in values for atom in e.work[value].inputs}
    sources = {atom: e.graph.producer(atom) for atom in inputs}
    copied = [a for a, node in sources.items() if node and node.primitive.name in _FUSED_BY_XLA]
    # XLA can update an argument, or a loop's state, in place.
    updated = [atom for atom in values if atom in e.outputs and e.is_computed(atom)]
    copied += updated[: sum(node is None for node in sources.values())]
    moved = 2 * sum(atom.aval.size * atom.aval.dtype.itemsize for atom in copied)
    searched = sum(atom.aval.size for atom in inputs & e.searched)
    copying = moved / rates.BYTES_PER_CYCLE / rates.USUAL_WORKERS
    return copying + searched * rates.XLA_LONE_MAXIMUM_CYCLES


def _are_cheaper(nodes: Sequence[Equation], around: float, lowering: Lowering) -> bool:
    """All of a stretch is taken or none, since XLA would round its values differently."""
    calls = [node.params["call"] for node in nodes]
    native = sum(call.plan(lowering.at(nodes[0])).cost + rates.CALL_CYCLES for call in calls)
    cpu = cpu_for(target_at(nodes[0], lowering), calls[0].options)
    assert cpu is not None
    return native + around < sum(costs.map_cycles(call.problem, cpu) for call in calls)


def take_maps(graph: Graph, wanted: Mapping[Atom, Options], lowering: Lowering) -> Graph:
    """`wanted` has the results of the accelerated nodes, with their options."""
    in_memory = [*graph.inputs]
    for node in graph.nodes:
        if node.primitive.name.startswith(PREFIX) or node.primitive.name == "dot_general":
            in_memory += [*node.invars, *node.outvars]
    # XLA may never hold a larger value whole, and a map might make it.
    largest = max(
        (n for a in in_memory if isinstance(n := getattr(a.aval, "size", 0), int)), default=0
    )

    def is_wanted(node: Equation) -> bool:
        return bool(node.outvars) and node.outvars[0] in wanted

    e = Elementwise(graph, is_wanted)
    levels, placed = _levels(e), defaultdict(list)
    for values in _connected(e.work, lambda atom: e.work[atom].inputs):
        first, options = e.work[values[0]], wanted[values[0]]
        if first.size > largest or not _may_gain(e, values):
            continue
        if not cpu_for(target_at(first.node, lowering), options):
            continue
        maps = _Planner(e, levels, values).maps
        nodes = [_node(e, planned, options) for planned in maps]
        if _are_cheaper(nodes, _cycles_around(e, values), lowering):
            for planned, node in zip(maps, nodes, strict=True):
                placed[planned.level].append(node)
    if not placed:
        return graph
    by_level = defaultdict(list)
    for level, node in zip(levels, graph.nodes, strict=True):
        by_level[level].append(node)
    mapped = Graph(graph.source)
    for level, nodes in sorted(by_level.items()):
        for node in nodes:
            mapped.copy(node, Graph.add)
        for node in placed[level]:
            for again in [node, *(alias for atom in node.outvars for alias in e.aliases[atom])]:
                mapped.copy(again, lambda g, n: g.add(jaxprs.with_new_results(n)))
    return mapped.closed(graph.outputs)
