"""All three ops as one sum, in which a window slides over a source to make a target.

For a convolution the source is x and the target is y. For a data gradient they are swapped, and a
stride splits the target into phases, each with taps of its own. A weight gradient multiplies
source by target, and may take either view.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from jconv._src.backends.native.codegen.integers import Packing
from jconv._src.backends.native.kernels.tiles import CHANNEL
from jconv._src.backends.native.steps.boxes import Box, Strided
from jconv._src.core.geometry import Geometry, Ints, ceil_div, round_up, with_item
from jconv._src.core.problem import ARRAYS, Problem


class Tap(NamedTuple):
    number: int
    offset: int


@dataclass(frozen=True)
class Line:
    """One axis. Cell `i * spread + phase` of the target reads `i * step + offset` of the source."""

    source: int
    target: int
    kernel: int = 1
    dilation: int = 1
    step: int = 1
    spread: int = 1
    phases: tuple[tuple[Tap, ...], ...] = ((Tap(0, 0),),)  # Without taps that read only padding.

    @property
    def positions(self) -> int:
        return ceil_div(self.target, self.spread)

    def positions_in(self, phase: int) -> int:
        return ceil_div(self.target - phase, self.spread)

    def reach(self, phase: int, offset: int) -> range:
        """The positions at which this offset lies inside the source."""
        first, end = ceil_div(-offset, self.step), ceil_div(self.source - offset, self.step)
        return range(max(first, 0), min(end, self.positions_in(phase)))

    @cached_property
    def offsets(self) -> Ints:
        return tuple(sorted({tap.offset for taps in self.phases for tap in taps})) or (0,)

    @cached_property
    def live(self) -> range:
        numbers = [tap.number for taps in self.phases for tap in taps] or [0]
        return range(min(numbers), max(numbers) + 1)

    @cached_property
    def taps(self) -> int:
        return sum(map(len, self.phases))

    @property
    def read_size(self) -> int:
        """The source without the cells after the last window."""
        return max(0, min(self.source, (self.positions - 1) * self.step + self.offsets[-1] + 1))

    @property
    def reads_padding(self) -> bool:
        last = (self.positions - 1) * self.step + self.offsets[-1]
        return self.offsets[0] < 0 or last >= self.source

    @property
    def is_pointwise(self) -> bool:
        return self == Line(self.source, self.source)


def _line(g: Geometry, axis: int, transposed: bool) -> Line:
    stride, kernel, dilation = g.stride[axis], g.kernel[axis], g.dilation[axis]
    cells = [Tap(k, k * dilation - g.padding[axis][0]) for k in range(kernel)]
    line = Line(g.size[axis], g.grid[axis], kernel, dilation if kernel > 1 else 1, step=stride)
    phases = [cells]
    if transposed:
        line = replace(line, source=line.target, target=line.source, step=1, spread=stride)
        phases = [[] for _ in range(min(stride, line.target))]
        for k, cell in reversed(cells):
            if cell % stride < len(phases):
                phases[cell % stride].append(Tap(k, -(cell // stride)))
    live = [[tap for tap in taps if line.reach(n, tap.offset)] for n, taps in enumerate(phases)]
    return replace(line, phases=tuple(map(tuple, live)))


def _three_lines(lines: list[Line]) -> list[Line]:
    """Pointwise neighbours become one long axis."""
    kept: list[Line] = []
    for line in lines:
        if kept and kept[-1].is_pointwise and line.is_pointwise:
            size = kept.pop().source * line.source
            line = Line(size, size)
        if line != Line(1, 1):
            kept.append(line)
    return [Line(1, 1)] * (3 - len(kept)) + kept


class Phase(NamedTuple):
    residues: Ints  # On the three spatial axes.
    taps: tuple[tuple[Tap, ...], ...]  # Likewise; the phase has every combination.


@dataclass(frozen=True)
class View:
    problem: Problem
    transposed: bool
    pack: int = 1  # Integer channels in one lane, which the view counts as one channel.

    @cached_property
    def lines(self) -> tuple[Line, ...]:
        """The batch, then three spatial axes."""
        g, batch = self.problem.geometry, self.problem.batch
        spatial = [_line(g, axis, self.transposed) for axis in range(g.rank)]
        return Line(batch, batch), *_three_lines(spatial)

    @property
    def groups(self) -> int:
        return self.problem.geometry.groups

    @property
    def stored_channels(self) -> int:
        """The source's, per group. Several lanes' worth have been padded to whole lanes."""
        count = self.problem.y_channels if self.transposed else self.problem.x_channels
        return count if count < self.pack else round_up(count, self.pack)

    @property
    def summed(self) -> int:
        return ceil_div(self.stored_channels, self.pack)

    @property
    def made(self) -> int:
        """The target's channels per group."""
        return self.problem.x_channels if self.transposed else self.problem.y_channels

    @cached_property
    def sizes(self) -> Ints:
        """What tasks divide: groups, made channels, positions on four axes, summed channels."""
        return self.groups, self.made, *(line.positions for line in self.lines), self.summed

    @cached_property
    def steps(self) -> Ints:
        return 1, 1, *(line.step for line in self.lines)

    @cached_property
    def spreads(self) -> Ints:
        return 1, 1, *(line.spread for line in self.lines)

    @cached_property
    def taps(self) -> int:
        return prod(line.taps for line in self.lines)

    @cached_property
    def longest_phase(self) -> int:
        """The most taps that one cell of the target sums."""
        return prod(max(map(len, line.phases)) for line in self.lines)

    @cached_property
    def phase_count(self) -> int:
        return prod(len(line.phases) for line in self.lines)

    def phases(self) -> Iterator[Phase]:
        for parts in itertools.product(*(enumerate(line.phases) for line in self.lines[1:])):
            yield Phase(*zip(*parts, strict=True))

    def _dtype(self, name: str) -> str:
        p = self.problem
        return (*p.operand_dtypes, p.out_dtype)[ARRAYS[p.op].index(name)].name

    def _data(self, name: str, channels: int, sizes: list[int]) -> Strided:
        order = (2, 3, 4, 5, 0, 1) if self.problem.geometry.channels_last else (2, 0, 1, 3, 4, 5)
        box = Box.packed((self.groups, channels, *sizes), order)
        return Strided(self._dtype(name), box.counts, box.strides)

    @cached_property
    def source(self) -> Strided:
        sizes = [line.source for line in self.lines]
        dtype, _, strides, *_ = self._data("xy"[self.transposed], self.stored_channels, sizes)
        channels = min(self.pack, self.stored_channels)
        return Strided(
            dtype,
            (self.groups, self.summed, *(line.read_size for line in self.lines)),
            with_item(strides, CHANNEL, strides[CHANNEL] * channels),
            Packing(channels, channels > 1 and strides[CHANNEL] == 1),
            strides[CHANNEL],
        )

    @cached_property
    def target(self) -> Strided:
        return self._data("yx"[self.transposed], self.made, [line.target for line in self.lines])

    @cached_property
    def weight(self) -> Strided:
        outputs, inputs = (2, 1) if self.transposed else (1, 2)
        axes = {"O": (0, outputs), "I": (inputs,), "K": (3, 4, 5)}
        order = tuple(axis for letter in self.problem.weight_order for axis in axes[letter])
        kernel = [line.kernel for line in self.lines[1:]]
        box = Box.packed((self.groups, self.made, self.summed, *kernel), order)
        return Strided(
            "int32" if self.problem.is_integer else self._dtype("w"), box.counts, box.strides
        )
