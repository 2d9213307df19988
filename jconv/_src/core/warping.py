"""What `grid_sample` and `max_unpool` are asked to compute: cells chosen by an array."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.polynomial import polynomial

from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Ints, with_item

# For each tap, its weight as a polynomial in the way from the cell below a point to the next.
_WEIGHTS: dict[str, list[list[float]]] = {
    "nearest": [[1]],
    "linear": [[1, -1], [0, 1]],
    "cubic": [
        [0, -0.75, 1.5, -0.75],
        [1, 0, -2.25, 1.25],
        [0, 0.75, 1.5, -1.25],
        [0, 0, -0.75, 0.75],
    ],
}


@dataclass(frozen=True)
class Warp:
    """Reads an image at points, with zeros around it; or if `transposed`, adds to it there.

    The points are (N, count, rank), in cells, with the last axis first. The image has its spatial
    axes flattened, and so has the same layout as the values at the points.
    """

    mode: str
    size: Ints  # Of the image, with the last axis first too.
    orders: Ints  # Of the derivative along each axis.
    channels_last: bool
    transposed: bool = False

    @property
    def taps(self) -> int:
        """On each axis."""
        return len(_WEIGHTS[self.mode])

    @property
    def first_tap(self) -> int:
        """From the cell below a point."""
        return -((self.taps - 1) // 2)

    def polynomials(self, axis: int) -> list[list[float]]:
        """Each tap's coefficients, highest power first."""
        rows = polynomial.polyder(np.array(_WEIGHTS[self.mode], float), self.orders[axis], axis=1)
        return rows[:, ::-1].tolist()

    def derived(self, axis: int) -> "Warp":
        return replace(self, orders=with_item(self.orders, axis, self.orders[axis] + 1))

    @property
    def strides(self) -> Ints:
        """In cells."""
        return tuple(prod(self.size[:axis]) for axis in range(len(self.size)))


@dataclass(frozen=True)
class IndexedProblem:
    """From an array of (N, C, cells), or of (N, cells, C), to one with another count of cells."""

    source_shape: Ints
    cells: int  # Of the result.
    channels_last: bool
    source_dtype: np.dtype
    dtype: np.dtype
    epilogue: Formula

    @property
    def channel_axis(self) -> int:
        return 2 if self.channels_last else 1

    @property
    def cell_axis(self) -> int:
        return 3 - self.channel_axis

    @property
    def channels(self) -> int:
        return self.source_shape[self.channel_axis]

    @property
    def result_shape(self) -> Ints:
        inner = (self.cells, self.channels) if self.channels_last else (self.channels, self.cells)
        return self.source_shape[0], *inner

    @property
    def sum_dtype(self) -> np.dtype:
        return accumulation_dtype(self.dtype)

    @property
    def products(self) -> int:
        return 0


@dataclass(frozen=True)
class WarpProblem(IndexedProblem):
    warp: Warp
    points: int

    @property
    def taps(self) -> int:
        return self.warp.taps ** len(self.warp.size)

    @property
    def products(self) -> int:
        return self.source_shape[0] * self.channels * self.points * self.taps


@dataclass(frozen=True)
class SlopeProblem(WarpProblem):
    """The cotangent of a warp's points, from its image, the points and its result's cotangent."""

    @property
    def result_shape(self) -> Ints:
        return self.source_shape[0], self.points, len(self.warp.size)
