"""What a resize is asked to compute: on each axis, a banded matrix that is known when tracing."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Ints

MAX_AXES = 3  # From the first that one resampling changes to the last.


@dataclass(frozen=True, eq=False, repr=False)
class Taps:
    """Result j is the sum of neighbouring cells from `starts[j]` on, times weights of its own."""

    size: int  # Of the source.
    starts: np.ndarray
    ends: np.ndarray  # Of each result's weights.
    weights: np.ndarray

    @classmethod
    def of_entries(
        cls, size: int, count: int, results: np.ndarray, cells: np.ndarray, weights: np.ndarray
    ) -> "Taps":
        """Weights on the same cell are added. Zeros at the ends are dropped, and so read no NaN."""
        is_read = weights != 0
        results, cells = (np.broadcast_to(a, weights.shape)[is_read] for a in (results, cells))
        starts, stops = np.full(count, size), np.zeros(count, int)
        np.minimum.at(starts, results, cells)
        np.maximum.at(stops, results, cells + 1)
        starts = np.minimum(starts, stops)
        ends = np.cumsum(stops - starts)
        places = ends[results] - stops[results] + cells
        return cls(size, starts, ends, np.bincount(places, weights[is_read]).astype(float))

    @classmethod
    def of(cls, size: int, cells: np.ndarray, weights: np.ndarray) -> "Taps":
        """From a row of cells and of weights for each result."""
        return cls.of_entries(size, len(cells), np.arange(len(cells))[:, None], cells, weights)

    @property
    def count(self) -> int:
        return len(self.starts)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @cached_property
    def copies(self) -> bool:
        return bool((self.lengths == 1).all() and (self.weights == 1).all())

    @cached_property
    def transposed(self) -> "Taps":
        results = np.repeat(np.arange(self.count), self.lengths)
        cells = np.arange(len(results)) + (self.starts + self.lengths - self.ends)[results]
        return Taps.of_entries(self.count, self.size, cells, results, self.weights)

    def part(self, results: range) -> tuple["Taps", range]:
        """Only these results, and the cells that they read."""
        own = slice(results.start, results.stop)
        starts, lengths = self.starts[own], self.lengths[own]
        reads = lengths > 0
        first = int(starts[reads].min(initial=self.size - 1))
        cells = range(first, int((starts + lengths)[reads].max(initial=first + 1)))
        ends = np.cumsum(lengths)
        weights = self.weights[self.ends[own.start] - lengths[0] :][: ends[-1]]
        return Taps(len(cells), (starts - first) * reads, ends, weights), cells

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """As `of` takes them. A short row is filled up with weights of 0."""
        steps = np.arange(max(1, self.longest))
        exists = steps < self.lengths[:, None]
        weights = np.zeros(exists.shape)
        weights[exists] = self.weights
        return self.starts[:, None] + steps * exists, weights

    @cached_property
    def _digest(self) -> bytes:
        arrays = np.array([self.size, self.count]), self.starts, self.ends, self.weights
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taps) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"Taps({self.size} to {self.count}, {self._digest.hex()[:8]})"


@dataclass(frozen=True)
class Resampling:
    first_axis: int
    forward: tuple[Taps | None, ...]  # From that axis on. None leaves an axis as it is.
    transposed: bool = False

    @property
    def taps(self) -> dict[int, Taps]:
        axes = enumerate(self.forward, self.first_axis)
        return {axis: t.transposed if self.transposed else t for axis, t in axes if t is not None}

    def shape(self, source: Ints) -> Ints:
        axes = enumerate(self.forward, self.first_axis)
        sizes = {axis: t.size if self.transposed else t.count for axis, t in axes if t is not None}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(source))

    @property
    def axes(self) -> range:
        return range(self.first_axis, self.first_axis + len(self.forward))


@dataclass(frozen=True)
class ResampleProblem:
    resampling: Resampling
    source_shape: Ints
    source_dtype: np.dtype
    dtype: np.dtype
    epilogue: Formula

    @property
    def result_shape(self) -> Ints:
        return self.resampling.shape(self.source_shape)

    @property
    def sum_dtype(self) -> np.dtype:
        return accumulation_dtype(self.dtype)

    @property
    def channel_axis(self) -> int:
        """The axis along which an epilogue's short operands run."""
        axes, last = self.resampling.axes, len(self.source_shape) - 1
        return axes.start - 1 if axes.start and last in axes else last

    @property
    def products(self) -> int:
        """If the axes are taken in their order."""
        total, size = 0, prod(self.source_shape)
        for taps in self.resampling.taps.values():
            total += size // max(taps.size, 1) * len(taps.weights)
            size = size // max(taps.size, 1) * taps.count
        return total
