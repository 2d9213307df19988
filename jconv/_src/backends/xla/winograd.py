"""The "winograd" algorithm: Winograd's minimal filtering along the first spatial axis.

Four outputs of a 3-tap filter take 6 products instead of 12. The products at one interpolation
point form a smaller convolution, so all the points together are one grouped "matmul". A longer
kernel is cut into pieces of four taps, which share the transformed image, and a strided layer
runs in `phases`. Transforming a second axis costs XLA more in memory passes than it saves.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src import compat
from jconv._src.backends.xla import matmul
from jconv._src.backends.xla.arrays import total, zero_pad
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.fence import fenced_permute
from jconv._src.backends.xla.phases import InPhases, has_phases, in_phases
from jconv._src.backends.xla.rewrites import InOtherLayout, Mirrored, by_examples_if_large
from jconv._src.backends.xla.tiling import Tiles
from jconv._src.backends.xla.windows import padded_image
from jconv._src.core.geometry import Geometry, ceil_div, with_item
from jconv._src.core.layouts import permute, split_axis
from jconv._src.core.plan import Plan, Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import UNKNOWN_TARGET, Target

NAME = "winograd"

TILE_BYTES = 32 << 20
TILE = 4  # Outputs per transform, and the most taps per piece.
POINTS = (0, 1, -1, 2, -0.5, 0.5)  # And infinity. Magnitudes near 1 keep rounding errors small.


def declines(p: Problem) -> str | None:
    g = p.geometry
    if p.is_integer:
        return "its sums are not exact"
    if p.causal:
        return "it mixes later samples into earlier results, which a causal op forbids"
    if not has_phases(g):
        return "an axis has both a stride and a dilation"
    if g.kernel[0] <= g.stride[0]:
        return "it needs more taps than the stride on the first spatial axis"
    return None


def pieces(g: Geometry) -> int:
    return ceil_div(g.kernel[0], TILE)


def as_conv(p: Problem) -> Problem:
    """The convolution of stride 1 that a convolution or a data gradient comes down to."""
    p = p if p.geometry.unit_stride else in_phases(p, channels_last=True)
    return p.mirrored() if p.op == "data_grad" else p


def saving(p: Problem) -> float:
    """The products of a direct sum over this algorithm's, whose last tile may be partly empty."""
    inner = _Transforms(as_conv(p), UNKNOWN_TARGET).inner
    return (p.positions * p.weight_size) / (inner.positions * inner.weight_size)


def plan(p: Problem, target: Target) -> Plan | str:
    return declines(p) or xla_plan(NAME, p, target, _in_parts)


def _in_parts(p: Problem, target: Target) -> Recipe:
    if p.geometry.rank == 3:  # A volume has too few rows for "matmul" to cut it into good tiles.
        return by_examples_if_large(_recipe, p, target, 3 * p.data_size)
    return _recipe(p, target)


