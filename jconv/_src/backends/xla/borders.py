"""Padding that repeats the image's own cells, and its adjoint."""

from collections.abc import Iterator
from typing import NamedTuple

from jax import Array, lax

from jconv._src.backends.xla.arrays import total, zero_pad
from jconv._src.core.geometry import Geometry, with_item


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
    edge = int(mode == "reflect")  # A mirror does not repeat the edge cell.
    period = size - edge
    while before or after:
        room = (size - edge) // period * period
        front, back = min(before, room), min(after, room)
        starts = (1, size - 1 - back) if mode == "reflect" else (room - front, size - room)
        yield _Copy(starts[0], front, front), _Copy(starts[1], back, back)
        size, before, after = size + front + back, before - front, after - back


def _steps(g: Geometry, mode: str) -> Iterator[tuple[int, _Copy, _Copy]]:
    for axis, (size, (before, after)) in enumerate(zip(g.size, g.padding, strict=True)):
        if before > 0 or after > 0:
            kept = size + min(before, 0) + min(after, 0)
            for front, back in _stages(kept, max(before, 0), max(after, 0), mode):
                yield g.first_spatial_axis + axis, front, back


def extend(g: Geometry, x: Array, mode: str) -> Array:
    """Crop by the negative amounts of the padding, then pad by the positive ones."""
    if mode == "zeros":
        return zero_pad(x, g.first_spatial_axis, g.padding)
    x = zero_pad(x, g.first_spatial_axis, [(min(a, 0), min(b, 0)) for a, b in g.padding])

    def border(x: Array, axis: int, copy: _Copy) -> Array:
        cells = lax.slice_in_dim(x, copy.start, copy.start + copy.length, axis=axis)
        cells = lax.rev(cells, [axis]) if mode == "reflect" else cells
        return lax.broadcast_in_dim(cells, with_item(x.shape, axis, copy.amount), range(x.ndim))

    for axis, front, back in _steps(g, mode):
        x = lax.concatenate([border(x, axis, front), x, border(x, axis, back)], axis)
    return x


def retract(g: Geometry, y: Array, mode: str) -> Array:
    """Add each border cell to the cell that it repeats: the adjoint of `extend`."""
    if mode == "zeros":
        return zero_pad(y, g.first_spatial_axis, [(-a, -b) for a, b in g.padding])

    def returned(border: Array, axis: int, copy: _Copy, size: int) -> Array:
        if copy.length < copy.amount:
            border = border.sum(axis, dtype=border.dtype, keepdims=True)
        border = lax.rev(border, [axis]) if mode == "reflect" else border
        return zero_pad(border, axis, [(copy.start, size - copy.start - copy.length)])

    for axis, front, back in reversed(list(_steps(g, mode))):
        size = y.shape[axis] - front.amount - back.amount
        head, middle, tail = lax.split(y, (front.amount, size, back.amount), axis)
        borders = [(head, front), (tail, back)]
        y = total([middle, *(returned(b, axis, copy, size) for b, copy in borders if copy.amount)])
    return zero_pad(y, g.first_spatial_axis, [(max(-a, 0), max(-b, 0)) for a, b in g.padding])
