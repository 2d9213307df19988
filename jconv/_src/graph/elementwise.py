"""The large elementwise nodes and sums of a graph, seen through reshapes and broadcasts.

A value is a run of cells in row-major order, whatever its shape. So the nodes of one formula need
only have equally many cells.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from jconv._src.compat import is_symbolic, jaxprs, marks
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.core.dtypes import FLOATS, accumulation_dtype
from jconv._src.core.formula import (
    COMPARISONS,
    cycles_of,
)
from jconv._src.graph.fold import MOVES, constant_of
from jconv._src.graph.graph import Graph
from jconv._src.graph.spans import Spans, common_strides, composed, spans_of
from jconv._src.graph.terms import Spelling, keeps_order, placed_sizes, spelling

MIN_CELLS = 1 << 14  # With fewer, no kernel repays its call.
# JAX's derivative of erfc clears the low bits of a float. In a map, an int32 is a float's bits.
_ON_BITS = {"bitcast_convert_type": ("int32", "float32"), "and": ("bool", "int32")}


class Small(NamedTuple):
    """An array that repeats to fill the cells."""

    atom: Atom
    spans: Spans


class Work(NamedTuple):
    """What one node does with its cells."""

    node: Equation
    index: int  # type: ignore[assignment]
    size: int
    spell: Spelling
    reads: tuple[Atom | Small | float, ...]
    kept: Spans | None  # By a sum.

    @property
    def inputs(self) -> list[Atom]:
        """Those with all the cells."""
        return [read for read in self.reads if not isinstance(read, Small | float)]

    @property
    def cycles(self) -> float:
        return cycles_of(self.node.primitive.name)


def _is_plain(aval: Any, dtypes: Sequence[str] = ("bool", *FLOATS)) -> bool:
    return (
        getattr(getattr(aval, "dtype", None), "name", None) in dtypes
        and not hasattr(aval, "inner_aval")
        and not is_symbolic(*aval.shape)
        and not aval.sharding.mesh.explicit_axes
    )


def _unchanged(term: Any, value: int) -> int:
    return value


def _and_bits(term: Any, *values: int) -> int:
    return term("and_bits", *values)


class Elementwise:
    def __init__(self, graph: Graph, is_wanted: Callable[[Equation], bool]) -> None:
        self.graph = graph
        self.work: dict[Atom, Work] = {}  # By their results, in order.
        self.origins: dict[Atom, Atom] = {}  # Of the values that are only another in a new shape.
        self.aliases: dict[Atom, list[Equation]] = defaultdict(list)  # The nodes that make those.
        self.readers = Counter[Atom]()
        self.compared: set[Atom] = set()
        self.searched: set[Atom] = set()  # For a maximum.
        self.needed: set[Atom] = set()  # In memory, by what is not elementwise work on their cells.
        for index, node in enumerate(graph.nodes):
            atoms = jaxprs.variables(node.invars)
            if atoms and self._is_alias(node):
                self.origins[node.outvars[0]] = origin = self.origin(atoms[0])
                self.aliases[origin].append(node)
                continue
            self.readers.update(set(map(self.origin, atoms)))
            if node.primitive.name == "reduce_max":
                self.searched.update(map(self.origin, atoms))
            if is_wanted(node) and (work := self._work(node, index)):
                self.work[node.outvars[0]] = work
                self.compared.update(work.inputs if node.primitive.name in COMPARISONS else ())
                atoms = [read.atom for read in work.reads if isinstance(read, Small)]
                atoms += [atom for atom in work.inputs if not self.is_computed(atom)]
            self.needed.update(map(self.origin, jaxprs.variables(atoms)))
        self.outputs = set(map(self.origin, jaxprs.variables(graph.outputs)))
        self.readers.update(self.outputs)
        self.needed |= self.outputs

    def origin(self, atom: Atom) -> Atom:
        return self.origins.get(atom, atom)

    def _is_alias(self, node: Equation) -> bool:
        moves = node.primitive.name in (*MOVES, "reduce_sum") and keeps_order(node)
        if not moves or marks.is_annotated(node):
            return False
        old, new = node.invars[0].aval, node.outvars[0].aval
        return _is_plain(old) and _is_plain(new) and (old.size, old.dtype) == (new.size, new.dtype)

    def _work(self, node: Equation, index: int) -> Work | None:
        name, types = node.primitive.name, [atom.aval for atom in (*node.outvars, *node.invars)]
        whole = types[1 if name == "reduce_sum" else 0] if len(types) > 1 else None
        dtypes = _ON_BITS.get(name, ("bool", *FLOATS))
        if whole is None or not _is_plain(whole, dtypes) or whole.size < MIN_CELLS:
            return None
        if not all(_is_plain(kind, dtypes) for kind in types) or marks.is_annotated(node):
            return None
        reals = [kind.dtype for kind in types if kind.dtype.name in FLOATS]
        if len(set(map(accumulation_dtype, reals))) > 1:
            return None
        spell, kept = spelling(node), None
        if name == "reduce_sum" and types[0].size < whole.size:
            axes = node.params["axes"]
            sizes = tuple(1 if axis in axes else n for axis, n in enumerate(whole.shape))
            spell, kept = _unchanged, spans_of(sizes, whole.shape)
        elif name == "bitcast_convert_type" or (name == "convert_element_type" and len(reals) == 2):
            spell = _unchanged
        elif name == "and" and whole.dtype == "int32":
            spell = _and_bits
        if spell is None:
            return None
        reads = tuple(self._read(atom, whole) for atom in node.invars)
        return self._continued(Work(node, index, whole.size, spell, reads, kept))

    def _read(self, atom: Atom, whole: Any) -> Atom | Small | float:
        if atom.aval.dtype != "int32" and (constant := constant_of(self.graph, atom)) is not None:
            return constant
        read = Small(atom, spans_of(atom.aval.shape, whole.shape))
        while not jaxprs.is_literal(read.atom):
            source = self.graph.producer(origin := self.origin(read.atom))
            is_broadcast = source and source.primitive.name == "broadcast_in_dim"
            if not (source and is_broadcast and keeps_order(source)) or marks.is_annotated(source):
                break
            inner = spans_of(placed_sizes(source) or (), origin.aval.shape)
            if (spans := composed(read.spans, inner)) is None:
                break
            read = Small(source.invars[0], spans)
        is_whole = read.atom.aval.size == whole.size and not jaxprs.is_literal(read.atom)
        return self.origin(read.atom) if is_whole else read

    def _continued(self, work: Work) -> Work:
        """A sum of sums, as `vmap` leaves them, is one sum."""
        first = self.work.get(work.inputs[0]) if work.inputs else None
        if work.kept is None or first is None or first.kept is None:
            return work
        if (kept := composed(first.kept, work.kept)) is None:
            return work
        return work._replace(size=first.size, reads=first.reads, kept=kept)

    def is_computed(self, atom: Atom) -> bool:
        """Whether a formula that reads all its cells could make them itself."""
        return atom in self.work and self.work[atom].kept is None

    def waits_for(self, node: Equation, atom: Atom) -> bool:
        """Whether a map may make this input, and must then have stored it."""
        origin, result = self.origin(atom), node.outvars[0] if node.outvars else None
        if origin not in self.work or result in self.origins:
            return False
        if (work := self.work.get(result)) is None or work.size != self.work[origin].size:
            return True
        return origin in work.inputs and not self.is_computed(origin)

    def expression(
        self, roots: Iterable[Atom], stored: Container[Atom]
    ) -> tuple[set[Atom], set[Atom]]:
        """The values to compute for these, and the whole arrays to read."""
        computed, loaded, stack = set(roots), set(), list(roots)
        while stack:
            for atom in self.work[stack.pop()].inputs:
                if atom in computed:
                    continue
                if atom in stored or not self.is_computed(atom):
                    loaded.add(atom)
                else:
                    computed.add(atom)
                    stack.append(atom)
        return computed, loaded

    def ordered(self, values: Iterable[Atom]) -> list[Atom]:
        return sorted(values, key=lambda atom: self.work[atom].index)

    def strides(self, computed: Iterable[Atom]) -> list[int] | None:
        """Of the one shape that suits all that is read and summed, if there is one."""
        works = [self.work[atom] for atom in computed]
        arrays = [read.spans for work in works for read in work.reads if isinstance(read, Small)]
        return common_strides(works[0].size, [*arrays, *(work.kept or () for work in works)])