def _recipe(p: Problem, target: Target, order: str | None = None) -> Recipe:
    order = order or p.weight_order
    if not p.geometry.unit_stride:
        # Space to depth copies the weight, so the caller's order no longer counts.
        return InPhases(_recipe(in_phases(p, True), target, "OIK"), channels_last=True)
    if p.op == "data_grad":
        return Mirrored(_recipe(p.mirrored(), target, order))
    last = replace(p.with_layout(True), weight_order=order)
    inner = _Transforms(last, target).inner
    copied = inner.positions * inner.window_bytes
    # Where fences are conditionals, a band costs more, and only narrow layers repay it.
    whole = copied <= 2 * TILE_BYTES or (p.y_channels >= 64 and not compat.BARRIERS_STOP_FUSION)
    band = max(p.positions * TILE_BYTES // (2 * copied), TILE * matmul.MIN_TILE_POSITIONS)
    first = not p.geometry.channels_last
    recipe = AtPoints(order, None if whole or p.op != "conv" else band, ends_in_barrier=first)
    return InOtherLayout(recipe) if first else recipe


@dataclass(frozen=True)
class AtPoints:
    weight_order: str
    band: int | None  # Windows. A large image's transform is never written to memory whole.
    ends_in_barrier: bool  # Fused into a transpose, the last transform would not vectorize.

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        p = replace(p, weight_order=self.weight_order)
        a, b = a.astype(p.sum_dtype), b.astype(p.sum_dtype)
        whole = _Transforms(p, target)

        def multiply(inner: Problem, a: Array, b: Array) -> Array:
            return matmul.tiled_product(inner, target, TILE_BYTES)(inner, target, a, b)

        def band(g: Geometry, x: Array) -> Array:
            part = _Transforms(replace(p, geometry=g), target)
            return part.grid_back(multiply(part.inner, part.image(x), weight))

        if p.op == "weight_grad":
            result = whole.weight_back(multiply(whole.inner, whole.image(a), whole.grid(b)))
        else:
            weight = whole.weight(b)
            tiles = Tiles(p, target, self.band or p.positions, unit=TILE * whole.dilation)
            result = tiles.conv(band, a)
        return lax.optimization_barrier(result) if self.ends_in_barrier else result


@functools.cache
def _matrices(taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook matrices with one row per point, for the image, the weight and the grid."""
    count = TILE + taps - 1

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(POINTS[: count - 1], terms, increasing=True), at_infinity])

    image = np.linalg.inv(evaluate(count)).T
    # Moving each row's scale to the weight leaves the image's coefficients exact in binary.
    scale = np.array([[row[np.abs(row) > 1e-9][-1]] for row in image])
    return np.round(image / scale, 9), evaluate(taps) * scale, evaluate(TILE)


class _Transforms:
    """Moves channels-last arrays to and from the interpolation points, which become outer groups.

    With dilation d the axis is read as (tile, cell of the tile, d), so the d interleaved
    sequences stay neighbours in memory and form a new spatial axis with one tap.
    """

    def __init__(self, p: Problem, target: Target) -> None:
        self.target = target
        g = self.geometry = p.geometry
        self.dtype = p.sum_dtype
        self.taps = min(g.kernel[0], TILE)
        self.pieces = pieces(g)
        self.points = TILE + self.taps - 1
        self.dilation = g.dilation[0]
        self.tiles = ceil_div(g.grid[0], TILE * self.dilation)
        self.for_image, self.for_weight, self.for_grid = _matrices(self.taps)
        # In whole steps of the dilation, or cutting windows would pad the transformed image again.
        others = [ceil_div(n, d) * d for n, d in zip(g.covered, g.dilation, strict=True)][1:]
        size = (self.tiles + self.pieces - 1, self.dilation, *others)
        inner = replace(
            g,
            size=size,
            grid=(self.tiles, self.dilation, *g.grid[1:]),
            kernel=(self.pieces, 1, *g.kernel[1:]),
            stride=(1, *g.stride),
            dilation=(1, 1, *g.dilation[1:]),
            padding=((0, 0),) * len(size),
            groups=self.points * g.groups,
        )
        order = "KIO" if p.taps_first else "OKI"
        self.inner = replace(p, geometry=inner, dtype=self.dtype, weight_order=order)

    def image(self, x: Array) -> Array:
        count, _, *others = self.inner.geometry.size
        lengths = ((count + 1) * TILE * self.dilation, *others)
        x = self._tiled(padded_image(self.target, self.geometry, x, lengths))
        cells = [x[:, i // TILE : i // TILE + count, i % TILE] for i in range(self.points)]
        return self._to_points(self.for_image, cells)

    def grid(self, y: Array) -> Array:
        y = self._tiled(zero_pad(y, 1, [(0, self.tiles * TILE * self.dilation - y.shape[1])]))
        return self._to_points(self.for_grid, jnp.unstack(y, axis=2))

    def grid_back(self, y: Array) -> Array:
        points = jnp.unstack(split_axis(y, y.ndim - 1, self.points), axis=-2)
        y = lax.collapse(self._combine(self.for_grid.T, points, 2), 1, 4)
        return y[:, : self.geometry.grid[0]]

    def weight(self, w: Array) -> Array:
        layout = self.inner.weight_order
        axis = layout.index("K")
        w = (permute if self.inner.taps_first else partial(fenced_permute, self.target))(
            w, "OIK", layout
        )
        w = zero_pad(w, axis, [(0, self.pieces * self.taps - w.shape[axis])])
        w = jnp.expand_dims(split_axis(w, axis, self.pieces), axis + 2)
        w = self._combine(self.for_weight, jnp.unstack(w, axis=axis + 1), 0)
        return lax.collapse(permute(w, "P" + layout, "POIK"), 0, 2)

    def weight_back(self, w: Array) -> Array:
        points = jnp.unstack(split_axis(w, 0, self.points))
        w = lax.collapse(self._combine(self.for_weight.T, points, 3), 2, 5)
        return w[:, :, : self.geometry.kernel[0]]

    def _tiled(self, data: Array) -> Array:
        return split_axis(split_axis(data, 1, data.shape[1] // (TILE * self.dilation)), 2, TILE)

    def _to_points(self, matrix: np.ndarray, cells: Sequence[Array]) -> Array:
        axis = cells[0].ndim - 1
        return lax.collapse(self._combine(matrix, cells, axis), axis)

    def _combine(self, matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
        """Multiply the stacked `parts` by `matrix`, whose rows become a new axis."""
        shape = with_item((1,) * (parts[0].ndim + 1), axis, len(matrix))
        columns = matrix.T.astype(self.dtype)
        return total(
            column.reshape(shape) * jnp.expand_dims(part, axis)
            for column, part in zip(columns, parts, strict=True)
        )
