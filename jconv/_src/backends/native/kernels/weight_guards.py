"""Decide from a panel of weights up to what magnitude of data Winograd may run with it."""

from collections.abc import Callable
from dataclasses import dataclass

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Type, Value
from jconv._src.backends.native.codegen.routine import Table
from jconv._src.backends.native.codegen.vectors import Vectors
from jconv._src.backends.native.kernels.guards import MAGNITUDE, MAX_MAGNITUDE, factor, magnitude

EXACT_STEPS = 256  # In 1. Such weights make masks, stencils and binary networks.
IGNORED = factor(10)  # A channel whose weights are this much below another's.
LEAST_FILL = magnitude(9)  # Just below 999.


@dataclass(frozen=True)
class Panel:
    v: Vectors
    start: Pointer
    channels: Operand  # Summed.
    channel_stride: Operand
    taps: Table
    made: Value

    def limit(self) -> Value:
        """A patch must stay below this magnitude. 0 rules Winograd out."""
        f = self.v.f
        limit = f.variable(MAX_MAGNITUDE)

        def lower(condition: Value, to: int) -> None:
            limit.set(f.where(condition, f.minimum(limit.get(), to), limit.get()))

        for column in f.loop(0, self.made, self.v.lanes):
            least, most = self._range_of_channels(column)
            is_live = most.view("float") > 0
            # A patch that is large throughout in an ignored channel looks even, and yet it may hold
            # a fill value in another.
            lower((most - least > IGNORED).reduce("or"), LEAST_FILL)
            lower((most >= MAX_MAGNITUDE).reduce("or"), 0)
            lower(self._holds_throughout(column, is_live, lambda w: w >= 0), 0)
            lower(self._holds_throughout(column, is_live, _keeps_sums_exact), 0)
        for (tap,) in self.taps.rows():
            lower(self._is_blank(tap), 0)
        return limit.get()

    def _read(self, channel: Value, tap: Value, column: Value) -> Value:
        return self.v.read(self.start + channel * self.channel_stride + tap + column)

    def _range_of_channels(self, column: Value) -> tuple[Value, Value]:
        """For each lane, the least and the greatest of the summed channels' largest magnitudes."""
        f, bits = self.v.f, Type("i32", self.v.lanes)
        least, most = f.variable(f.literal(bits, MAGNITUDE)), f.variable(f.literal(bits, 0))
        for channel in f.loop(0, self.channels):
            largest = f.variable(f.literal(bits, 0))
            for (tap,) in self.taps.rows():
                weights = self._read(channel, tap, column)
                largest.set(f.maximum(largest.get(), weights.view("i32") & MAGNITUDE))
            least.set(f.minimum(least.get(), largest.get()))
            most.set(f.maximum(most.get(), largest.get()))
        return least.get(), most.get()

    def _holds_throughout(
        self, column: Value, lanes: Value, test: Callable[[Value], Value]
    ) -> Value:
        """Whether all weights in one of these lanes pass the test."""
        f = self.v.f
        passing = f.variable(lanes)
        for channel in f.loop(0, self.channels, only_while=lambda: passing.get().reduce("or")):
            for (tap,) in self.taps.rows():
                passing.set(passing.get() & test(self._read(channel, tap, column)))
        return passing.get().reduce("or")

    def _is_blank(self, tap: Value) -> Value:
        f = self.v.f
        is_blank = f.flag(True)
        for channel in f.loop(0, self.channels, only_while=is_blank.get):
            for column in f.loop(0, self.made, self.v.lanes):
                is_zero = self._read(channel, tap, column).equals(0)
                is_blank.set(is_blank.get() & is_zero.reduce("and"))
        return is_blank.get()


def _keeps_sums_exact(weights: Value) -> Value:
    steps = weights * EXACT_STEPS
    return steps.apply("trunc").equals(steps)
