"""What a native algorithm tells a schedule, and what it gets back."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.tiles import CHANNEL, DEPTH, Walk, combinations
from jconv._src.backends.native.steps.boxes import Box
from jconv._src.backends.native.steps.staging import Needs, Staging, is_gapless
from jconv._src.backends.native.steps.view import Tap, View
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item
from jconv._src.core.target import Cpu

SUMMED = 6  # A tile's seventh axis, after the six of its origin.


class Layouts(NamedTuple):
    """Where a kernel finds one task's arrays."""

    tile: Ints
    staging: Staging
    weights: Box  # One panel.
    first_taps: Ints  # The numbers of the taps at the start of the panel.
    panel_stride: int
    target_strides: Ints  # From position to position.
    target_panel_stride: int
    phase_offset: Callable[[Ints], int]  # In the target.
    finish: Finish

    def walk(self, view: View) -> Walk:
        source = with_item(self.staging.strides, CHANNEL, 0)
        weights = (*self.weights.strides[:2], 0, 0, 0, 0)
        return Walk(source, weights, self.target_strides, (view.made, 1, 0, 0, 0, 0), view.spreads)

    def tap_offsets(self, axis: int, taps: Sequence[Tap]) -> np.ndarray:
        """In the source and the weights, for some taps of one axis."""
        numbers = np.array([tap.number for tap in taps], np.int64) - self.first_taps[axis - DEPTH]
        in_source = self.staging.places(axis, [tap.offset for tap in taps])
        return np.stack([in_source, numbers * self.weights.strides[axis]], axis=1)

    def terms(self, taps: Sequence[Sequence[Tap]]) -> np.ndarray:
        """The same for each summed channel, and within it each combination of these taps."""
        strides = self.staging.strides[CHANNEL], self.weights.strides[2]
        channels = np.outer(np.arange(self.tile[SUMMED]), strides)
        return combinations(channels, *itertools.starmap(self.tap_offsets, enumerate(taps, DEPTH)))


@dataclass(frozen=True)
class Form(ABC):
    """An algorithm's choices that do not depend on the tile. They fix the order of every sum."""

    view: View
    simd: Simd
    cpu: Cpu
    # Whether the kernel reads the source, and a gradient's target, from their own arrays.
    in_place: bool = field(default=False, kw_only=True)

    order: ClassVar[Ints]  # Of the weights and the target in scratch. Vectors run along the last.
    reads_vectors: ClassVar[bool] = True  # From the source.

    @property
    def is_gradient(self) -> bool:
        return self.view.problem.op == "weight_grad"

    @property
    def joins_phases(self) -> bool:
        """Whether one vector holds the made channels of several neighbouring cells."""
        return False

    @cached_property
    def reads_weights_in_place(self) -> bool:
        """Whether it could: they lie in whole vectors, and spread over the cache's sets."""
        weight, axis = self.view.weight, self.order[-1]
        if axis > CHANNEL or self.joins_phases:
            return False
        rows = zip(weight.sizes[2:], weight.byte_strides[2:], strict=True)
        return (
            weight.dtype == self.simd.dtype
            and weight.strides[axis] == 1
            and weight.sizes[axis] % self.units[axis] == 0
            and bool(
                min((stride for size, stride in rows if size > 1), default=1) % rates.CONFLICT_BYTES
            )
        )

    @property
    def unpacked_slowdown(self) -> float:
        """What reading the weights in place adds to the kernel's time, as a share of it."""
        return 0

    @property
    def window_order(self) -> Ints:
        return self.order

    @cached_property
    def offsets(self) -> tuple[Ints, ...]:
        return tuple(line.offsets for line in self.view.lines)

    @cached_property
    def keeps_stride(self) -> tuple[bool, ...]:
        return tuple(map(is_gapless, self.view.lines))

    @property
    @abstractmethod
    def units(self) -> Ints:
        """A tile is a multiple of these on its seven axes, unless it is the only one there."""

    @cached_property
    def needs(self) -> Needs:
        units = with_item(self.units[:SUMMED], CHANNEL, 1)
        rest = self.offsets, self.keeps_stride, units, self.reads_vectors, self.in_place
        return Needs(self.view, self.simd, self.window_order, *rest)

    @property
    def largest_tile(self) -> Ints:
        """A convolution sums the channels of one such tile in a pass, whatever else is split."""
        return self.view.sizes

    def padded(self, tile: Ints) -> Ints:
        """The groups and positions that the kernel needs staged, and that may then be zeros."""
        return tile

    def panel(self, tile: Ints) -> int:
        """The made channels whose weights are packed together."""
        return round_up(tile[CHANNEL], self.units[CHANNEL])

    def panel_size(self, weights: Box, tile: Ints) -> int:
        """With what `prepare` adds to the packed weights."""
        return weights.size

    def prepare_cycles(self, tile: Ints) -> float:
        return 0

    def prepare(self, layouts: Layouts) -> Routine | None:
        """Gets a packed panel and the number of its made channels; or a gradient's finished one."""
        return None

    def workspace_bytes(self, tile: Ints, staging: Staging) -> int:
        return 0

    @abstractmethod
    def cycles(self, tile: Ints) -> float:
        """Of one call of the kernel."""

    @abstractmethod
    def kernel(self, layouts: Layouts) -> Routine:
        """Gets a Tile. Makes its target; or in a gradient, adds to its weights."""

    def channels_per_pass(self, most: int) -> int:
        """Equal shares of the summed channels, in whole vectors if there is room."""
        summed, lanes = self.view.summed, self.simd.lanes
        share = ceil_div(summed, ceil_div(summed, max(most, 1)))
        return min(summed, round_up(share, lanes) if share >= lanes else share)
