"""Give each device the cells that its part of an op reads, and run that part.

Each part is the op itself on fewer cells, with its own padding, so no border needs a mask. Devices
with equal parts share a branch of one switch. If all do, the op's input is freed before it runs.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.core.geometry import Ints, ceil_div

Factors = Mapping[int, str]  # For an array: the name of the factor that leads each of some axes.


class Part(NamedTuple):
    """An op that is cut down to some cells of one factor."""

    call: Any
    reads: Mapping[int, range] = {}  # By the arrays' places, where they are other cells than those.
    makes: range | None = None  # If it makes more than those.


class _Piece(NamedTuple):
    """On one axis: some cells of the shard that lies so many devices further on."""

    hop: int
    start: int
    stop: int


class _Branch(NamedTuple):
    call: Any
    pieces: tuple[tuple[tuple[_Piece, ...], ...], ...]  # For each array, on each axis.
    kept: tuple[tuple[str, int, int], ...]  # Of what it makes: a factor, a start and a stop.


class Division(NamedTuple):
    """How some factors are shared out. A shard holds a length over a count, rounded up."""

    mesh: Any
    placed: Mapping[str, tuple[str, ...]]  # The mesh axes of each.
    lengths: Mapping[str, int]  # The cells of the array whose shards set the parts.
    cut: Callable[[Any, str, range], Part]

    @property
    def axes(self) -> tuple[str, ...]:
        """In the mesh's order, which is how ppermute counts the devices."""
        used = set(itertools.chain(*self.placed.values()))
        return tuple(axis for axis in self.mesh.axis_names if axis in used)

    def places(self) -> list[dict[str, int]]:
        """For each device, the number of its shard of each factor."""
        sizes = self.mesh.shape
        points = [
            dict(zip(self.axes, point, strict=True))
            for point in np.ndindex(*(sizes[axis] for axis in self.axes))
        ]
        return [
            {
                name: int(np.ravel_multi_index([point[a] for a in own], [sizes[a] for a in own]))
                for name, own in self.placed.items()
            }
            for point in points
        ]

    def cells(self, name: str, place: int) -> range:
        count = np.prod([self.mesh.shape[axis] for axis in self.placed[name]]).item()
        length = ceil_div(self.lengths[name], count)
        return range(self.lengths[name])[place * length :][:length]


def in_parts(
    run: Callable[..., Array],
    call: Any,
    shards: Sequence[Array],
    result: jax.ShapeDtypeStruct,
    factors: Sequence[Factors],
    division: Division,
) -> Array:
    """`run(call, *arrays)` for this device. `factors` are the shards' and then the result's."""
    places = division.places()
    branches = [_branch(call, shards, factors, division, place) for place in places]
    blocks = [
        _exchanged(shard, factors[n], [b and b.pieces[n] for b in branches], division)
        for n, shard in enumerate(shards)
    ]

    def run_branch(branch: _Branch | None) -> Array:
        if branch is None:
            return jnp.zeros(result.shape, result.dtype)
        made = run(branch.call, *map(_joined, blocks, branch.pieces))
        kept = {name: (start, stop) for name, start, stop in branch.kept}
        for axis, name in factors[-1].items():
            if name in kept:
                made = lax.slice_in_dim(made, *kept[name], axis=axis)
        return jnp.pad(made, [(0, n) for n in np.subtract(result.shape, made.shape)])

    distinct = list(dict.fromkeys(branches))
    numbers = jnp.array(list(map(distinct.index, branches)), np.int32)
    return lax.switch(
        numbers[lax.axis_index(division.axes)], [partial(run_branch, one) for one in distinct]
    )


def _branch(
    call: Any,
    shards: Sequence[Array],
    factors: Sequence[Factors],
    division: Division,
    place: Mapping[str, int],
) -> _Branch | None:
    """None for a device that holds only the padding of uneven shards."""
    pieces: list[list[tuple[_Piece, ...]]]
    pieces, kept = [[(_Piece(0, 0, size),) for size in shard.shape] for shard in shards], []
    for name, own in place.items():
        if not (cells := division.cells(name, own)):
            return None
        call, reads, makes = division.cut(call, name, cells)
        first = (makes or cells).start
        kept.append((name, cells.start - first, cells.stop - first))
        for n, shard in enumerate(shards):
            for axis in (axis for axis, factor in factors[n].items() if factor == name):
                pieces[n][axis] = _pieces(reads.get(n, cells), shard.shape[axis], own)
    return _Branch(call, tuple(map(tuple, pieces)), tuple(kept))


def _pieces(cells: range, length: int, own: int) -> tuple[_Piece, ...]:
    return tuple(
        _Piece(n - own, max(0, cells.start - n * length), min(length, cells.stop - n * length))
        for n in range(cells.start // length, ceil_div(cells.stop, length))
    )


_Blocks = dict[Ints, tuple[Array, Ints]]  # By the hops on all axes: a block, and its first cell.


def _exchanged(shard: Array, factors: Factors, needs: Sequence[Any], division: Division) -> _Blocks:
    """In each direction, all devices pass on the smallest block that serves all who ask.

    One that asks beyond the mesh gets zeros.
    """
    asked: dict[Ints, list[tuple[int, Sequence[_Piece]]]] = {}
    for device, pieces in enumerate(needs):
        for box in itertools.product(*pieces) if pieces else ():
            asked.setdefault(tuple(piece.hop for piece in box), []).append((device, box))
    places, origin = division.places(), (0,) * shard.ndim
    blocks: _Blocks = {origin: (shard, origin)}
    for hops in sorted(asked.keys() - {origin}):
        devices, boxes = zip(*asked[hops], strict=True)
        starts, stops = np.min(boxes, 0)[:, 1].tolist(), np.max(boxes, 0)[:, 2].tolist()
        moves = {name: hops[axis] for axis, name in factors.items()}
        senders = {
            device: {name: own + moves.get(name, 0) for name, own in places[device].items()}
            for device in devices
        }
        pairs = [(places.index(place), to) for to, place in senders.items() if place in places]
        block = lax.slice(shard, starts, stops)
        block = lax.ppermute(block, division.axes, pairs) if pairs else jnp.zeros_like(block)
        blocks[hops] = block, starts
    return blocks


def _joined(
    blocks: _Blocks, pieces: Sequence[Sequence[_Piece]], box: Sequence[_Piece] = ()
) -> Array:
    """`box` has the piece that is chosen on each of the first axes."""
    if (axis := len(box)) < len(pieces):
        return lax.concatenate([_joined(blocks, pieces, [*box, one]) for one in pieces[axis]], axis)
    block, first = blocks[tuple(piece.hop for piece in box)]
    return block[tuple(slice(p.start - n, p.stop - n) for p, n in zip(box, first, strict=True))]
