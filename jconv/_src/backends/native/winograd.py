"""The "winograd" algorithm: minimal filtering on one or two axes, with fewer products.

Each phase of a transposed layer, and each residue of a stride, is a layer of stride 1. Taps are cut
into pieces of a filter's length, and a short piece is filled up with zeros.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

import numpy as np

from jconv._src.backends.native.blocked import Blocked
from jconv._src.backends.native.codegen.ir import dot
from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.routine import Routine
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.entry import native_plan
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.guards import PADDING, Measure, Sorter
from jconv._src.backends.native.kernels.product import NO_PATTERN, Pattern, Product
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, DEPTH, combinations
from jconv._src.backends.native.kernels.transforms import (
    MISSING,
    Filters,
    FromPoints,
    Points,
    ToPoints,
    WeightsFromPoints,
    WeightsToPoints,
)
from jconv._src.backends.native.kernels.winograd import WinogradGradient, WinogradSum
from jconv._src.backends.native.runtime.program import Space
from jconv._src.backends.native.steps.boxes import CHANNELS_LAST, Box
from jconv._src.backends.native.steps.cuts import (
    UNTRANSFORMED,
    Cut,
    Piece,
    filters_for,
    has_window_of_padding,
)
from jconv._src.backends.native.steps.product import SUMMED, Form, Layouts
from jconv._src.backends.native.steps.staging import Staging
from jconv._src.backends.native.steps.view import Phase, View
from jconv._src.core import rates
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu, Target

NAME = "winograd"
MAX_POINTS = {1: 8, 2: 6}  # On each axis, by the number of axes. More would round too coarsely.
FEWEST_CHANNELS = 16  # With fewer, real data is so uneven that the guard would often step in.


def plan(p: Problem, target: Target) -> Plan | str | None:
    g = p.geometry
    if p.is_integer:
        return "its sums are not exact"
    if p.causal:
        return "it mixes later samples into earlier results, which a causal op forbids"
    if any(
        k > 1 and s > 1 and d > 1 for k, s, d in zip(g.kernel, g.stride, g.dilation, strict=True)
    ):
        return "an axis has both a stride and a dilation"
    if all(map(operator.le, g.kernel, g.stride)):
        return "it needs more taps than the stride on some axis"
    found = native_plan(NAME, p, target, _forms) if p.sum_dtype == "float32" else None
    if not isinstance(found, Plan):
        return None
    is_thin = (p.y_channels if p.op == "data_grad" else p.x_channels) < FEWEST_CHANNELS
    return replace(found, cost=inf) if p.is_strict or p.may_be_causal or is_thin else found


def _forms(view: View, simd: Simd, cpu: Cpu) -> Iterator[Form]:
    if view.transposed and view.problem.op == "weight_grad":
        return  # The guards look at the source, which should be x.
    plain = Blocked(view, simd, cpu)
    options = [[Cut.of(line, shape) for shape in filters_for(line)] for line in view.lines[1:]]
    candidates: list[tuple[float, int, tuple[Cut, ...]]] = []
    for cuts in itertools.product(*options):
        points = [cut.filter.points for cut in cuts if cut.filter != UNTRANSFORMED]
        if points and max(points) <= MAX_POINTS.get(len(points), 0):
            candidates.append((_rough_cycles(plain, cuts), len(candidates), cuts))
    for _, _, cuts in sorted(candidates)[:2]:
        yield Winograd(view, simd, cpu, cuts)


def _rough_cycles(plain: Blocked, cuts: Sequence[Cut]) -> float:
    view, lanes = plain.view, plain.simd.lanes
    batch, *positions = view.sizes[BATCH:SUMMED]
    patches = batch * prod(map(Cut.patches, cuts, positions))
    pieces = prod(sum(map(len, cut.phases)) for cut in cuts)
    made = ceil_div(view.made, lanes)
    weights = pieces * view.summed * made
    vectors = (
        patches * (pieces * ceil_div(view.summed, lanes) + view.phase_count * made) + 2 * weights
    )
    products = weights * round_up(patches, 2) / rates.FMA_PER_CYCLE
    return prod(cut.filter.points for cut in cuts) * (products + rates.TRANSFORM_CYCLES * vectors)


@dataclass(frozen=True)
class Winograd(Blocked):
    cuts: tuple[Cut, ...]

    reads_vectors = True
    reads_weights_in_place = False

    @property
    def window_order(self) -> Ints:
        return CHANNELS_LAST

    @property
    def filters(self) -> Filters:
        return tuple(cut.filter for cut in self.cuts)

    @cached_property
    def points(self) -> int:
        return prod(shape.points for shape in self.filters)

    @cached_property
    def most_pieces(self) -> int:
        """In one phase."""
        return prod(max(1, *map(len, cut.phases)) for cut in self.cuts)

    @cached_property
    def all_pieces(self) -> int:
        return prod(sum(map(len, cut.phases)) for cut in self.cuts)

    @cached_property
    def offsets(self) -> tuple[Ints, ...]:
        pieces = [[piece for phase in cut.phases for piece in phase] for cut in self.cuts]
        cells = [{offset for piece in axis for offset in piece.offsets} or {0} for axis in pieces]
        return (0,), *(tuple(sorted(axis)) for axis in cells)

    @cached_property
    def keeps_stride(self) -> tuple[bool, ...]:
        return (False,) * 4

    @cached_property
    def units(self) -> Ints:
        return 1, self.width, 1, *(cut.span for cut in self.cuts), self.simd.lanes

    @cached_property
    def largest_tile(self) -> Ints:
        most = (
            self.view.summed
            if self.is_gradient
            else max(rates.WINOGRAD_TERMS_PER_PASS // self.most_pieces, self.simd.lanes)
        )
        return 1, *self.view.sizes[1:SUMMED], self.channels_per_pass(most)

    def padded(self, tile: Ints) -> Ints:
        return tuple(map(round_up, tile, self.units))

    def _patches(self, tile: Ints) -> int:
        return tile[BATCH] * prod(map(Cut.patches, self.cuts, tile[DEPTH:SUMMED]))

    def _skewed(self, size: int) -> int:
        """An odd number of cache lines, so that the points fall into different sets."""
        line = LINE_BYTES // self.simd.itemsize
        return (ceil_div(size, line) | 1) * line

    def _source_points(self, tile: Ints) -> Points:
        lanes, channels = self.simd.lanes, tile[SUMMED]
        patch = round_up(self.most_pieces * channels + -channels % lanes, lanes)
        return Points(self._skewed(self._patches(tile) * patch), patch)

    def _target_points(self, tile: Ints) -> Points:
        return Points(self._skewed(self._patches(tile) * self.width), self.width)

    def _weight_point_stride(self, tile: Ints) -> int:
        return self._skewed(self.all_pieces * tile[SUMMED] * self.width)

    def panel_size(self, weights: Box, tile: Ints) -> int:
        return weights.size + self._skewed(1) + self.points * self._weight_point_stride(tile)

    def prepare_cycles(self, tile: Ints) -> float:
        per_vector = rates.TRANSFORM_CYCLES * self.points * self.all_pieces + 2 * self.view.taps
        return per_vector * tile[SUMMED] * self.block.vectors

    def _workspace_sizes(self, tile: Ints, staging: Staging) -> list[int]:
        """Of the positions, the magnitudes, the patches, and the transformed source and target."""
        points = self._source_points(tile), self._target_points(tile)
        return [
            super().workspace_bytes(tile, staging),
            staging.bytes // self.simd.lanes,
            40 * self._patches(tile),
            *(self.points * strides.point * self.simd.itemsize for strides in points),
        ]

    def workspace_bytes(self, tile: Ints, staging: Staging) -> int:
        return sum(round_up(size, LINE_BYTES) for size in self._workspace_sizes(tile, staging))

    def cycles(self, tile: Ints) -> float:
        patches, phases = self._patches(tile), self.view.phase_count
        panels, channels = ceil_div(tile[CHANNEL], self.width), tile[SUMMED]
        depth = ceil_div(self.all_pieces * channels, phases)
        product = self.block.cycles(*((depth, patches) if self.is_gradient else (patches, depth)))
        vectors = (
            self.all_pieces * ceil_div(channels, self.simd.lanes)
            + phases * panels * self.block.vectors
        )
        per_point = (
            rates.TRANSFORM_CYCLES * vectors + 2 * self.all_pieces
        )  # The guard reads each cell.
        per_patch = phases * rates.PATCH_CYCLES + self.points * per_point
        return patches * per_patch + phases * panels * self.points * product

    def _pieces(self, phase: Phase) -> list[tuple[Piece, ...]]:
        axes = [cut.phases[residue] for cut, residue in zip(self.cuts, phase.residues, strict=True)]
        return list(itertools.product(*axes))

    def _weight_offset(self, layouts: Layouts, piece: int) -> int:
        return layouts.weights.size + self._skewed(1) + piece * layouts.tile[SUMMED] * self.width

    def prepare(self, layouts: Layouts) -> Routine:
        strides = layouts.weights.strides[DEPTH:]
        rows: list[Ints] = []
        for phase in self.view.phases():
            for piece in self._pieces(phase):
                taps = [
                    MISSING
                    if MISSING in numbers
                    else dot(np.subtract(numbers, layouts.first_taps), strides)
                    for numbers in itertools.product(*(axis.numbers for axis in piece))
                ]
                rows.append((self._weight_offset(layouts, len(rows)), *taps))
        pieces = np.array(rows, np.int64).reshape(
            -1, 1 + prod(shape.taps for shape in self.filters)
        )
        return (WeightsFromPoints if self.is_gradient else WeightsToPoints)(
            simd=self.simd,
            filters=self.filters,
            pieces=pieces,
            live_taps=np.setdiff1d(pieces[:, 1:], MISSING)[:, None],
            channels=layouts.tile[SUMMED],
            channel_stride=layouts.weights.strides[2],
            width=self.width,
            point_stride=self._weight_point_stride(layouts.tile),
            limit_at=layouts.weights.size,
        )

    def _spaced(self, strides: Ints) -> Ints:
        return tuple(
            cut.spacing * stride for cut, stride in zip(self.cuts, strides[DEPTH:], strict=True)
        )

    def _lines(self, layouts: Layouts, phase: Phase) -> np.ndarray:
        """See `Reads.lines`."""
        axes = [layouts.tap_offsets(*axis)[:, 0] for axis in enumerate(phase.taps, DEPTH)]
        taps = combinations(*axes)
        firsts = [
            combinations(*with_item(tuple(axes), n, np.full_like(axis, axis[0])))
            for n, axis in enumerate(axes)
            if len(axis) > 1
        ]
        columns = itertools.islice(itertools.cycle(firsts or [taps]), len(axes))
        return np.stack([taps, *columns], axis=1)[::-1] // self.simd.lanes

    def _tables(self, layouts: Layouts) -> dict[str, np.ndarray]:
        staging, phases = layouts.staging, []
        axes = zip(self.filters, self._spaced(staging.strides), strict=True)
        patch = combinations(*(np.arange(shape.points) * stride for shape, stride in axes))
        tables: dict[str, list[np.ndarray]] = {"pieces": [], "cells": [], "terms": [], "lines": []}
        for phase in self.view.phases():
            starts = [
                staging.places(axis, [piece.offsets[0] for piece in cut.phases[residue]])
                for axis, cut, residue in zip(
                    range(DEPTH, SUMMED), self.cuts, phase.residues, strict=True
                )
            ]
            pieces = combinations(*starts)
            cells = np.unique(combinations(pieces, patch)) // self.simd.lanes
            first_piece = self._weight_offset(layouts, sum(map(len, tables["pieces"])))
            row = [*phase.residues, layouts.phase_offset(phase.residues), first_piece]
            lines = self._lines(layouts, phase)
            new = pieces[:, None], cells[:, None], layouts.terms(phase.taps), lines
            for parts, rows in zip(tables.values(), new, strict=True):
                row += [sum(map(len, parts)), len(rows)]
                parts.append(rows)
            phases.append(row)
        return {"phases": np.array(phases)} | {
            name: np.concatenate(parts) for name, parts in tables.items()
        }

    def _measure(self, staging: Staging) -> Measure:
        """Where a window may hold nothing but padding, that counts as zeros, which are uneven."""
        padding = 0 if any(map(has_window_of_padding, self.view.lines)) else PADDING
        (counts, strides, _), sizes = staging.box, self.view.source.sizes
        return Measure(self.simd, staging.boxes(), counts, strides, staging.gaps, sizes, padding)

    def kernel(self, layouts: Layouts) -> Routine:
        simd, filters, tile, staging = self.simd, self.filters, layouts.tile, layouts.staging
        source, target = self._source_points(tile), self._target_points(tile)
        _, magnitudes, patches, *points_at = map(Space().take, self._workspace_sizes(tile, staging))
        outputs, spacing = zip(
            *((cut.filter.outputs, cut.spacing) for cut in self.cuts), strict=True
        )
        cell_strides = self._spaced(layouts.target_strides)
        depth = self._patches(tile) if self.is_gradient else self.most_pieces * tile[SUMMED]
        return (WinogradGradient if self.is_gradient else WinogradSum)(
            simd=simd,
            target_dtype=layouts.finish.dtype,
            measure=self._measure(staging),
            sorter=Sorter(
                simd=simd,
                keeps_ties=not self.is_gradient,
                outputs=(1, *outputs),
                spacing=(1, *spacing),
                channels=tile[SUMMED],
                magnitudes_at=magnitudes,
                patches_at=patches,
            ),
            to_points=ToPoints(
                simd, filters, False, self._spaced(staging.strides), source, tile[SUMMED]
            ),
            product=Product(
                simd,
                self.block,
                Finish(IDENTITY, simd.dtype),
                SumBlocks.of(depth, simd),
                NO_PATTERN if self.is_gradient else Pattern.run(simd, self.width),
            ),
            target_transform=ToPoints(simd, filters, True, cell_strides, target, self.width)
            if self.is_gradient
            else FromPoints(simd, filters, layouts.finish, target, cell_strides, spacing),
            direct=self.direct_product(layouts),
            walk=layouts.walk(self.view),
            panels=self.panels(layouts),
            points=self.points,
            point_strides=(source.point, self._weight_point_stride(tile), target.point),
            source_points_at=points_at[0],
            target_points_at=points_at[1],
            limit_at=layouts.weights.size,
            channels=tile[SUMMED],
            patch_rows=np.outer(np.arange(self._patches(tile)), (source.patch, target.patch)),
            channel_rows=np.outer(np.arange(self.most_pieces * tile[SUMMED]), (1, self.width)),
            **self._tables(layouts),
        )
