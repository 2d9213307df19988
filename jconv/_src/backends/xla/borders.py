"""Padding that repeats the image's own cells, and its adjoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jax import Array, lax

from jconv._src.backends.xla.arrays import total, zero_pad
from jconv._src.backends.xla.indexing import AxisModes, gather, scatter
from jconv._src.core.geometry import Geometry, Modes, Pair, with_item

_MIRRORS = ("reflect", "symmetric")


class _Copy(NamedTuple):
    """`length` cells from `start` on fill a border of `amount` cells. One cell may fill many."""

    start: int
    length: int
    amount: int


def _stages(size: int, before: int, after: int, mode: str) -> Iterator[tuple[_Copy, _Copy]]:
    """Grow an axis in steps that each copy whole periods, so a long border takes few of them."""
    if mode == "replicate" or size == 1:
        yield _Copy(0, 1, before), _Copy(size - 1, 1, after)
        return
    edge = int(mode == "reflect")  # Whether the mirror leaves out the edge cell.
    period = size - edge
    while before or after:
        room = (size - edge) // period * period
        front, back = min(before, room), min(after, room)
        starts = (edge, size - edge - back) if mode in _MIRRORS else (room - front, size - room)
        yield _Copy(starts[0], front, front), _Copy(starts[1], back, back)
        size, before, after = size + front + back, before - front, after - back


def _steps(g: Geometry, modes: Modes) -> Iterator[tuple[int, bool, _Copy, _Copy]]:
    """Each has an axis, whether it mirrors, and the two borders."""
    for axis, (size, (before, after), mode) in enumerate(
        zip(g.size, g.padding, modes, strict=True)
    ):
        if mode != "zeros" and (before > 0 or after > 0):
            kept = size + min(before, 0) + min(after, 0)
            for front, back in _stages(kept, max(before, 0), max(after, 0), mode):
                yield g.first_spatial_axis + axis, mode in _MIRRORS, front, back


def _plain_part(g: Geometry, modes: Modes) -> list[Pair]:
    """All cropping, and the padding with zeros."""
    pairs = zip(g.padding, modes, strict=True)
    return [(a, b) if mode == "zeros" else (min(a, 0), min(b, 0)) for (a, b), mode in pairs]


def _cell_by_cell(g: Geometry, modes: Modes) -> tuple[Geometry, AxisModes]:
    ones = (1,) * g.rank
    changed = {axis: mode for axis, mode in enumerate(modes) if g.padding[axis] != (0, 0)}
    return replace(g, grid=g.padded_size, kernel=ones, stride=ones), changed


def extend(g: Geometry, x: Array, modes: Modes) -> Array:
    """Crop by the negative amounts of the padding, then pad by the positive ones."""
    if g.is_symbolic:
        cells, changed = _cell_by_cell(g, modes)
        return gather(cells, x, changed)
    x = zero_pad(x, g.first_spatial_axis, _plain_part(g, modes))

    def border(x: Array, axis: int, mirrors: bool, copy: _Copy) -> Array:
        cells = lax.slice_in_dim(x, copy.start, copy.start + copy.length, axis=axis)
        cells = lax.rev(cells, [axis]) if mirrors else cells
        return lax.broadcast_in_dim(cells, with_item(x.shape, axis, copy.amount), range(x.ndim))

    for axis, mirrors, front, back in _steps(g, modes):
        head, tail = (border(x, axis, mirrors, copy) for copy in (front, back))
        x = lax.concatenate([head, x, tail], axis)
    return x


def retract(g: Geometry, y: Array, modes: Modes) -> Array:
    """Add each border cell to the cell that it repeats: the adjoint of `extend`."""
    if g.is_symbolic:
        cells, changed = _cell_by_cell(g, modes)
        return scatter(cells, y, changed)

    def returned(border: Array, axis: int, mirrors: bool, copy: _Copy, size: int) -> Array:
        if copy.length < copy.amount:
            border = border.sum(axis, dtype=border.dtype, keepdims=True)
        border = lax.rev(border, [axis]) if mirrors else border
        return zero_pad(border, axis, [(copy.start, size - copy.start - copy.length)])

    for axis, mirrors, front, back in reversed(list(_steps(g, modes))):
        size = y.shape[axis] - front.amount - back.amount
        head, middle, tail = lax.split(y, (front.amount, size, back.amount), axis)
        borders = [(border, copy) for border, copy in [(head, front), (tail, back)] if copy.amount]
        y = total([middle, *(returned(b, axis, mirrors, copy, size) for b, copy in borders)])
    return zero_pad(y, g.first_spatial_axis, [(-a, -b) for a, b in _plain_part(g, modes)])
