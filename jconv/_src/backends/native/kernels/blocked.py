"""Kernels whose vectors run along the made channels."""

from collections.abc import Iterator
from dataclasses import dataclass

from jconv._src.backends.native.codegen.ir import Value, dot
from jconv._src.backends.native.codegen.routine import Array2D, Body, Child, Routine, Static
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.tiles import Tile, Walk
from jconv._src.core.geometry import ceil_div


@dataclass(frozen=True)
class Panels:
    """A tile's made channels, in the portions whose weights are packed together."""

    width: int
    weights_stride: int
    target_stride: int

    def each(self, f: Body, tile: Tile) -> Iterator[tuple[Value, Value]]:
        """Each panel's number, and the made channels in it."""
        for number in f.loop(0, ceil_div(tile.extent[1], self.width)):
            yield number, f.minimum(self.width, tile.extent[1] - number * self.width)


@dataclass(frozen=True)
class BlockedKernel(Routine):
    simd: Static[Simd]
    target_dtype: Static[str]
    product: Child
    walk: Walk
    panels: Panels
    terms: Array2D  # For each summed channel and tap: offsets in the source and the weights.


@dataclass(frozen=True)
class BlockedSum(BlockedKernel):
    """A product whose rows are positions, and whose depth is summed channels and taps."""

    phases: Array2D  # Residues; target offset; first term; terms per channel; cells joined.

    def emit(self, f: Body, tile: Tile) -> None:
        walk, panels = self.walk, self.panels
        source, weights, target = tile.arrays(self.simd, self.target_dtype)
        for *residues, offset, first, taps, cells in self.phases.rows():
            positions = walk.list_positions(tile, walk.counts(tile, residues))
            for group in f.loop(0, tile.extent[0]):
                channel = dot(tile.origin, walk.channel) + group * walk.channel[0]
                for n, made in panels.each(f, tile):
                    self.product(
                        source + group * walk.source[0],
                        weights + group * walk.weights[0] + n * panels.weights_stride,
                        target + offset + group * walk.target[0] + n * panels.target_stride,
                        positions,
                        self.terms.part(first, taps * tile.summed),
                        made * cells,
                        channel + n * panels.width,
                        tile.ending,
                    )


@dataclass(frozen=True)
class BlockedGradient(BlockedKernel):
    """The same product with rows and depth exchanged."""

    def emit(self, f: Body, tile: Tile) -> None:
        walk, panels = self.walk, self.panels
        source, weights, target = tile.arrays(self.simd, self.target_dtype)
        positions = walk.list_positions(tile, tile.extent)
        for group in f.loop(0, tile.extent[0]):
            for n, _ in panels.each(f, tile):
                self.product(
                    source + group * walk.source[0],
                    target + group * walk.target[0] + n * panels.target_stride,
                    weights + group * walk.weights[0] + n * panels.weights_stride,
                    self.terms,
                    positions,
                    panels.width,
                    0,
                    tile.ending,
                )
