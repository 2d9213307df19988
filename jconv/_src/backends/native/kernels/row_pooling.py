"""Pool whole rows of an array as they lie, for data with few channels or with channels first.

The rows of a window are first combined into one line, and then the cells of that line.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf, prod

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, Variable, unravel
from jconv._src.backends.native.codegen.long_sums import Aside, LongSums, SumBlocks
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, Body, Routine, Static
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors
from jconv._src.core.geometry import Ints
from jconv._src.core.pooling import Span

# What the lanes of a vector run along, as the cells of a line are combined.
WINDOWS, TAPS, CHANNELS = "windows", "taps", "channels"
CHAINS = 4  # Of vectors that are combined independently, to hide the latency.


@dataclass(frozen=True)
class RowPool(Routine):
    """The image is (rows, depth, height, width, channels). A task makes a tile of result rows."""

    simd: Static[Simd]
    dtype: Static[str]
    reduction: Static[str]
    along: Static[str]
    pitch: Static[int]  # Along windows: the cells from one lane to the next.
    in_place: Static[bool]  # Each window has one row and no padding, so that row is its line.
    row_blocks: Static[SumBlocks | None]
    tap_blocks: Static[SumBlocks | None]
    spans: tuple[Span, ...]
    taps: int  # Along the width.
    channels: int
    rows: int  # Of the result.
    tile: Ints  # Its rows and its columns.
    column_tiles: int
    scratch: Ints  # The offsets of the line, the totals, the divisors and the line's blocks.

    def _combine(self, total: Value, value: Value) -> Value:
        if self.reduction != "max":
            return total + value
        return total.f.where(value.equals(value), total.f.maximum(value, total), value)

    def _neutral(self, v: Vectors) -> Value:
        return v.constant(-inf if self.reduction == "max" else 0)

    def emit(self, f: Body, task: Value) -> None:
        v, width, channels = Vectors(f, self.simd), self.spans[2], self.channels
        line, totals, divisors = ((f.private + at).to(self.simd.dtype) for at in self.scratch[:3])
        row_tile, column_tile = unravel(task, (0, self.column_tiles))
        first_row, first = row_tile * self.tile[0], column_tile * self.tile[1]
        count = f.minimum(self.tile[1], width.count - first)
        start, stop = _bounds(width, first)[0], _bounds(width, first + count - 1)[1]
        low = f.clamp(start, 0, width.size)
        length = (f.clamp(stop, low, width.size) - low) * channels
        if not self.in_place:  # The padding stays as it is filled here.
            for j in f.loop(0, (stop - start) * channels, v.lanes):
                (line + j).store(self._neutral(v))
        if self.reduction == "mean":
            for i in f.loop(0, count):
                counted = self._real(_counted(width, first + i)).splat(v.lanes)
                for channel in f.loop(0, channels, v.lanes):
                    (divisors + i * channels + channel).store(counted)
        for row in f.loop(first_row, f.minimum(first_row + self.tile[0], self.rows)):
            outer, *windows = unravel(row, (0, self.spans[0].count, self.spans[1].count))
            sources = self._sources(f, outer, windows, low)
            if self.in_place:
                for source in sources:
                    self._across(v, source, totals, count)
            else:
                self._down(v, sources, line + (low - start) * channels, length)
                self._across(v, line, totals, count)
            result = f.buffer(RESULT, self.dtype) + (row * width.count + first) * channels
            rows = self._real(prod(map(_counted, self.spans, windows)))
            for j in f.loop(0, count * channels, v.lanes):
                total = v.read(totals + j)
                if self.reduction == "mean":
                    total /= v.read(divisors + j) * rows
                v.write(result + j, total, count * channels - j)

    def _real(self, count: Value) -> Value:
        return count.cast("sitofp", self.simd.type.element)

    def _sources(
        self, f: Body, outer: Value, windows: Sequence[Value], column: Value
    ) -> Iterable[Pointer]:
        """Each row of the image that a row of windows reads, from a column on."""
        depth, height, width = self.spans
        for plane in _cells(depth, windows[0]):
            for row in _cells(height, windows[1]):
                number = (outer * depth.size + plane) * height.size + row
                yield f.buffer(FIRST, self.dtype) + (number * width.size + column) * self.channels

    def _down(self, v: Vectors, sources: Iterable[Pointer], line: Pointer, length: Value) -> None:
        f, in_line, whole = v.f, v.f.variable(0), length & -v.lanes
        blocks = self.row_blocks

        def asides() -> Iterable[tuple[Aside, Pointer]]:
            if blocks:
                start = (f.private + self.scratch[3]).to(blocks.dtype)
                for j in f.loop(0, length, v.lanes):
                    yield Aside(start + j, v.simd.type), line + j

        def add(source: Pointer | None, is_first: bool) -> None:
            def put(j: Value, value: Value) -> None:
                (line + j).store(value if is_first else self._combine(v.read(line + j), value))

            for j in f.loop(0, whole, v.lanes):
                put(j, v.read(source + j) if source else self._neutral(v))
            with f.when(whole < length):
                put(
                    whole,
                    self._part(v, source + whole, length - whole) if source else self._neutral(v),
                )

        for aside, _ in asides():
            aside.clear()
        for source in sources:
            with f.when(blocks is not None and in_line.get().equals(blocks.terms)):
                for aside, at in asides():
                    aside.add(v.read(at))
                in_line.set(0)
            f.choose(in_line.get() < 1, partial(add, source, True), partial(add, source, False))
            in_line.set(in_line.get() + 1)
        with f.when(in_line.get() < 1):
            add(None, True)
        for aside, at in asides():
            at.store(aside.total(v.read(at)))

    def _part(self, v: Vectors, pointer: Pointer, count: Operand) -> Value:
        part = Lanes(0, count)
        return v.f.where(v.mask(part, v.lanes), v.read(pointer, part), self._neutral(v))

    def _across(self, v: Vectors, line: Pointer, totals: Pointer, count: Value) -> None:
        """Each store of a vector may run into cells that a later one writes."""
        f, width, channels = v.f, self.spans[2], self.channels

        def window(start: Pointer, pitch: int = 1) -> Value:
            total = Variable(self._neutral(v))
            long_sum = LongSums([total], self.tap_blocks)
            for tap in f.loop(0, self.taps):
                long_sum.make_room()
                value = v.read(start + tap * (width.dilation * channels), None, pitch)
                total.set(self._combine(total.get(), value))
            long_sum.close()
            return total.get()

        if self.along == WINDOWS:
            for j in f.loop(0, count * channels, v.lanes):
                (totals + j).store(window(line + j * self.pitch, self.pitch))
            return
        for i in f.loop(0, count):
            start = line + i * (width.stride * channels)
            if self.along == TAPS:
                (totals + i).store(self._run(v, start))
            else:
                for channel in f.loop(0, channels, v.lanes):
                    (totals + i * channels + channel).store(window(start + channel))

    def _run(self, v: Vectors, start: Pointer) -> Value:
        """A window of neighbouring cells, in the first lane."""
        f, step = v.f, CHAINS * v.lanes
        total, chained, whole = Variable(self._neutral(v)), self.taps & -step, self.taps & -v.lanes
        long_sum = LongSums([total], self.tap_blocks)
        for j in f.loop(0, chained, step):
            long_sum.make_room()
            values = [v.read(start + j + n * v.lanes) for n in range(CHAINS)]
            total.set(self._combine(total.get(), reduce(self._combine, values)))
        for j in f.loop(chained, whole, v.lanes):
            total.set(self._combine(total.get(), v.read(start + j)))
        with f.when(whole < self.taps):
            total.set(self._combine(total.get(), self._part(v, start + whole, self.taps - whole)))
        long_sum.close()
        value = total.get()
        while (half := value.type.lanes // 2) > 0:
            value = self._combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value


def _bounds(span: Span, window: Value) -> tuple[Value, Value]:
    start = window * span.stride - span.before
    return start, start + span.stride + span.overhang


def _cells(span: Span, window: Value) -> Iterable[Value]:
    """Those of a window that lie inside the image."""
    f, (start, stop) = window.f, _bounds(span, window)
    skipped = f.ceil_div(f.maximum(0, -start), span.dilation) * span.dilation
    return f.loop(start + skipped, f.minimum(stop, span.size), span.dilation)


def _counted(span: Span, window: Value) -> Operand:
    f, (start, stop) = window.f, _bounds(span, window)
    return f.maximum(f.clamp(stop, *span.counted) - f.clamp(start, *span.counted), 1)
