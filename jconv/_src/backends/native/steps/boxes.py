"""Lay out a tile of scratch, and plan the copy between it and an array."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

from jconv._src.backends.native.codegen.integers import SINGLE, Packing
from jconv._src.backends.native.codegen.ir import itemsize
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.copies import AXES, Axis, Load, Store
from jconv._src.backends.native.kernels.prefetch import ListLines
from jconv._src.core import rates
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item

# Orders of a tile's six axes, for data and for a weight.
PLANES = (0, 1, 2, 3, 4, 5)
CHANNELS_LAST = (0, 2, 3, 4, 5, 1)
GROUPS_LAST = (1, 2, 3, 4, 5, 0)

MAX_SHUFFLED_PITCH = 4
ONCE = Axis(0, 0, 1, 1, 1, 0, 0, 0)


class Strided(NamedTuple):
    """An array in memory."""

    dtype: str
    sizes: Ints
    strides: Ints
    packing: Packing = SINGLE
    packed_stride: int = 0  # Between the channels of one lane.

    @property
    def byte_strides(self) -> Ints:
        return tuple(stride * itemsize(self.dtype) for stride in self.strides)


class Box(NamedTuple):
    """A tile's shape in scratch."""

    counts: Ints
    strides: Ints
    size: int

    @classmethod
    def packed(cls, counts: Sequence[int], order: Ints, skewed_for: Simd | None = None) -> "Box":
        strides, size = [0] * len(counts), 1
        for axis in reversed(order):
            if (
                skewed_for
                and counts[axis] > 1
                and size * skewed_for.itemsize % rates.CONFLICT_BYTES == 0
            ):
                size += LINE_BYTES // skewed_for.itemsize
            strides[axis], size = size, size * counts[axis]
        return cls(tuple(counts), tuple(strides), size)


def in_whole_vectors(counts: Sequence[int], order: Ints, simd: Simd) -> Ints:
    return with_item(tuple(counts), order[-1], round_up(counts[order[-1]], simd.lanes))


