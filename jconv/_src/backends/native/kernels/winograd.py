"""Winograd's kernels: transform, one product for each point, and transform back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, Variable, dot
from jconv._src.backends.native.codegen.routine import Array2D, Body, Child, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.blocked import Panels
from jconv._src.backends.native.kernels.guards import MAX_MAGNITUDE, Reads, Sorted, Sorter
from jconv._src.backends.native.kernels.tiles import Tile, Walk
from jconv._src.core.geometry import Ints


class PhaseRow(NamedTuple):
    """A row of the table of phases: residues, two offsets, and its part of four other tables."""

    depth: Value
    height: Value
    width: Value
    target_offset: Value
    weight_offset: Value
    first_piece: Value
    pieces: Value
    first_cell: Value
    cells: Value
    first_term: Value
    terms: Value
    first_line: Value
    lines: Value


@dataclass(frozen=True)
class WinogradKernel(Routine):
    simd: Static[Simd]
    target_dtype: Static[str]
    measure: Child
    sorter: Sorter
    to_points: Child
    product: Child
    target_transform: Child
    direct: Child
    walk: Walk
    panels: Panels
    points: int
    point_strides: Ints  # In the transformed source, weights and target.
    source_points_at: int  # In the workspace.
    target_points_at: int
    limit_at: int  # In a panel.
    channels: int
    patch_rows: Array2D  # Offsets in the transformed source and target.
    channel_rows: Array2D  # Offsets in the transformed source and weights.
    phases: Array2D  # Of PhaseRows.
    pieces: Array2D
    cells: Array2D
    terms: Array2D
    lines: Array2D

    def _measure(self, tile: Tile) -> Value:
        return self.measure(tile.source, tile.workspace + self.sorter.magnitudes_at, tile.origin)

    def _phases(self) -> Iterator[tuple[PhaseRow, Table, Table]]:
        """Each with the terms of a product at a point, and those of the direct sum."""
        for row in self.phases.rows():
            phase = PhaseRow(*row)
            yield (
                phase,
                self.channel_rows.part(0, phase.pieces * self.channels),
                self.terms.part(phase.first_term, phase.terms),
            )

    def _transform(self, f: Body, tile: Tile, phase: PhaseRow, limit: Operand) -> Sorted:
        """Sorts the patches, and transforms those that Winograd may compute."""
        reads = Reads(
            self.cells.part(phase.first_cell, phase.cells),
            self.lines.part(phase.first_line, phase.lines),
        )
        counts = self.walk.counts(tile, (phase.depth, phase.height, phase.width))[2:]
        work = self.sorter.sort(f, tile, self.walk, counts, reads, limit)
        pieces = self.pieces.part(phase.first_piece, phase.pieces)
        self.to_points(tile.source, tile.workspace + self.source_points_at, work.patches, pieces)
        return work

    def _points(self, f: Body, tile: Tile, weights: Pointer) -> Iterator[list[Pointer]]:
        """The transformed source, weights and target at each point."""
        source, target = (
            tile.workspace + at for at in (self.source_points_at, self.target_points_at)
        )
        starts = source.to(self.simd.dtype), weights, target.to(self.simd.dtype)
        for point in f.loop(0, self.points):
            yield [
                start + point * stride
                for start, stride in zip(starts, self.point_strides, strict=True)
            ]


@dataclass(frozen=True)
class WinogradSum(WinogradKernel):
    def emit(self, f: Body, tile: Tile) -> None:
        panels, (source, weights, target) = self.panels, tile.arrays(self.simd, self.target_dtype)
        highest = self._measure(tile)
        for phase, depth, terms in self._phases():
            sorted_for, lengths = f.variable(-1), (f.variable(0), f.variable(0))
            for n, made in panels.each(f, tile):
                panel = weights + n * panels.weights_stride
                out = target + phase.target_offset + n * panels.target_stride
                ending = made, dot(tile.origin, self.walk.channel) + n * panels.width, tile.ending
                # All limits above the data sort it alike, so most panels share one transform.
                limit = f.minimum((panel + self.limit_at).to("int64")[0], highest + 1)
                with f.when(~limit.equals(sorted_for.get())):
                    sorted_for.set(limit)
                    lists = self._transform(f, tile, phase, limit)
                    for length, table in zip(lengths, lists, strict=True):
                        length.set(table.length)
                patches, positions = self.sorter.lists(tile, *map(Variable.get, lengths))
                with f.when(patches.length > 0):
                    rows = self.patch_rows.part(0, patches.length)
                    for arrays in self._points(f, tile, panel + phase.weight_offset):
                        self.product(*arrays, rows, depth, panels.width, 0, (1, 0))
                    points = tile.workspace + self.target_points_at
                    self.target_transform(points, out, patches, *ending)
                self.direct(source, panel, out, positions, terms, *ending)


@dataclass(frozen=True)
class WinogradGradient(WinogradKernel):
    def emit(self, f: Body, tile: Tile) -> None:
        panels, (source, weights, target) = self.panels, tile.arrays(self.simd, self.target_dtype)
        one_piece = Table(f.words([0]), 1, 1)
        self._measure(tile)
        for phase, rows, terms in self._phases():
            work = self._transform(f, tile, phase, MAX_MAGNITUDE)
            depth = self.patch_rows.part(0, work.patches.length)
            for n, _ in panels.each(f, tile):
                panel, factors = (
                    weights + n * panels.weights_stride,
                    target + n * panels.target_stride,
                )
                ending = panels.width, 0, tile.ending
                self.target_transform(
                    factors, tile.workspace + self.target_points_at, work.patches, one_piece
                )
                for scalars, sums, vectors in self._points(f, tile, panel + phase.weight_offset):
                    self.product(scalars, vectors, sums, rows, depth, *ending)
                with f.when(work.positions.length > 0):
                    self.direct(source, factors, panel, terms, work.positions, *ending)
