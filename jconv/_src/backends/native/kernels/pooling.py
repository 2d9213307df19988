"""Pool a tile, or spread a gradient over it, with vectors along its channels."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import (
    Operand,
    Pointer,
    Value,
    Variable,
    dot,
    unravel,
)
from jconv._src.backends.native.codegen.long_sums import LongSums, SumBlocks
from jconv._src.backends.native.codegen.routine import Array2D, Body, Child, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors
from jconv._src.backends.native.kernels.prefetch import Prefetcher, clear_lines
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, DEPTH, WIDTH
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.core.pooling import Span


@dataclass(frozen=True)
class Access:
    """How a task reaches its tile of one array: through a copy in scratch, or in place."""

    buffer: Static[int]
    copy: Child | None
    lines: Child  # Lists the tile's cache lines.
    strides: Ints
    scratch: int

    def start(self, f: Body, origin: Sequence[Operand], dtype: str) -> Pointer:
        if self.copy is None:
            return f.buffer(self.buffer, dtype) + dot(origin, self.strides)
        return (f.private + self.scratch).to(dtype)

    def move(self, f: Body, tile: Pointer, origin: Sequence[Operand]) -> None:
        if self.copy is not None:
            self.copy(f.buffer(self.buffer), tile, f.words(origin))

    def list_lines(self, f: Body, origin: Sequence[Operand]) -> None:
        self.lines(f.buffer(self.buffer), f.words(origin))


class Place(NamedTuple):
    """Of a task: its windows on each axis, and three origins."""

    counts: Sequence[Value]
    window: list[Operand]
    cell: list[Operand]
    result: list[Operand]


class Taps(NamedTuple):
    """Of one window on one axis."""

    inside: Lanes  # The taps that lie inside the image,
    owned: Lanes  # and those inside the task's tile of the gradient.
    total: Value
    cell: Value  # Of tap 0.
    counted: Value  # By a mean.


class PlacedWindow(NamedTuple):
    """Its pointers are to tap 0 in the image and in the gradient, and to its own value."""

    image: Pointer
    gradient: Pointer
    value: Pointer
    # Offsets from the first two; -1 for a cell that is not there. To find a maximum, the second
    # counts cells of the whole image.
    taps: Table
    divisor: Value
    cell: Value  # Of tap 0, in the same count.


@dataclass(frozen=True)
class Pool(Routine):
    """A task makes one tile of the result. For a gradient it visits each window that touches it."""

    simd: Static[Simd]
    reduction: Static[str]
    finds: Static[bool]  # It makes the index of each maximum.
    vectors: Static[int]  # Taken at a time.
    sum_blocks: Static[SumBlocks | None]
    spans: tuple[Span, ...]
    tiles: tuple[Array2D, ...]  # For each axis: first window, windows, first cell, first result.
    tile: Ints  # Of the result.
    sizes: Ints
    grid: Ints  # Of tiles: along the batch, the channels and the three axes.
    image: Access | None
    windows: Access
    gradient: Access | None
    taps_at: int  # In scratch.
    prefetched_lines: int  # At most.

    def _place(self, f: Body, task: Value) -> Place:
        example, block, *index = unravel(task, self.grid)
        lead = [0, block * self.tile[CHANNEL], example * self.tile[BATCH]]
        firsts, counts, cells, results = zip(*map(Table.row, self.tiles, index), strict=True)
        return Place(counts, *([*lead, *spatial] for spatial in (firsts, cells, results)))

    def emit(self, f: Body, task: Value) -> None:
        v, here, following = Vectors(f, self.simd), self._place(f, task), self._place(f, task + 1)
        extent = list(map(f.minimum, self.tile, map(operator.sub, self.sizes, here.result)))
        clear_lines(f, self.prefetched_lines)
        sources = [(self.image, "cell"), (self.windows if self.gradient else None, "window")]
        for access, origin in sources:
            if access is not None:
                access.move(
                    f, access.start(f, getattr(here, origin), v.simd.dtype), getattr(here, origin)
                )
                access.list_lines(f, getattr(following, origin))
        output = self.gradient or self.windows
        output.list_lines(f, following.result)
        result = output.start(f, here.result, v.simd.dtype)
        prefetcher, step = Prefetcher(f), self.vectors * v.lanes
        if self.gradient:
            for index in f.loops(extent[BATCH:]):
                for channel in f.loop(0, extent[CHANNEL], step):
                    for at in self._side_by_side(
                        result + channel + dot(index, output.strides[BATCH:])
                    ):
                        at.store(v.constant(0))
        visits = extent[BATCH] * prod(here.counts) * ceil_div(extent[CHANNEL], step)
        rate = ceil_div(prefetcher.left(), f.maximum(visits, 1))
        for window in self._windows(f, here, extent):
            for channel in f.loop(0, extent[CHANNEL], step):
                prefetcher.fetch_about(rate)
                moved = PlacedWindow._make(
                    [*(pointer + channel for pointer in window[:3]), *window[3:]]
                )
                (self._spread if self.gradient else self._reduce)(v, moved)
        output.move(f, result, here.result)

    def _taps(
        self, f: Body, axis: int, window: Value, here: Place, extent: Sequence[Value]
    ) -> Taps:
        span = self.spans[axis - DEPTH]
        # As Span's own, but without a division where the stride is whole.
        start = f.ceil_div(window * span.stride + 1, span.shares) - 1 - span.before
        stop = f.ceil_div((window + 1) * span.stride, span.shares) + span.overhang - span.before

        def before(cell: Operand) -> Value:
            return f.ceil_div(f.clamp(cell, start, stop) - start, span.dilation)

        inside = owned = Lanes(before(0), before(span.size))
        if self.gradient:
            owned = Lanes(before(here.result[axis]), before(here.result[axis] + extent[axis]))
        counted = f.clamp(stop, *span.counted) - f.clamp(start, *span.counted)
        return Taps(inside, owned, before(stop), start, f.maximum(counted, 1))

    def _windows(self, f: Body, here: Place, extent: Sequence[Value]) -> Iterator[PlacedWindow]:
        """The list of taps is made again only where a border changes it."""
        listed, dtype = Table((f.private + self.taps_at).to("int64"), 0, 2), self.simd.dtype
        for example, *outer in f.loops((extent[BATCH], *here.counts[:2])):
            rows = [
                self._taps(f, axis, here.window[axis] + i, here, extent)
                for axis, i in enumerate(outer, DEPTH)
            ]
            length, known = f.variable(0), [f.variable(-1) for _ in range(4)]
            for i in f.loop(0, here.counts[2]):
                taps = [*rows, last := self._taps(f, WIDTH, here.window[WIDTH] + i, here, extent)]
                bounds = list(zip(known, (*last.inside, *last.owned), strict=True))
                with f.when(~reduce(operator.and_, [old.get().equals(new) for old, new in bounds])):
                    length.set(self._list(f, listed, taps))
                    for old, new in bounds:
                        old.set(new)

                def at(access: Access | None, origin: list[Operand], index: list[Value]) -> Pointer:
                    access = access or self.windows
                    steps = [example, *map(operator.sub, index, origin[DEPTH:])]  # noqa: B023
                    return access.start(f, origin, dtype) + dot(steps, access.strides[BATCH:])

                cells = [axis.cell for axis in taps]
                yield PlacedWindow(
                    at(self.image, here.cell, cells),
                    at(self.gradient, here.result, cells),
                    at(
                        self.windows,
                        here.window,
                        list(map(operator.add, here.window[DEPTH:], [*outer, i])),
                    ),
                    listed._replace(length=length.get()),
                    f.word(prod(axis.counted for axis in taps)).cast(
                        "sitofp", self.simd.type.element
                    ),
                    self._flat(cells),
                )

    def _flat(self, cells: Sequence[Operand]) -> Value:
        (depth, row, column), (_, height, width) = cells, self.spans
        return (depth * height.size + row) * width.size + column

    def _list(self, f: Body, table: Table, taps: Sequence[Taps]) -> Value:
        ranges = [Lanes(0, n.total) if self.reduction == "lax_max" else n.inside for n in taps]
        length = f.variable(0)
        for index in f.loops([high - low for low, high in ranges]):
            index = [i + low for i, (low, _) in zip(index, ranges, strict=True)]
            cells = [i * span.dilation for i, span in zip(index, self.spans, strict=True)]
            offsets = []
            for access, name in [(self.image, "inside"), (self.gradient, "owned")]:
                bounds = zip(index, (getattr(n, name) for n in taps), strict=True)
                exists = reduce(
                    operator.and_, [(i >= low) & (i < high) for i, (low, high) in bounds]
                )
                offsets.append(
                    f.where(exists, dot(cells, access.strides[DEPTH:]), -1) if access else -1
                )
            table.set_row(length.get(), offsets[0], self._flat(cells) if self.finds else offsets[1])
            length.set(length.get() + 1)
        return length.get()

    def _side_by_side(self, start: Pointer) -> list[Pointer]:
        return [start + n * self.simd.lanes for n in range(self.vectors)]

    def _largest(self, v: Vectors, window: PlacedWindow) -> list[tuple[Variable, Variable]]:
        """Each vector's maximum, and the tap that has it: its number, or if it `finds` its cell."""
        f = v.f

        def name(number: Operand) -> Value:
            label = window.cell + window.taps.row(number)[1] if self.finds else f.word(number)
            return label.cast("trunc", "i32").splat(v.lanes)

        bests = [(Variable(v.constant(-inf)), Variable(name(0))) for _ in range(self.vectors)]

        def compare(number: Value, values: Sequence[Value]) -> None:
            for (best, tap), value in zip(bests, values, strict=True):
                if self.reduction == "lax_max":
                    wins = ~(best.get() >= value)
                else:
                    wins = (value > best.get()) | ~value.equals(value)
                best.set(f.where(wins, value, best.get()))
                tap.set(f.where(wins, name(number), tap.get()))

        for number in f.loop(0, window.taps.length):
            offset = window.taps.row(number)[0]
            with f.when(offset >= 0):
                compare(number, list(map(v.read, self._side_by_side(window.image + offset))))
            with f.when(self.reduction == "lax_max" and offset < 0):
                compare(number, [v.constant(-inf)] * self.vectors)
        return bests

    def _reduce(self, v: Vectors, window: PlacedWindow) -> None:
        if self.finds:
            totals = [Variable(cell.get().view("float")) for _, cell in self._largest(v, window)]
        elif self.reduction == "max":
            totals = [best for best, _ in self._largest(v, window)]
        else:
            totals = list(v.sums(self.vectors))
            long_sums = LongSums(totals, self.sum_blocks)
            for offset, _ in window.taps.rows():
                long_sums.make_room()
                for total, at in zip(
                    totals, self._side_by_side(window.image + offset), strict=True
                ):
                    total.set(total.get() + v.read(at))
            long_sums.close()
        for total, at in zip(totals, self._side_by_side(window.value), strict=True):
            at.store(self._divided(total.get(), window))

    def _divided(self, value: Value, window: PlacedWindow) -> Value:
        return value / window.divisor if self.reduction == "mean" else value

    def _spread(self, v: Vectors, window: PlacedWindow) -> None:
        f = v.f
        shares = [self._divided(v.read(at), window) for at in self._side_by_side(window.value)]
        winners = [tap.get() for _, tap in self._largest(v, window)] if self.image else []
        for number in f.loop(0, window.taps.length):
            offset = window.taps.row(number)[1]
            with f.when(offset >= 0):
                for n, at in enumerate(self._side_by_side(window.gradient + offset)):
                    share = shares[n]
                    if winners:
                        share = f.where(winners[n].equals(number.cast("trunc", "i32")), share, 0)
                    at.store(v.read(at) + share)
