"""Pack the weights in the order that a kernel reads them."""

import operator
from dataclasses import dataclass

from jconv._src.backends.native.codegen.ir import Pointer, Value, unravel
from jconv._src.backends.native.codegen.routine import RESULT, SECOND, Body, Child, Routine
from jconv._src.backends.native.kernels.tiles import GROUP
from jconv._src.backends.native.steps.product import SUMMED
from jconv._src.backends.native.steps.tiling import Tiling
from jconv._src.core.geometry import Ints, ceil_div


@dataclass(frozen=True)
class Packer:
    """Packs the weights of some groups, one share of the summed channels, and one panel."""

    load: Child
    lines: Child  # Of all panels of a tile.
    dequantize: Child | None
    prepare: Child | None
    first_taps: Ints
    sizes: Ints  # The groups, made channels and summed channels: in all,
    counts: Ints  # and in a panel.
    panel_bytes: int

    @property
    def made(self) -> int:
        return self.sizes[1]

    @property
    def panel(self) -> int:
        return self.counts[1]

    def list_lines(self, f: Body, group: Value, made: Value, summed: Value) -> None:
        self.lines(f.buffer(SECOND), f.words([group, made, summed, *self.first_taps]))

    def pack(self, weight: Pointer, to: Pointer, group: Value, made: Value, summed: Value) -> None:
        f = to.f
        self.load(weight, to, f.words([group, made, summed, *self.first_taps]))
        extent = list(
            map(f.minimum, self.counts, map(operator.sub, self.sizes, (group, made, summed)))
        )
        if self.dequantize is not None:
            self.dequantize(to, (group, made), extent)
        if self.prepare is not None:
            self.prepare(to, extent[1])


@dataclass(frozen=True)
class PackWeights(Routine):
    """A first stage, for weights that many tasks use; or a program of its own."""

    packer: Packer
    tiling: Tiling
    source: int  # The numbers of two buffers.
    target: int

    def emit(self, f: Body, task: Value) -> None:
        packer, tile, grid = self.packer, self.tiling.tile, self.tiling.grid
        group, share, panel = unravel(task, (0, grid[SUMMED], ceil_div(packer.made, packer.panel)))
        to = f.buffer(self.target) + task * packer.panel_bytes
        with f.when(f.word(self.target).equals(RESULT)):
            to.clear(packer.panel_bytes)  # Every byte is in the key of JAX's persistent cache.
        packer.pack(
            f.buffer(self.source),
            to,
            group * tile[GROUP],
            panel * packer.panel,
            share * tile[SUMMED],
        )
