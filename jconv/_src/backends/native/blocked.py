"""The "blocked" algorithm: a direct sum, with vectors along the channels that it makes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from jconv._src.backends.native.codegen.ir import dot
from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.entry import native_plan
from jconv._src.backends.native.kernels.blocked import BlockedGradient, BlockedSum, Panels
from jconv._src.backends.native.kernels.product import Block, Pattern, Product
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, GROUP
from jconv._src.backends.native.steps.boxes import CHANNELS_LAST, PLANES
from jconv._src.backends.native.steps.product import SUMMED, Form, Layouts
from jconv._src.backends.native.steps.staging import Staging
from jconv._src.backends.native.steps.view import Tap, View
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, with_item
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu, Target

NAME = "blocked"


def plan(p: Problem, target: Target) -> Plan | str:
    return native_plan(NAME, p, target, _forms, packs=True)


def _forms(view: View, simd: Simd, cpu: Cpu) -> Iterator[Form]:
    as_staged = view.source.dtype == simd.dtype and view.source.strides[CHANNEL] == 1
    has_padding = any(line.reads_padding for line in view.lines)
    in_place = as_staged and not has_padding and view.problem.op != "weight_grad"
    forms = [Blocked(view, simd, cpu, in_place=in_place)]
    if view.problem.op == "data_grad" and view.made < 2 * simd.lanes:
        forms.append(JoinedPhases(view, simd, cpu, in_place=in_place))
    yield min(forms, key=lambda form: form.cycles_per_position)


@dataclass(frozen=True)
class Blocked(Form):
    order = CHANNELS_LAST
    reads_vectors = False

    @cached_property
    def block(self) -> Block:
        return Block.best(self.cpu, self.simd, self.view.made)

    @property
    def width(self) -> int:
        return self.block.vectors * self.simd.lanes

    @property
    def window_order(self) -> Ints:
        """Scalars can be read from any layout, so the window keeps the source's."""
        return CHANNELS_LAST if self.view.problem.geometry.channels_last else PLANES

    @property
    def unpacked_slowdown(self) -> float:
        """Packing puts the weights in the order of the reads, but only for a single phase."""
        return rates.UNPACKED_SLOWDOWN * (self.view.phase_count == 1)

    @cached_property
    def runs(self) -> list[range]:
        """The phases of the width that one product makes."""
        return [range(n, n + 1) for n in range(len(self.view.lines[-1].phases))]

    @cached_property
    def units(self) -> Ints:
        return 1, self.width, 1, 1, 1, 1, self.simd.lanes

    @cached_property
    def largest_tile(self) -> Ints:
        if self.is_gradient:
            return self.view.sizes
        per_channel = max(self.view.taps, 1) * self.panel(self.view.sizes) * self.simd.itemsize
        most = min(rates.CHANNELS_PER_PASS, self.cpu.cache_bytes // 4 // per_channel)
        return with_item(self.view.sizes, SUMMED, self.channels_per_pass(most))

    def panel(self, tile: Ints) -> int:
        return self.width

    def workspace_bytes(self, tile: Ints, staging: Staging) -> int:
        return 16 * prod(tile[BATCH:SUMMED])

    @cached_property
    def _products(self) -> tuple[int, int]:
        """For one panel of one position: the products, and the taps in all of them."""
        *outer, line = self.view.lines
        counts = [
            ceil_div(len(run) * min(self.view.made, self.width), self.width) for run in self.runs
        ]
        taps = dot(counts, [len(line.phases[run.start]) for run in self.runs])
        return sum(counts) * prod(len(n.phases) for n in outer), taps * prod(n.taps for n in outer)

    @property
    def cycles_per_position(self) -> float:
        panels = ceil_div(self.view.made, self.width)
        return panels * self._products[1] * self.block.step_cycles / self.block.rows

    def cycles(self, tile: Ints) -> float:
        (products, taps), positions = self._products, prod(tile[BATCH:SUMMED])
        panels, terms = tile[GROUP] * ceil_div(tile[CHANNEL], self.width), taps * tile[SUMMED]
        rows, depth = (terms, positions) if self.is_gradient else (positions, terms / products)
        return products * (2 * positions + panels * self.block.cycles(rows, depth))

    def panels(self, layouts: Layouts) -> Panels:
        return Panels(self.panel(layouts.tile), layouts.panel_stride, layouts.target_panel_stride)

    def direct_product(self, layouts: Layouts) -> Product:
        # By the longest pass, so that other lengths of a layer need no other kernel.
        longest = self.largest_tile[SUMMED] * self.view.longest_phase
        terms = prod(layouts.tile[BATCH:SUMMED]) if self.is_gradient else longest
        return Product(self.simd, self.block, layouts.finish, SumBlocks.of(terms, self.simd))

    def _channels_per_group(self, tile: Ints) -> int:
        """A product takes so many neighbouring channels for one tap, before the next tap."""
        group, is_last = Pattern.best_group(self.simd), self.window_order == CHANNELS_LAST
        return group if is_last and self.view.summed % group == tile[SUMMED] % group == 0 else 1

    def kernel(self, layouts: Layouts) -> Routine:
        product, arrays = self.direct_product(layouts), (self.simd, layouts.finish.dtype)
        walks = layouts.walk(self.view), self.panels(layouts)
        if self.is_gradient:
            (phase,) = self.view.phases()
            terms = layouts.terms(phase.taps)
            # Rows that lie side by side in the source share its cache lines.
            ordered = terms[np.argsort(terms[:, 0], kind="stable")]
            return BlockedGradient(*arrays, product, *walks, ordered)
        cells = {run.start: len(run) for run in self.runs}
        phases, tables, first, group = [], [], 0, self._channels_per_group(layouts.tile)
        for residues, taps in self.view.phases():
            if residues[-1] in cells:
                offset, count = layouts.phase_offset(residues), prod(map(len, taps))
                by_group = layouts.terms(taps).reshape(
                    layouts.tile[SUMMED] // group, group, count, 2
                )
                tables.append(by_group.swapaxes(1, 2).reshape(-1, 2))
                phases.append((*residues, offset, first, count, cells[residues[-1]]))
                first += len(tables[-1])
        terms, step = np.concatenate(tables), layouts.weights.strides[2]
        if self.view.taps == 1 and (terms == np.outer(range(len(terms)), (1, step))).all():
            product = replace(product, pattern=Pattern.run(self.simd, step))
        elif group > 1:
            product = replace(product, pattern=Pattern(group, False, step))
        return BlockedSum(*arrays, product, *walks, terms, np.array(phases))


@dataclass(frozen=True)
class JoinedPhases(Blocked):
    """For a transposed layer that makes few channels.

    Neighbouring phases that read the same cells with neighbouring taps fill a vector together.
    """

    @property
    def joins_phases(self) -> bool:
        return True

    @cached_property
    def runs(self) -> list[range]:
        phases = self.view.lines[-1].phases

        def shape(n: int) -> list[Tap]:
            return [Tap(tap.number - n, tap.offset) for tap in phases[n]]

        runs = [list(run) for _, run in itertools.groupby(range(len(phases)), shape)]
        return [range(run[0], run[-1] + 1) for run in runs]

    @cached_property
    def block(self) -> Block:
        return Block.best(self.cpu, self.simd, self.view.made * max(map(len, self.runs)))

    @cached_property
    def units(self) -> Ints:
        return 1, self.view.made, 1, 1, 1, 1, 1

    def panel(self, tile: Ints) -> int:
        return self.view.made
