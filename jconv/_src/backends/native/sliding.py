"""What the "planar" and "depthwise" algorithms share: the choice of a block, and its pieces."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.sliding import InPlace, Slide, SlidingGradient, SlidingSum
from jconv._src.backends.native.kernels.tiles import BATCH, DEPTH, WIDTH
from jconv._src.backends.native.steps.boxes import MAX_SHUFFLED_PITCH
from jconv._src.backends.native.steps.product import SUMMED, Form, Layouts
from jconv._src.backends.native.steps.staging import is_gapless
from jconv._src.backends.native.steps.view import Line, Tap, View
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item
from jconv._src.core.target import Cpu

MAX_PIECE, MAX_SLIDING_ROWS = 7, 8


def cut_into_pieces(taps: Sequence[Tap], gap: int, longest: int) -> list[list[Tap]]:
    """Runs of taps that are `gap` cells apart, cut evenly to at most `longest`."""
    ordered = enumerate(sorted(taps, key=lambda tap: (tap.offset % gap, tap.offset)))
    pieces = []
    for _, members in itertools.groupby(ordered, lambda pair: pair[1].offset - gap * pair[0]):
        run = [tap for _, tap in members]
        count = ceil_div(len(run), longest)
        pieces += [run[len(run) * n // count : len(run) * (n + 1) // count] for n in range(count)]
    return pieces


@dataclass(frozen=True)
class Sliding(Form):
    axis: int
    longest_piece: int
    made_at_once: int
    rows: int

    @classmethod
    def best(cls, view: View, simd: Simd, cpu: Cpu, axes: Sequence[int]) -> Iterator[Form]:
        """Judged on one example, so that the order of a sum does not depend on the batch."""
        forms = [form for axis in axes for form in cls._candidates(view, simd, cpu, axis)]
        best = min(forms, key=lambda form: form.cycles_per_example)
        yield best
        if best.can_read_in_place:
            yield replace(best, in_place=True)

    @classmethod
    def _candidates(cls, view: View, simd: Simd, cpu: Cpu, axis: int) -> Iterator[Self]:
        line, is_gradient = view.lines[axis - BATCH], view.problem.op == "weight_grad"
        most = 1 if axis == cls.order[-1] else min(MAX_PIECE, max(1, *map(len, line.phases)))
        for longest in {most, min(most, 3)}:
            for made in (n for n in (1, 2, 3, 4, 6) if n <= (1 if is_gradient else view.made)):
                rows = min(MAX_SLIDING_ROWS, (simd.free_registers(cpu) - 1) // made - longest)
                counts = (
                    {rows, rows - 1, rows // 2, 1} if line.positions < 64 * simd.lanes else {rows}
                )
                for count in sorted(counts, reverse=True):
                    if 0 < count <= rows:
                        yield cls(view, simd, cpu, axis, longest, made, count)

    @property
    def can_read_in_place(self) -> bool:
        view, axis = self.view, self.order[-1]
        arrays = (view.source, view.target) if self.is_gradient else (view.source,)
        longest = max(
            line.step * line.positions + max(map(abs, line.offsets)) for line in view.lines
        )
        is_contiguous = all(array.strides[axis] == 1 for array in arrays)
        # Without masks, each vector at a border would be read cell by cell.
        if (
            axis == WIDTH
            and view.lines[-1].reads_padding
            and not self.simd.has_masks(view.source.dtype)
        ):
            return False
        return is_contiguous and view.steps[axis] <= MAX_SHUFFLED_PITCH and longest < 1 << 30

    @property
    def line(self) -> Line:
        return self.view.lines[self.axis - BATCH]

    @cached_property
    def keeps_stride(self) -> tuple[bool, ...]:
        """Lanes need neighbouring cells, and a block's stride is compiled in."""
        return tuple(
            is_gapless(line) and axis != self.order[-1] and (axis != self.axis or line.step <= 2)
            for axis, line in enumerate(self.view.lines, BATCH)
        )

    @property
    def gap(self) -> int:
        return 1 if self.keeps_stride[self.axis - BATCH] else self.line.step

    @cached_property
    def pieces(self) -> list[list[list[Tap]]]:
        """For each phase of the block's axis."""
        return [cut_into_pieces(taps, self.gap, self.longest_piece) for taps in self.line.phases]

    @cached_property
    def lengths(self) -> Counter[int]:
        return Counter(len(piece) for pieces in self.pieces for piece in pieces)

    @cached_property
    def slide(self) -> Slide:
        step, lengths = self.line.step // self.gap, tuple(sorted(self.lengths))
        return Slide(self.order[-1], self.axis, self.rows, self.made_at_once, step, lengths)

    @cached_property
    def units(self) -> Ints:
        return *self.slide.units(self.simd.lanes), 1

    @cached_property
    def largest_tile(self) -> Ints:
        most = (
            self.view.summed
            if self.is_gradient
            else rates.SLIDING_TERMS_PER_PASS // max(self.view.taps, 1)
        )
        return with_item(self.view.sizes, SUMMED, self.channels_per_pass(most))

    def padded(self, tile: Ints) -> Ints:
        return tuple(map(round_up, tile, self.units)) if self.is_gradient else tile

    @cached_property
    def _cycles_per_channel(self) -> float:
        """Of one block in all phases."""
        rows, made, total = self.rows, self.made_at_once, 0.0
        # Most vectors along the width straddle two cache lines.
        straddles = self.order[-1] == WIDTH and len(self.view.lines[-1].offsets) > 1
        per_input = 1 + straddles * self.simd.width / LINE_BYTES
        per_input *= self.view.steps[self.order[-1]] if self.in_place else 1
        start = rates.LOOP_CYCLES - 2 * (not self.in_place)  # In place, it checks the borders.
        for length, count in self.lengths.items():
            inputs = min(rows * length, (rows - 1) * self.slide.step + length)
            loads = per_input * inputs + (rows if self.is_gradient else made * length) + 2
            products = max(rows * made / rates.FMA_PER_CYCLE, rates.FMA_LATENCY * 0.75) * length
            total += count * (start + max(products, loads / rates.LOADS_PER_CYCLE))
        return total * self.view.taps / max(self.line.taps, 1)

    def cycles(self, tile: Ints) -> float:
        blocks = list(map(ceil_div, tile, self.units))
        if self.is_gradient:
            ends = prod(blocks[:BATCH]) * tile[SUMMED] * self.view.taps * 2 * rates.LOOP_CYCLES
        else:
            ends = (
                prod(blocks[:SUMMED])
                * self.view.phase_count
                * (rates.KERNEL_CYCLES + self.rows * self.made_at_once)
            )
        return prod(blocks) * self._cycles_per_channel + ends

    @property
    def cycles_per_example(self) -> float:
        return self.cycles(with_item(self.view.sizes, BATCH, 1))

    def _longest_sum(self, tile: Ints) -> int:
        if not self.is_gradient:
            return tile[SUMMED] * self.view.longest_phase
        blocks = prod(map(ceil_div, tile[BATCH:SUMMED], self.units[BATCH:]))
        return blocks * ceil_div(self.rows, self.slide.chains(self.longest_piece))

    def _piece_rows(self, layouts: Layouts, taps: Sequence[Sequence[Tap]]) -> np.ndarray:
        offsets = [[tap.offset for tap in combination] for combination in itertools.product(*taps)]
        repeated = np.tile(np.array(offsets, np.int64).reshape(-1, 3), (layouts.tile[SUMMED], 1))
        return np.hstack([layouts.terms(taps), repeated])

    def kernel(self, layouts: Layouts) -> Routine:
        view, along, channels = self.view, self.axis - DEPTH, layouts.tile[SUMMED]
        phases, tables = [], [np.zeros((0, 5), np.int64)]
        for residues, taps in view.phases():
            first, pieces = sum(map(len, tables)), self.pieces[residues[along]]
            heads = [[piece[0] for piece in pieces if len(piece) == n] for n in self.slide.lengths]
            parts = [self._piece_rows(layouts, with_item(taps, along, group)) for group in heads]
            counts = [len(part) // channels for part in parts]
            phases.append((*residues, layouts.phase_offset(residues), first, *counts))
            tables += parts
        jumps = (
            piece[1].number - piece[0].number for ps in self.pieces for piece in ps if piece[1:]
        )
        blocks = prod(map(ceil_div, layouts.tile[:SUMMED], self.units))
        in_place = InPlace(view.source.dtype, view.target.dtype, view.steps[self.order[-1]])
        return (SlidingGradient if self.is_gradient else SlidingSum)(
            simd=self.simd,
            slide=self.slide,
            in_place=in_place if self.in_place else None,
            finish=layouts.finish,
            sum_blocks=SumBlocks.of(self._longest_sum(layouts.tile), self.simd),
            walk=layouts.walk(view),
            sizes=view.source.sizes,
            reach=tuple(tuple(line.offsets[end] for line in view.lines[1:]) for end in (0, -1)),
            steps=view.steps,
            cell_stride=layouts.staging.strides[self.axis] // self.slide.step,
            tap_stride=next(jumps, 0) * layouts.weights.strides[self.axis],
            piece_count=max(1, blocks * sum(map(len, tables))),
            channels=channels,
            phases=np.array(phases),
            pieces=np.concatenate(tables),
        )
