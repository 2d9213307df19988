"""The "matmul" algorithm: windows and a matrix product, or a product and overlap-add."""

from functools import partial
from math import prod

from jax import Array

from jconv._src.backends.xla.arrays import VECTOR_LANES
from jconv._src.backends.xla.matrices import Matrices
from jconv._src.backends.xla.phases import has_phases, in_phases, run_in_phases
from jconv._src.backends.xla.rewrites import (
    run_by_examples,
    run_by_groups,
    run_in_other_layout,
    run_mirrored,
)
from jconv._src.backends.xla.tiling import Tiles
from jconv._src.core.geometry import Geometry
from jconv._src.core.problem import Problem

WINDOW_TILE_BYTES = 4 << 20
# Overlap-add pays for each tile with a pass over the image, so its tiles are larger.
OVERLAP_TILE_BYTES = 14 << 20
ACCELERATOR_TILE_BYTES = 1 << 30  # There, tiles only bound the memory.
MIN_TILE_POSITIONS = 512  # Each tile packs the weight again.
MAX_TILE_BYTES = 96 << 20  # With very long windows, memory counts for more than that.


def declines(p: Problem) -> str | None:
    return None


def run(p: Problem, a: Array, b: Array) -> Array:
    if p.op == "data_grad" and p.overlapping:
        return run_by_examples(_run, p, a, b, p.positions * p.window_bytes // p.dtype.itemsize)
    return _run(p, a, b)


def _run(p: Problem, a: Array, b: Array) -> Array:
    if _better_in_phases(p):
        conv = partial(run_mirrored, _run_in_better_layout)
        return run_in_phases(conv, p, a, b, p.geometry.channels_last)
    if _better_mirrored(p):
        return run_mirrored(_run_in_better_layout, p, a, b)
    return _run_in_better_layout(p, a, b)


def _better_in_phases(p: Problem) -> bool:
    """Whether a strided data gradient moves fewer values by convolving all phases from windows of y."""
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
    if g.taps == 1:  # Nothing is copied but the y of a weight gradient, which is transposed.
        return p.op == "weight_grad" and g.channels_last and p.x_channels < p.y_channels
    ratio = p.y_channels * prod(g.size) / (p.x_channels * prod(g.grid))
    if p.op == "weight_grad":
        return ratio < 0.5
    # Mirroring trades copying windows for overlap-add, which wins only on short rows of few taps.
    adding_wins = (
        not g.channels_last and g.taps <= 9 and 24 <= g.grid[-1] < 128 and not p.is_integer
    )
    return ratio < (2 if adding_wins == (p.op == "conv") else 0.5)


def _run_in_better_layout(p: Problem, a: Array, b: Array) -> Array:
    if _better_in_other_layout(p):
        return run_in_other_layout(_run_grouped, p, a, b)
    return _run_grouped(p, a, b)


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


def _run_grouped(p: Problem, a: Array, b: Array) -> Array:
    if p.platform != "cpu":
        return multiply(p, a, b, ACCELERATOR_TILE_BYTES)
    groups = p.geometry.groups
    if groups > 1 and p.window_bytes * MIN_TILE_POSITIONS > 8 * WINDOW_TILE_BYTES:
        group_bytes = p.window_bytes // groups * p.positions
        return run_by_groups(_run_tiled, p, a, b, max(1, WINDOW_TILE_BYTES // group_bytes))
    return _run_tiled(p, a, b)


def _run_tiled(p: Problem, a: Array, b: Array) -> Array:
    return multiply(p, a, b, OVERLAP_TILE_BYTES if p.op == "data_grad" else WINDOW_TILE_BYTES)


def multiply(p: Problem, a: Array, b: Array, tile_bytes: int) -> Array:
    """Run the problem as it is stated, with about `tile_bytes` of windows at a time."""
    fewest = min(MIN_TILE_POSITIONS, MAX_TILE_BYTES // p.window_bytes)
    positions = max(tile_bytes // p.window_bytes, fewest, 1)
    # Putting the tiles' results together is a copy, which outweighs keeping few windows in cache.
    made = {"conv": p.y_channels, "data_grad": p.x_channels * prod(p.geometry.stride)}.get(p.op, 0)
    whole = not p.overlapping or p.x_channels * p.geometry.taps <= 3 * made
    tiles = Tiles(p, p.positions if whole else positions)
    matrices = Matrices(p, tiles.positions_per_example)
    op = {"conv": _conv, "data_grad": _data_grad, "weight_grad": _weight_grad}[p.op]
    return op(matrices, tiles, a, b)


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
