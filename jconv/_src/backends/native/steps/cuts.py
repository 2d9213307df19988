"""Cut the taps of one axis into pieces that one of Winograd's filters can take."""

from typing import NamedTuple

from jconv._src.backends.native.codegen.minimal_filtering import POINTS, Filter
from jconv._src.backends.native.kernels.transforms import MISSING
from jconv._src.backends.native.steps.view import Line
from jconv._src.core.geometry import Ints, ceil_div

UNTRANSFORMED = Filter(1, 1)


def filters_for(line: Line) -> list[Filter]:
    longest = ceil_div(max(map(len, line.phases)), line.step)
    shapes = [Filter(points + 1 - taps, taps) for points in POINTS for taps in range(2, points)]
    return [UNTRANSFORMED] + [shape for shape in shapes if shape.taps <= longest]


class Piece(NamedTuple):
    offsets: range  # In the source.
    numbers: Ints  # Of its taps; MISSING for a zero.


class Cut(NamedTuple):
    """One axis, with its taps in pieces."""

    filter: Filter
    spacing: int
    phases: tuple[tuple[Piece, ...], ...]

    @classmethod
    def of(cls, line: Line, shape: Filter) -> "Cut":
        gap, phases = line.step * line.dilation, []
        for taps in line.phases:
            left, pieces = {tap.offset: tap.number for tap in taps}, []
            for start in sorted(left):
                if start in left:
                    offsets = range(start, start + shape.taps * gap, gap)
                    pieces.append(Piece(offsets, tuple(left.pop(at, MISSING) for at in offsets)))
            phases.append(tuple(pieces))
        return cls(shape, line.dilation if shape != UNTRANSFORMED else 1, tuple(phases))

    @property
    def span(self) -> int:
        return self.filter.outputs * self.spacing

    def patches(self, positions: int) -> int:
        return positions // self.span * self.spacing + min(positions % self.span, self.spacing)


def has_window_of_padding(line: Line) -> bool:
    for phase, taps in enumerate(line.phases):
        covered = 0
        for reach in sorted((line.reach(phase, tap.offset) for tap in taps), key=lambda r: r.start):
            covered = max(covered, reach.stop) if reach.start <= covered else covered
        if taps and covered < line.positions_in(phase):
            return True
    return False
