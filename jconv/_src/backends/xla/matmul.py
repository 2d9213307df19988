"""The "matmul" algorithm: windows and a matrix product, or a product and overlap-add."""

from dataclasses import dataclass
from math import prod

from jax import Array

from jconv._src.backends.xla.arrays import VECTOR_LANES, block_length
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.matrices import Arrangement, Matrices, arrange
from jconv._src.backends.xla.phases import InPhases, has_phases, in_phases
from jconv._src.backends.xla.rewrites import ByGroups, InOtherLayout, Mirrored, by_examples_if_large
from jconv._src.backends.xla.tiling import Tiles
from jconv._src.core.geometry import Geometry
from jconv._src.core.plan import Plan, Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "matmul"

WINDOW_TILE_BYTES = 4 << 20
# Overlap-add pays for each tile with a pass over the image, so its tiles are larger.
OVERLAP_TILE_BYTES = 14 << 20
ACCELERATOR_TILE_BYTES = 1 << 30  # There, tiles only bound the memory.
MIN_TILE_POSITIONS = 512  # Each tile packs the weight again.
MAX_TILE_BYTES = 96 << 20  # With very long windows, memory counts for more than that.


def plan(p: Problem, target: Target) -> Plan | str:
    return xla_plan(NAME, p, target, _in_parts)


def _in_parts(p: Problem, target: Target) -> Recipe:
    if p.op == "data_grad" and p.overlapping:
        windows = p.positions * p.window_bytes // p.dtype.itemsize
        return by_examples_if_large(_on_cheaper_side, p, target, windows)
    return _on_cheaper_side(p, target)


def _on_cheaper_side(p: Problem, target: Target) -> Recipe:
    if _better_in_phases(p):
        last = p.geometry.channels_last
        return InPhases(Mirrored(_in_better_layout(in_phases(p, last).mirrored(), target)), last)
    if _better_mirrored(p):
        return Mirrored(_in_better_layout(p.mirrored(), target))
    return _in_better_layout(p, target)


def _in_better_layout(p: Problem, target: Target) -> Recipe:
    if _better_in_other_layout(p):
        return InOtherLayout(_in_tiles(p.in_other_layout(), target))
    return _in_tiles(p, target)


