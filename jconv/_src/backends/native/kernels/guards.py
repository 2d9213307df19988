"""Decide where Winograd's rounding could be seen, so that the direct sum runs there instead.

Winograd mixes all cells of a patch into each of its outputs, and cancels them only up to rounding.
That is harmless where they are of one size. It is not beside exact zeros, infinities and huge fill
values, under a mask, or where a result must not be negative.

Magnitudes are compared as the bits of float32s, which order as the numbers do, with NaN on top.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, NamedTuple

from jconv._src.backends.native.codegen.ir import Function, Operand, Pointer, Type, Value, dot
from jconv._src.backends.native.codegen.routine import Body, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Simd, Vectors
from jconv._src.backends.native.kernels.tiles import Boxes, Six, Tile, Walk
from jconv._src.core.geometry import Ints

MAGNITUDE = 0x7FFFFFFF
MAX_SPREAD = 6 << 23  # A factor of 2^6.
MAX_MAGNITUDE = (127 + 100) << 23  # 2^100. The transform of more might overflow.
PADDING = -1

Patches = Annotated[Table, 5]  # Offsets in source and target; the positions left on each axis.


@dataclass(frozen=True)
class Measure(Routine):
    """Writes each staged cell's largest magnitude over the channels, at its offset in vectors."""

    simd: Static[Simd]
    boxes: Boxes
    counts: Ints  # Of a box.
    strides: Ints
    gaps: Ints
    sizes: Ints  # Of the source.
    padding: int  # The magnitude that stands for a cell outside it.

    def emit(self, f: Body, source: Pointer, magnitudes: Pointer, origin: Six) -> None:
        lanes, (_, channels, *counts) = self.simd.lanes, self.counts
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
                magnitudes.to("int32")[at // lanes] = f.where(
                    exists, largest.get().reduce("smax"), outside
                )


class Sorted(NamedTuple):
    patches: Table  # Those that Winograd may compute.
    positions: Table  # All of them, starting with those of the other patches.
    direct: Value  # The count of those.


@dataclass(frozen=True)
class Sorter:
    """Lists a tile's patches. With a dilation, the outputs of one lie that far apart."""

    outputs: Ints  # Of a patch, on four axes.
    spacing: Ints
    magnitudes_at: int  # In the workspace, which starts with the positions.
    patches_at: int

    def sort(
        self, tile: Tile, walk: Walk, counts: Sequence[Value], cells: Table, lanes: int
    ) -> Sorted:
        """`cells` has the offset in vectors of each cell that a patch reads."""
        f = tile.workspace.f
        positions = Table(tile.workspace.to("int64"), prod(counts), 2)
        patches = Table((tile.workspace + self.patches_at).to("int64"), 0, 5)
        magnitudes = (tile.workspace + self.magnitudes_at).to("int32")
        kept, front, back = f.variable(0), f.variable(0), f.variable(positions.length)
        spans = list(map(operator.mul, self.outputs, self.spacing))
        for first in self._starts(f, counts, spans):
            left = list(map(operator.sub, counts, first))
            source, target = dot(first, walk.source[2:]), dot(first, walk.target[2:])
            is_even = _is_even(magnitudes + source // lanes, cells)
            patches.set_row(kept.get(), source, target, *left[1:])
            kept.set(kept.get() + f.word(is_even))
            for at in f.loops(list(map(f.minimum, left[1:], spans[1:])), self.spacing[1:]):
                back.set(back.get() - f.word(is_even))
                offsets = source + dot(at, walk.source[3:]), target + dot(at, walk.target[3:])
                positions.set_row(f.where(is_even, back.get(), front.get()), *offsets)
                front.set(front.get() + f.word(~is_even))
        return Sorted(patches._replace(length=kept.get()), positions, front.get())

    def _starts(
        self, f: Function, counts: Sequence[Value], spans: Sequence[Value]
    ) -> Iterator[list[Value]]:
        for block in f.loops(counts, spans):
            shifts = [
                f.minimum(d, n - i) for d, n, i in zip(self.spacing, counts, block, strict=True)
            ]
            for shift in f.loops(shifts):
                yield list(map(operator.add, block, shift))


def _is_even(magnitudes: Pointer, cells: Table) -> Value:
    f = magnitudes.f
    least, most = (f.variable(f.literal(Type("i32"), first)) for first in (MAGNITUDE, 0))
    for (offset,) in cells.rows():
        least.set(least.get().apply("umin", magnitudes[offset]))  # PADDING wins neither.
        most.set(most.get().apply("smax", magnitudes[offset]))
    low, high = least.get(), most.get()
    return (high - low <= MAX_SPREAD) & (high < MAX_MAGNITUDE) & ((low > 0) | high.equals(0))


def needs_direct_sum(
    v: Vectors, panel: Pointer, channels: Operand, taps: Table, stride: Operand, made: Value
) -> Value:
    """Whether a tap is zero throughout, a made channel is never negative, or a weight is huge."""
    f, bits, zeros = v.f, panel.to("int32"), v.f.literal(Type("i32", v.lanes), 0)
    found = f.variable(f.word(0) > 0)
    for column in f.loop(0, made, v.lanes):
        least, most = f.variable(zeros), f.variable(zeros)
        for channel in f.loop(0, channels):
            for (tap,) in taps.rows():
                weights = (bits + channel * stride + tap + column).load(v.lanes)
                negative = f.where(weights.view("float") < 0, weights, 0)
                least.set(least.get() | negative)
                most.set(f.maximum(most.get(), weights & MAGNITUDE))
        is_bad = (least.get().equals(0) & (most.get() > 0)) | (most.get() >= MAX_MAGNITUDE)
        found.set(found.get() | is_bad.reduce("or"))
    for (tap,) in taps.rows():
        found.set(found.get() | _is_blank(v, bits + tap, channels, stride, made))
    return found.get()


def _is_blank(v: Vectors, tap: Pointer, channels: Operand, stride: Operand, made: Value) -> Value:
    """Stops at the first channel with a weight that is not 0."""
    f = v.f
    is_blank, channel = f.variable(f.word(1) > 0), f.variable(0)
    with f.repeat_while(lambda: is_blank.get() & (channel.get() < channels)):
        for column in f.loop(0, made, v.lanes):
            magnitudes = (tap + channel.get() * stride + column).load(v.lanes) & MAGNITUDE
            is_blank.set(is_blank.get() & magnitudes.reduce("or").equals(0))
        channel.set(channel.get() + 1)
    return is_blank.get()
