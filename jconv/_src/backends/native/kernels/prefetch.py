"""Fetch the next tile's memory while this one is computed.

A copy on its own only waits for memory, and a kernel leaves it idle. So a task lists the cache
lines that it will need next, and its kernels ask for a few of them at each step.
"""

from dataclasses import dataclass

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Type, Value
from jconv._src.backends.native.codegen.routine import Body
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Lanes
from jconv._src.backends.native.kernels.copies import Axis, Copy

CURSOR, END, LIMIT = range(3)  # The list starts a worker's scratch, and these words start the list.
SPARE_BYTES = 2 * LINE_BYTES  # For those words, and for a vector of addresses past the limit.


def clear_lines(f: Body, capacity: Operand) -> None:
    header, start = f.private.to("int64"), f.private.as_word() + LINE_BYTES
    header[CURSOR], header[END], header[LIMIT] = start, start, start + 8 * capacity


@dataclass(frozen=True)
class ListLines(Copy):
    """Adds the lines of a box to the list, while there is room."""

    def _stop(self, axis: Axis, inside: Lanes) -> Operand:
        return inside.high

    def emit(self, f: Body, array: Pointer, origin: Pointer) -> None:
        pitch, header = self._pitch(), f.private.to("int64")
        end, limit = f.variable(header[END]), header[LIMIT]
        for row in self._rows(f, array, array, origin):
            low, high = row.inside
            with f.when(low < high):
                first, last = row.array + low * pitch, row.array + (high - 1) * pitch
                end.set(_append(f, end.get(), limit, first, last))
        header[END] = end.get()


def list_range(f: Body, first: Pointer, last: Pointer) -> None:
    header = f.private.to("int64")
    header[END] = _append(f, header[END], header[LIMIT], first, last)


def _append(f: Body, end: Value, limit: Value, first: Pointer, last: Pointer) -> Value:
    """Returns the list's new end. It writes the addresses of several lines at once."""
    start, together = first.as_word() & -LINE_BYTES, LINE_BYTES // 8
    size = 8 * ((last.as_word() - start) // LINE_BYTES + 1)
    steps = f.literal(Type("i64", together), range(0, together * LINE_BYTES, LINE_BYTES))
    stop = f.minimum(limit, end + size)

    def few() -> None:
        for n in range(2):
            f.pointer(end, "int64")[n] = start + n * LINE_BYTES

    def many() -> None:
        for at in f.loop(0, stop - end, LINE_BYTES):
            f.pointer(end + at).store(steps + (start + at * together))

    f.choose(size <= 16, few, many)
    return stop


class Prefetcher:
    """A kernel's place in the list, which `close` leaves for the next kernel."""

    def __init__(self, f: Body) -> None:
        self.f, self.header = f, f.private.to("int64")
        self.cursor, self.end = f.variable(self.header[CURSOR]), self.header[END]

    def left(self) -> Value:
        return self.f.maximum(0, self.end - self.cursor.get()) >> 3

    def fetch(self, count: int = 1) -> None:
        """Past the end it finds stale addresses, which do no harm."""
        for index in range(count):
            self.f.pointer(self.cursor.get()).follow(index).prefetch()
        self.cursor.set(self.cursor.get() + 8 * count)

    def fetch_about(self, count: Operand) -> None:
        stop = self.f.minimum(self.end, self.cursor.get() + 8 * count)
        with self.f.repeat_while(lambda: self.cursor.get() < stop):
            self.fetch(4)

    def close(self) -> None:
        self.header[CURSOR] = self.cursor.get()
