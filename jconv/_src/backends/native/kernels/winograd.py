"""Winograd's kernels: transform, one product for each point, and transform back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import Pointer, Value, dot
from jconv._src.backends.native.codegen.routine import Array2D, Body, Child, Routine, Static, Table
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.blocked import Panels
from jconv._src.backends.native.kernels.guards import Sorted, Sorter
from jconv._src.backends.native.kernels.tiles import Tile, Walk
from jconv._src.core.geometry import Ints


class PhaseRow(NamedTuple):
    """A row of the table of phases: residues, two offsets, and its part of three other tables."""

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
    flag_at: int  # In a panel.
    channels: int
    patch_rows: Array2D  # Offsets in the transformed source and target.
    channel_rows: Array2D  # Offsets in the transformed source and weights.
    # Residues; offsets in the target and the transformed weights; then the first row and the
    # count of rows in each of the next three tables.
    phases: Array2D
    pieces: Array2D
    cells: Array2D
    terms: Array2D

    def _phases(self, f: Body, tile: Tile) -> Iterator[tuple[Value, Value, Sorted, Table, Table]]:
        """Transforms the source for each phase, and gives its offsets, patches, depth and terms."""
        self.measure(tile.source, tile.workspace + self.sorter.magnitudes_at, tile.origin)
        for row in self.phases.rows():
            phase = PhaseRow(*row)
            pieces = self.pieces.part(phase.first_piece, phase.pieces)
            cells = self.cells.part(phase.first_cell, phase.cells)
            terms = self.terms.part(phase.first_term, phase.terms)
            counts = self.walk.counts(tile, (phase.depth, phase.height, phase.width))[2:]
            work = self.sorter.sort(tile, self.walk, counts, cells, self.simd.lanes)
            self.to_points(
                tile.source, tile.workspace + self.source_points_at, work.patches, pieces
            )
            yield (
                phase.target_offset,
                phase.weight_offset,
                work,
                self.channel_rows.part(0, pieces.length * self.channels),
                terms,
            )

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
        for in_target, in_weights, work, depth, terms in self._phases(f, tile):
            rows = self.patch_rows.part(0, work.patches.length)
            for n, made in panels.each(f, tile):
                panel, out = (
                    weights + n * panels.weights_stride,
                    target + in_target + n * panels.target_stride,
                )
                ending = made, dot(tile.origin, self.walk.channel) + n * panels.width, tile.ending
                is_direct = (panel + self.flag_at).to("int64")[0] > 0
                with f.when(~is_direct):
                    for arrays in self._points(f, tile, panel + in_weights):
                        self.product(*arrays, rows, depth, panels.width, 0, (1, 0))
                    self.target_transform(
                        tile.workspace + self.target_points_at, out, work.patches, *ending
                    )
                count = f.where(is_direct, work.positions.length, work.direct)
                self.direct(source, panel, out, work.positions.part(0, count), terms, *ending)


@dataclass(frozen=True)
class WinogradGradient(WinogradKernel):
    def emit(self, f: Body, tile: Tile) -> None:
        panels, (source, weights, target) = self.panels, tile.arrays(self.simd, self.target_dtype)
        one_piece = Table(f.words([0]), 1, 1)
        for _, in_weights, work, rows, terms in self._phases(f, tile):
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
                for scalars, sums, vectors in self._points(f, tile, panel + in_weights):
                    self.product(scalars, vectors, sums, rows, depth, *ending)
                with f.when(work.direct > 0):
                    self.direct(
                        source, factors, panel, terms, work.positions.part(0, work.direct), *ending
                    )
