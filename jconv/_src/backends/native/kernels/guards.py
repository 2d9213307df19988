"""Decide where in the data Winograd's rounding could be seen, so that the direct sum runs there.

Winograd mixes all cells of a patch into each of its outputs, and cancels them only up to rounding.
That is harmless where they are of one size. It is not beside exact zeros, infinities and huge fill
values, or where equal windows must give equal bits.

Magnitudes are compared as the bits of float32s, which order as the numbers do, with NaN on top.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, NamedTuple

from jconv._src.backends.native.codegen.ir import (
    Function,
    Operand,
    Pointer,
    Type,
    Value,
    Variable,
    dot,
)
from jconv._src.backends.native.codegen.routine import Body, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Simd, Vectors
from jconv._src.backends.native.kernels.tiles import Boxes, Six, Tile, Walk
from jconv._src.core.geometry import Ints


def factor(exponent: int) -> int:
    """The difference of two magnitudes, of which one is 2^exponent times the other."""
    return exponent << 23


def magnitude(exponent: int) -> int:
    return factor(127 + exponent)


MAGNITUDE = 0x7FFFFFFF
MAX_SPREAD = factor(6)
MAX_MAGNITUDE = magnitude(100)  # The transform of more might overflow.
PADDING = -1

Patches = Annotated[Table, 5]  # Offsets in source and target; the positions left on each axis.


@dataclass(frozen=True)
class Measure(Routine):
    """Writes each staged cell's largest magnitude over the channels, at its offset in vectors.

    Returns the largest of all.
    """

    simd: Static[Simd]
    boxes: Boxes
    counts: Ints  # Of a box.
    strides: Ints
    gaps: Ints
    sizes: Ints  # Of the source.
    padding: int  # The magnitude that stands for a cell outside it.

    def emit(self, f: Body, source: Pointer, magnitudes: Pointer, origin: Six) -> None:
        lanes, (_, channels, *counts) = self.simd.lanes, self.counts
        highest = f.variable(f.literal(Type("i32"), 0))
        for number, corner in self.boxes.corners(origin):
            for index in f.loops(counts):
                at = number * self.boxes.bytes // 4 + dot(index, self.strides[2:])
                largest = f.variable(f.literal(Type("i32", lanes), 0))
                for channel in f.loop(0, channels, lanes):
                    bits = (source.to("int32") + at + channel).load(lanes)
                    largest.set(f.maximum(largest.get(), bits & MAGNITUDE))
                exists = f.word(1) > 0
                axes = zip(corner[2:], index, self.gaps[2:], self.sizes[2:], strict=True)
                for start, i, gap, size in axes:
                    exists &= (start + i * gap >= 0) & (start + i * gap < size)
                outside = f.word(self.padding).cast("trunc", "i32")
                found = f.where(exists, largest.get().reduce("smax"), outside)
                magnitudes.to("int32")[at // lanes] = found
                highest.set(f.maximum(highest.get(), found))
        f.leave(highest.get())


class Reads(NamedTuple):
    """What one phase reads of the source, as offsets in vectors."""

    cells: Table  # Of a patch.
    # Of a window: each tap, then the first tap of its line along each axis. An axis without a
    # second tap repeats another axis. The last tap comes first.
    lines: Table


class Sorted(NamedTuple):
    patches: Table  # Those that Winograd may compute.
    positions: Table  # Of the other patches.


@dataclass(frozen=True)
class Sorter:
    """Lists a tile's patches. With a dilation, the outputs of one lie that far apart."""

    simd: Static[Simd]
    keeps_ties: Static[bool]
    outputs: Ints  # Of a patch, on four axes.
    spacing: Ints
    channels: int
    magnitudes_at: int  # In the workspace, which starts with the positions.
    patches_at: int

    def lists(self, tile: Tile, patches: Operand, positions: Operand) -> Sorted:
        """Of these lengths."""
        return Sorted(
            Table((tile.workspace + self.patches_at).to("int64"), patches, 5),
            Table(tile.workspace.to("int64"), positions, 2),
        )

    def sort(
        self, f: Body, tile: Tile, walk: Walk, counts: Sequence[Value], reads: Reads, limit: Operand
    ) -> Sorted:
        """Winograd gets only patches whose magnitudes are below the limit."""
        (patches, positions), lanes = self.lists(tile, 0, 0), self.simd.lanes
        magnitudes = (tile.workspace + self.magnitudes_at).to("int32")
        kept, direct = f.variable(0), f.variable(0)
        spans = list(map(operator.mul, self.outputs, self.spacing))

        def sort_patch(first: Sequence[Value]) -> None:
            left = list(map(operator.sub, counts, first))
            source, target = dot(first, walk.source[2:]), dot(first, walk.target[2:])

            def outputs() -> Iterator[tuple[Value, Value]]:
                for at in f.loops(list(map(f.minimum, left[1:], spans[1:])), self.spacing[1:]):
                    yield source + dot(at, walk.source[3:]), target + dot(at, walk.target[3:])

            def keep() -> None:
                patches.set_row(kept.get(), source, target, *left[1:])
                kept.set(kept.get() + 1)

            def leave_to_direct_sum() -> None:
                for offsets in outputs():
                    positions.set_row(direct.get(), *offsets)
                    direct.set(direct.get() + 1)

            low, high = _range(magnitudes + source // lanes, reads.cells)
            is_even = (high - low <= MAX_SPREAD) & ((low > 0) | high.equals(0))
            is_safe = f.variable(is_even & (f.word(high) < limit))
            if self.keeps_ties:
                with f.when(is_safe.get() & (high > 0)):  # Zeros stay zeros.
                    for at, _ in outputs():
                        window = tile.source.to(self.simd.dtype) + at, magnitudes + at // lanes
                        self._rule_out_ties(f, *window, reads.lines, is_safe)
            f.choose(is_safe.get(), keep, leave_to_direct_sum)

        for first in self._starts(f, counts, spans):
            sort_patch(first)
        return self.lists(tile, kept.get(), direct.get())

    def _rule_out_ties(
        self, f: Body, window: Pointer, magnitudes: Pointer, lines: Table, is_safe: Variable
    ) -> None:
        """A window that is constant along an axis may equal its neighbour there."""
        v, (last, *firsts) = Vectors(f, self.simd), lines.row(0)
        suspects = [magnitudes[last].equals(magnitudes[first]) for first in firsts]
        with f.when(reduce(operator.or_, suspects)):
            for axis in f.loop(1, lines.width, only_while=is_safe.get):
                is_constant = f.flag(True)
                for channel in f.loop(0, self.channels, v.lanes, only_while=is_constant.get):
                    for tap in f.loop(0, lines.length, only_while=is_constant.get):
                        cells = (lines.start[tap * lines.width + column] for column in (0, axis))
                        a, b = (v.read(window + cell * v.lanes + channel) for cell in cells)
                        is_constant.set(a.equals(b).reduce("and"))
                is_safe.set(~is_constant.get())

    def _starts(
        self, f: Function, counts: Sequence[Value], spans: Sequence[Value]
    ) -> Iterator[list[Value]]:
        for block in f.loops(counts, spans):
            shifts = [
                f.minimum(d, n - i) for d, n, i in zip(self.spacing, counts, block, strict=True)
            ]
            for shift in f.loops(shifts):
                yield list(map(operator.add, block, shift))


def _range(magnitudes: Pointer, cells: Table) -> tuple[Value, Value]:
    """In vectors, whose minimum takes one cycle where a scalar's takes two."""
    f, bits = magnitudes.f, Type("i32", 4)
    least, most = f.variable(f.literal(bits, MAGNITUDE)), f.variable(f.literal(bits, 0))
    for (offset,) in cells.rows():
        found = magnitudes[offset].splat(bits.lanes)
        least.set(least.get().apply("umin", found))  # PADDING wins neither.
        most.set(most.get().apply("smax", found))
    return least.get().reduce("umin"), most.get().reduce("smax")
