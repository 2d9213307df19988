"""Stage the part of the source that a tile of positions reads."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.ir import Operand, Pointer, dot
from jconv._src.backends.native.codegen.routine import FIRST, Body, Child
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.copies import AXES
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, Boxes
from jconv._src.backends.native.steps.boxes import Box, Transfer, in_whole_vectors, plan_transfer
from jconv._src.backends.native.steps.view import Line, View
from jconv._src.core.geometry import Ints, round_up, with_item


class Cover(NamedTuple):
    """The runs of cells that are staged along one axis.

    A stride makes a run for each of its residues, and a dilation longer than the tile one for each
    tap. So no more is staged than is read, however large either is.
    """

    starts: Ints
    halo: int  # The cells of a run beyond one for each position.
    gap: int  # The source's cells from one staged cell to the next.
    places: dict[int, tuple[int, int]]  # Of each offset: its run, and its cell in that run.


def is_gapless(line: Line) -> bool:
    """Whether the windows leave no cell of the source unread."""
    return line.step <= len(line.offsets) == line.offsets[-1] - line.offsets[0] + 1


@lru_cache(256)
def _cover(offsets: Ints, gap: int, longest_jump: int) -> Cover:
    starts: list[int] = []
    places, previous = {}, None
    for offset in sorted(offsets, key=lambda offset: (offset - offsets[0]) % gap):
        if previous is None or (offset - previous) % gap or offset - previous > longest_jump * gap:
            starts.append(offset)
        places[offset], previous = (len(starts) - 1, (offset - starts[-1]) // gap), offset
    return Cover(tuple(starts), max(cell for _, cell in places.values()), gap, places)


@dataclass(frozen=True)
class Loader:
    """At run time: copies the boxes of a tile, or finds the tile in its array."""

    load: Child | None
    lines: Child
    boxes: Boxes
    array_bytes: Ints  # The source's strides.

    def list_lines(self, f: Body, origin: Sequence[Operand]) -> None:
        for _, corner in self.boxes.corners(origin):
            self.lines(f.buffer(FIRST), f.words(corner))

    def fetch(self, f: Body, scratch: Pointer, origin: Sequence[Operand]) -> Pointer:
        """`origin` has a group, a summed channel and a position."""
        if self.load is None:
            return f.buffer(FIRST) + dot(
                list(map(operator.mul, origin, self.boxes.steps)), self.array_bytes
            )
        for number, corner in self.boxes.corners(origin):
            self.load(f.buffer(FIRST), scratch + number * self.boxes.bytes, f.words(corner))
        return scratch


class Needs(NamedTuple):
    """How a kernel wants its source."""

    view: View
    simd: Simd
    order: Ints
    offsets: tuple[Ints, ...]  # On each of the view's lines.
    keeps_stride: tuple[bool, ...]  # There, all cells are one run and the kernel does the striding.
    units: Ints  # It reads whole blocks of these many groups, channels and positions.
    reads_vectors: bool
    in_place: bool  # Then nothing is staged.


class Staging:
    """The plan of a Loader, for `counts` of groups, summed channels and positions."""

    def __init__(self, needs: Needs, counts: Ints) -> None:
        self.needs, self.counts, view = needs, counts, needs.view
        self.covers = [
            _cover(offsets, 1 if dense else line.step, min(count, line.dilation))
            for line, offsets, dense, count in zip(
                view.lines, needs.offsets, needs.keeps_stride, counts[BATCH:], strict=True
            )
        ]
        self.steps = view.steps
        self.gaps = (1, 1, *(cover.gap for cover in self.covers))
        halos = (0, 0, *(cover.halo for cover in self.covers))
        self.jumps = tuple(map(operator.floordiv, self.steps, self.gaps))
        cells = [
            (n - 1) * jump + halo + 1
            for n, jump, halo in zip(counts, self.jumps, halos, strict=True)
        ]
        if needs.reads_vectors:
            cells = list(in_whole_vectors(cells, needs.order, needs.simd))
        self.box = Box.packed(cells, needs.order, needs.simd)
        self.box_size = round_up(self.box.size, needs.simd.lanes)
        self.box_count = prod(len(cover.starts) for cover in self.covers)
        self.in_place = needs.in_place
        self.name = "read input" if self.in_place else "stage input"

    @cached_property
    def strides(self) -> Ints:
        """From one group, summed channel or position to the next."""
        if self.in_place:
            return tuple(map(operator.mul, self.needs.view.source.strides, self.steps))
        return tuple(map(operator.mul, self.box.strides, self.jumps))

    def places(self, axis: int, offsets: Sequence[int]) -> np.ndarray:
        """Where a tile's first position finds these offsets of one axis."""
        if self.in_place:
            return np.array(offsets, np.int64) * self.needs.view.source.strides[axis]
        cover, *inner = self.covers[axis - BATCH :]
        run_stride = self.box_size * prod(len(other.starts) for other in inner)
        places = np.array([cover.places[offset] for offset in offsets], np.int64).reshape(-1, 2)
        return places @ (run_stride, self.box.strides[axis])

    @cached_property
    def _transfer(self) -> Transfer:
        view, source = self.needs.view, self.needs.view.source
        starts = ((0,), (0,), *(cover.starts for cover in self.covers))
        totals = with_item(view.sizes[:AXES], CHANNEL, view.summed)
        shifted = [
            at != (0,) or n < total
            for at, n, total in zip(starts, self.counts, totals, strict=True)
        ]
        return plan_transfer(
            self.needs.simd, source, self.box, is_load=True, steps=self.gaps, shifted=tuple(shifted)
        )

    @property
    def bytes(self) -> int:
        """A kernel's last block may read past the tile, and discard what it makes of that."""
        beyond = [-n % unit for n, unit in zip(self.counts, self.needs.units, strict=True)]
        slack = dot(beyond, self.strides) + self.needs.simd.lanes
        return (self.box_count * self.box_size + slack) * self.needs.simd.itemsize

    @property
    def cycles(self) -> float:
        if not self.in_place:
            return self.box_count * self._transfer.cycles
        # The rows that a tile shares with the one before it are mostly still in the cache.
        axis = next((a for a in (DEPTH, HEIGHT) if self.needs.view.sizes[a] > 1), WIDTH)
        new = min(1, self.counts[axis] * self.jumps[axis] / self.box.counts[axis])
        return self.box_count * self._transfer.streaming_cycles * (0.25 + 0.75 * new)

    def boxes(self) -> Boxes:
        starts = itertools.product(*(cover.starts for cover in self.covers[1:]))
        return Boxes(np.array(list(starts)), self.box_size * self.needs.simd.itemsize, self.steps)

    def loader(self) -> Loader:
        load = None if self.in_place else self._transfer.load()
        strides = self.needs.view.source.byte_strides
        return Loader(load, self._transfer.lines(), self.boxes(), strides)