class Transfer:
    """The loops of a copy, in the order of the array's addresses."""

    def __init__(
        self,
        simd: Simd,
        array: Strided,
        box: Box,
        *,
        is_load: bool,
        steps: Ints = (1,) * AXES,
        shifted: tuple[bool, ...] = (False,) * AXES,
        channel_strides: Ints = (0,) * AXES,
    ) -> None:
        """An axis is `shifted` if even a box as long as the array may start elsewhere than at 0."""
        self.simd, self.array, self.dtype, self.is_load = simd, array, array.dtype, is_load
        columns = array.sizes, box.counts, steps, array.strides, box.strides, channel_strides
        axes = [Axis(index, 1, *row) for index, row in enumerate(zip(*columns, strict=True))]
        self.axes = _merged(sorted(axes, key=lambda axis: -axis.array_stride), shifted)
        contiguous = max(self.axes, key=lambda axis: (axis.tile_stride == 1, axis.count))
        nearest = min(self.axes, key=lambda a: (min(a.count, a.size) == 1, a.array_stride * a.step))
        choices: list[tuple[Axis, Axis | None]] = [(contiguous, None)]
        if nearest != contiguous and nearest.channel_stride <= 1:  # A bias is read lane by lane.
            choices.append((nearest, contiguous))
        self.inner, self.across = min(choices, key=lambda choice: self._shuffle_cycles(*choice))

    def _as_innermost(self, axis: Axis) -> Axis:
        """An axis of one cell has any stride, so take the one that is quickest to read."""
        return axis._replace(array_stride=self.array.packing.run) if axis.size == 1 else axis

    def _pitch(self, inner: Axis) -> int:
        pitch = self._as_innermost(inner).array_stride * inner.step
        most = max(MAX_SHUFFLED_PITCH, 2 * self.array.packing.run) if self.is_load else 1
        return pitch if 0 < pitch <= most else 0

    def _shuffle_cycles(self, inner: Axis, across: Axis | None) -> float:
        lanes = self.simd.lanes
        runs = prod(axis.count for axis in self.axes) // inner.count
        one_by_one = 2 * (rates.LOOP_CYCLES + min(lanes, inner.count))
        per_vector = rates.SHUFFLE_CYCLES * self._pitch(inner) or one_by_one
        per_vector *= self.array.packing.channels / self.array.packing.run**2
        if across is None:
            return runs * (rates.LOOP_CYCLES + ceil_div(inner.count, lanes) * per_vector)
        runs = runs // across.count * round_up(across.count, lanes)
        return runs * (1 + ceil_div(inner.count, lanes) * (per_vector + 2 * rates.SHUFFLE_CYCLES))

    @cached_property
    def memory_cycles(self) -> float:
        runs, run = 1, itemsize(self.dtype)
        for axis in reversed(self.axes):
            stride = axis.array_stride * axis.step * itemsize(self.dtype)
            count = min(axis.count, ceil_div(axis.size, axis.step))
            if stride <= run + LINE_BYTES:
                run += (count - 1) * stride
            else:
                runs *= count
        return runs * (run + rates.RUN_START_BYTES) / rates.BYTES_PER_CYCLE

    @property
    def streaming_cycles(self) -> float:
        """If a kernel touches the box itself, instead of a copy."""
        return self.memory_cycles / 2

    @cached_property
    def cycles(self) -> float:
        return (
            rates.COPY_CYCLES + self._shuffle_cycles(self.inner, self.across) + self.memory_cycles
        )

    def _fields(self) -> dict[str, Any]:
        outer = [a._replace(is_across=int(a == self.across)) for a in self.axes if a != self.inner]
        outer = [ONCE] * (AXES - len(self.axes)) + sorted(outer, key=lambda axis: axis.count > 1)
        return {
            "simd": self.simd,
            "dtype": self.dtype,
            "pitch": self._pitch(self.inner),
            "transposes": self.across is not None,
            "axes": (*outer, self._as_innermost(self.inner)),
        }

    def lines(self) -> ListLines:
        """Runs are made as long as can be. Cells that lie far apart are runs of their own."""
        axes = sorted(self.axes, key=lambda axis: min(axis.count, axis.size) > 1)
        inner = axes.pop()
        while axes and inner.count * inner.step >= inner.size and axes[-1].step == 1:
            length, outer = axes[-1].array_stride // inner.array_stride, axes[-1]
            if length > 2 * inner.size or min(outer.count, outer.size) <= 1:
                break
            inner = _spanning(axes.pop(), inner._replace(step=1), length)
        is_sparse = inner.array_stride * inner.step * itemsize(self.dtype) > LINE_BYTES
        axes = [*axes, inner, *[ONCE] * is_sparse][-AXES:]
        return ListLines(self.simd, self.dtype, 0, False, (*[ONCE] * (AXES - len(axes)), *axes))

    def load(self) -> Load:
        return Load(
            **self._fields(), packing=self.array.packing, channel_stride=self.array.packed_stride
        )

    def store(self, epilogue: Any = IDENTITY, planes: int = 1, stride: int = 0) -> Store:
        return Store(
            **self._fields(),
            epilogue=epilogue,
            lanes_are_channels=self.inner.channel_stride == 1,
            planes=planes,
            plane_stride=stride,
        )


plan_transfer = lru_cache(1024)(Transfer)  # Neighbouring tiles of a search share most copies.


def _spanning(outer: Axis, inner: Axis, length: int) -> Axis:
    """The outer axis, counted in cells of an inner one of this length."""
    sizes = {name: length * getattr(outer, name) for name in ("scale", "size", "count")}
    return inner._replace(coordinate=outer.coordinate, **sizes)


def _merged(axes: list[Axis], shifted: Sequence[bool]) -> list[Axis]:
    """Join each axis that is copied whole to the one outside it, where both sides allow it."""
    merged: list[Axis] = []
    for inner in axes:
        n = inner.count
        is_whole = n == inner.size and inner.step == 1 and not shifted[inner.coordinate]
        if is_whole and n == 1 and inner.tile_stride != 1:
            continue
        outer = merged[-1] if merged else None
        if (
            is_whole
            and outer
            and outer.step == 1
            and outer.strides == tuple(n * stride for stride in inner.strides)
        ):
            merged[-1] = _spanning(outer, inner, n)
        else:
            merged.append(inner)
    return merged
