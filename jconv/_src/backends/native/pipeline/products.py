"""What the schedules of a convolution and of its gradients share."""

from functools import cached_property
from math import prod
from typing import Self

from jconv._src.backends.native.codegen.vectors import LINE_BYTES
from jconv._src.backends.native.kernels.prefetch import SPARE_BYTES, ListLines
from jconv._src.backends.native.kernels.tiles import CHANNEL, GROUP
from jconv._src.backends.native.pipeline.search import Schedule
from jconv._src.backends.native.runtime.program import Space
from jconv._src.backends.native.steps.boxes import Box, Strided, plan_transfer
from jconv._src.backends.native.steps.product import SUMMED, Form
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item


class ProductSchedule(Schedule):
    """A form with a tile: groups, output channels, positions on four axes, and summed channels."""

    def __init__(self, form: Form, tile: Ints) -> None:
        super().__init__(form.cpu, form.view.sizes, form.units, tile)
        self.form, self.view, self.simd = form, form.view, form.simd
        self.panel = form.panel(tile)
        self.panels = ceil_div(tile[CHANNEL], self.panel)

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.form, tile)

    @cached_property
    def kernel_cycles(self) -> float:
        """Of all calls. A tile at the end of an axis may be shorter than the others."""
        axes = zip(self.sizes, self.tile, with_item(self.units, SUMMED, 1), strict=True)
        tiles = prod(ceil_div(size, unit) / ceil_div(tile, unit) for size, tile, unit in axes)
        return tiles * self.form.cycles(self.tile)

    def weight_box(self, taps: Ints) -> Box:
        counts = (self.tile[GROUP], self.panel, self.tile[SUMMED], *taps)
        return Box.packed(
            with_item(counts, GROUP, round_up(counts[0], self.units[GROUP])), self.form.order
        )

    @cached_property
    def prefetched_lines(self) -> int:
        """0 if the arrays may all be in the cache already."""
        size = sum(map(prod, self.view.problem.shapes)) * self.simd.itemsize
        return self.cpu.cache_bytes // 2 // LINE_BYTES * (size > self.cpu.cache_bytes)

    def lines_of_all_panels(self, array: Strided, panel: Box) -> ListLines:
        """Listed together, their runs are long, and a run costs more than a line."""
        counts = with_item(panel.counts, CHANNEL, self.panels * self.panel)
        box = Box.packed(counts, self.form.order)
        return plan_transfer(self.simd, array, box, is_load=True).lines()

    def private_space(self) -> Space:
        space = Space()
        space.take(8 * self.prefetched_lines + SPARE_BYTES)
        return space
