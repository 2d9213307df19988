"""Space to depth: a strided problem as one of stride 1, with a channel per phase of the stride.

Image and kernel are both cut into stride-sized cells, and the contents of a cell become channels.
Where the stride does not divide the kernel, the last cell is filled with zero taps.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

from jax import Array, lax

from jconv._src.backends.xla.fence import fenced_permute
from jconv._src.backends.xla.overlap import overlap_add
from jconv._src.backends.xla.windows import windows
from jconv._src.core.geometry import Geometry, Ints, ceil_div
from jconv._src.core.layouts import axes_of, permute, split_axis
from jconv._src.core.plan import Recipe
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target


def has_phases(g: Geometry) -> bool:
    """Whether no axis is both strided and dilated."""
    return all(1 in pair for pair in zip(g.stride, g.dilation, strict=True))


def in_phases(p: Problem, channels_last: bool) -> Problem:
    g = p.geometry
    inner = replace(
        g.prepadded(g.blocks),
        kernel=tuple(map(ceil_div, g.kernel, g.stride)),
        stride=(1,) * g.rank,
        channels_last=channels_last,
    )
    return replace(p, geometry=inner, x_channels=p.x_channels * prod(g.stride))


@dataclass(frozen=True)
class InPhases:
    """Runs the problem of `in_phases`, whose data has the layout that `channels_last` says."""

    inner: Recipe
    channels_last: bool

    def __call__(self, p: Problem, target: Target, a: Array, b: Array) -> Array:
        g, inner = p.geometry, in_phases(p, self.channels_last)
        depth = "KI" if self.channels_last else "IK"
        image = _Cells(target, g, g.blocks, g.groups, depth, inner.geometry.layout)
        kernel = replace(g.prepadded(g.kernel), channels_last=False)
        weight = _Cells(target, kernel, inner.geometry.kernel, 1, depth, "NCS")
        run = partial(self.inner, inner, target)

        def grid(y: Array, old: Geometry, new: Geometry) -> Array:
            return (
                y if old.layout == new.layout else fenced_permute(target, y, old.layout, new.layout)
            )

        if p.op == "conv":
            return grid(run(image.to_channels(a), weight.to_channels(b)), inner.geometry, g)
        if p.op == "data_grad":
            return image.to_space(run(grid(a, g, inner.geometry), weight.to_channels(b)))
        return weight.to_space(run(image.to_channels(a), grid(b, g, inner.geometry)))


class _Cells:
    """Moves the cells of an array into its channels, and back. Letters are as in `matrices`."""

    def __init__(
        self, target: Target, g: Geometry, counts: Ints, groups: int, depth: str, layout: str
    ) -> None:
        self.target = target
        self.geometry = replace(g, grid=counts, kernel=g.stride, dilation=(1,) * g.rank)
        self.groups = groups
        self.channel_axis = axes_of(layout, g.rank + 2)["C"][0]
        self.grouped = layout.replace("C", "G" + depth)
        self.columns = layout.replace("C", depth.replace("I", "C"))

    def to_channels(self, array: Array) -> Array:
        columns = windows(self.target, self.geometry, array, self.columns)
        columns = split_axis(columns, axes_of(self.columns, columns.ndim)["C"][0], self.groups)
        columns = permute(columns, self.columns.replace("C", "GI"), self.grouped)
        return lax.collapse(columns, self.channel_axis, self.channel_axis + self.geometry.rank + 2)

    def to_space(self, array: Array) -> Array:
        g = self.geometry
        channels = array.shape[self.channel_axis] // g.taps
        sizes = {"N": array.shape[:1], "S": g.grid, "K": g.kernel}
        sizes |= {"G": (self.groups,), "I": (channels // self.groups,), "C": (channels,)}
        columns = array.reshape([n for letter in self.grouped for n in sizes[letter]])
        columns = permute(columns, self.grouped, self.columns.replace("C", "GI"))
        columns = columns.reshape([n for letter in self.columns for n in sizes[letter]])
        return overlap_add(self.target, g, columns, self.columns)