def _in_tiles(p: Problem, target: Target) -> Recipe:
    if target.platform != "cpu":
        return tiled_product(p, target, ACCELERATOR_TILE_BYTES)
    groups = p.geometry.groups
    tile_bytes = OVERLAP_TILE_BYTES if p.op == "data_grad" else WINDOW_TILE_BYTES
    if groups > 1 and p.window_bytes * MIN_TILE_POSITIONS > 8 * WINDOW_TILE_BYTES:
        limit = max(1, WINDOW_TILE_BYTES // (p.window_bytes // groups * p.positions))
        some = p.with_groups(block_length(groups, limit))
        return ByGroups(tiled_product(some, target, tile_bytes), limit)
    return tiled_product(p, target, tile_bytes)


def _better_in_phases(p: Problem) -> bool:
    """Whether a strided data gradient moves fewer values if windows of y make all its phases."""
    g = p.geometry
    if p.op != "data_grad" or g.unit_stride or not has_phases(g) or p.weight_outweighs_windows:
        return False
    phases, taps = prod(g.stride), in_phases(p, g.channels_last).geometry.taps
    if p.is_strict and taps * phases > g.taps:  # Zero taps would make an inf their NaN.
        return False
    moved = p.y_channels * taps + 2 * p.x_channels * phases
    # With more channels to sum, the product takes far longer than either copy.
    return p.y_channels <= 64 and moved < 0.85 * p.x_channels * g.taps


def _better_mirrored(p: Problem) -> bool:
    """At stride 1 the windows can be those of x or of y. Take the ones that cost less."""
    g = p.geometry
    if not g.unit_stride or p.weight_outweighs_windows:
        return False
    if g.taps == 1:  # The only copy is a weight gradient's transpose of y.
        return p.op == "weight_grad" and g.channels_last and p.x_channels < p.y_channels
    ratio = p.y_channels * prod(g.size) / (p.x_channels * prod(g.grid))
    if p.op == "weight_grad":
        return ratio < 0.5
    # Mirroring trades copying windows for overlap-add, which wins only on short rows of few taps.
    adding_wins = (
        not g.channels_last and g.taps <= 9 and 24 <= g.grid[-1] < 128 and not p.is_integer
    )
    return ratio < (2 if adding_wins == (p.op == "conv") else 0.5)


def _better_in_other_layout(p: Problem) -> bool:
    g = p.geometry
    if p.weight_outweighs_windows or not p.overlapping:
        return False
    if p.weight_dwarfs_data:  # Then reorder the data to suit the weight.
        return g.channels_last != p.taps_first
    if p.op == "data_grad":
        # Overlap-add of many taps needs a long innermost axis, and groups must not be interleaved.
        thin = p.x_channels < VECTOR_LANES and g.taps > 8 * prod(g.stride)
        return g.channels_last and (thin or g.groups > 1)
    # Windows are copied along the innermost axis, which should be the longer one.
    short_rows = g.grid[-1] < 6 * VECTOR_LANES and g.taps >= 2 * prod(g.stride)
    return not g.channels_last and short_rows and p.x_channels >= VECTOR_LANES


@dataclass(frozen=True)
class Product:
    """Runs the problem as it is stated, on about `positions` windows at a time."""

    positions: int
    arrangement: Arrangement

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        op = {"conv": _conv, "data_grad": _data_grad, "weight_grad": _weight_grad}[p.op]
        return op(Matrices(p, target, self.arrangement), Tiles(p, target, self.positions), a, b)


def tiled_product(p: Problem, target: Target, tile_bytes: int) -> Product:
    fewest = min(MIN_TILE_POSITIONS, MAX_TILE_BYTES // p.window_bytes)
    positions = max(tile_bytes // p.window_bytes, fewest, 1)
    # Joining the tiles copies the result. Unless the windows are much larger, that costs more
    # than keeping them in cache saves.
    made = {"conv": p.y_channels, "data_grad": p.x_channels * prod(p.geometry.stride)}.get(p.op, 0)
    if not p.overlapping or p.x_channels * p.geometry.taps <= 3 * made:
        positions = p.positions
    return Product(positions, arrange(p, Tiles(p, target, positions).positions_per_example))


def _conv(m: Matrices, tiles: Tiles, x: Array, w: Array) -> Array:
    outputs_first = not m.by_rows or not m.problem.taps_first
    weights = m.of_weight(w, outputs_first)

    def tile(g: Geometry, x: Array) -> Array:
        columns = m.of_windows(g, x)
        if m.by_rows:
            return m.to_grid(g, m.product(columns, weights, transposed=outputs_first))
        return m.to_grid(g, m.product(weights, columns))

    return tiles.conv(tile, x)


def _data_grad(m: Matrices, tiles: Tiles, y: Array, w: Array) -> Array:
    outputs_first = m.by_rows and not m.problem.taps_first
    weights = m.of_weight(w, outputs_first)

    def tile(g: Geometry, y: Array) -> Array:
        grid = m.of_grid(g, y, m.by_rows)
        if m.by_rows:
            return m.to_image(g, m.product(grid, weights, transposed=not outputs_first))
        return m.to_image(g, m.product(weights, grid))

    return tiles.data_grad(tile, y)


def _weight_grad(m: Matrices, tiles: Tiles, x: Array, y: Array) -> Array:
    def tile(g: Geometry, x: Array, y: Array) -> Array:
        grid = m.of_grid(g, y, by_rows=False)
        w = m.product(grid, m.of_windows(g, x), transposed=not m.by_rows)
        return w.sum(0) if m.per_example else w

    return m.to_weight(tiles.weight_grad(tile, x, y))
