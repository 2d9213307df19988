"""Bring an image to a form on which an op needs no padding but zeros, and no empty space."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from jax import Array

from jconv._src.arguments.windows import one_per_axis
from jconv._src.backends.xla import indexing
from jconv._src.compat import is_symbolic
from jconv._src.core.geometry import Geometry, Modes
from jconv._src.errors import BadValueError, check_size
from jconv._src.primitives import copies

SMALL_IMAGE, LONG_STRIDE = 1 << 14, 256


@dataclass(frozen=True)
class Border:
    geometry: Geometry
    modes: Modes

    @classmethod
    def read(cls, g: Geometry, modes: Modes, name: str = "padding_mode") -> "Border":
        modes = one_per_axis(name, modes, g.rank, "Give one mode, or one per axis.")
        for axis, (size, mode) in enumerate(zip(g.size, modes, strict=True)):
            before, after = g.padding[axis]
            is_known = mode != "zeros" and not is_symbolic(size, before, after)
            if not is_known or max(before, after) <= 0 or size + min(before, after, 0) > 0:
                continue
            if mode != "replicate" or size == 0:
                pads, crops = ((limit(before, 0), limit(after, 0)) for limit in (max, min))
                remedy = f"To pad first, pad by {pads} and then by {crops}" if size else "Use zeros"
                raise BadValueError(
                    f"{mode!r} padding repeats cells, but padding {g.padding} crops first, and "
                    f"leaves none of an axis of size {size}. {remedy}."
                )
            # Only the cell at the padded end is read, so cropping may stop there.
            rest = before + after + size - 1
            g = g.with_axis(axis, padding=(1 - size, rest) if before < 0 else (rest, 1 - size))
        return cls(g, modes)

    @cached_property
    def _sparse(self) -> indexing.AxisModes:
        """Axes on which the windows read little of a vast span. Only those cells are gathered."""
        g = self.geometry
        if g.is_symbolic or 0 in (*g.size, *g.grid) or max(g.size) >= 2**31:  # Indices are int32.
            return {}
        spans = list(map(max, g.block_aligned, g.padded_size))
        return {
            axis: mode
            for axis, (mode, span) in enumerate(zip(self.modes, spans, strict=True))
            if prod(spans) > SMALL_IMAGE
            and span > 2 * g.grid[axis] * g.kernel[axis]
            and (span > 4 * g.size[axis] or g.stride[axis] > LONG_STRIDE)
        }

    def _padding(self, like: Array) -> copies.CopyCall:
        """What is left to do once the sparse axes are gathered."""
        modes = tuple(
            "zeros" if axis in self._sparse else mode for axis, mode in enumerate(self.modes)
        )
        g = indexing.side_by_side(self.geometry, self._sparse)
        return copies.CopyCall(geometry=g, dtype=like.dtype, name=None, modes=modes)

    @property
    def _repeats(self) -> bool:
        return set(self.modes) != {"zeros"}

    @property
    def is_plain(self) -> bool:
        return not (self._repeats or self._sparse)

    @property
    def inside(self) -> Geometry:
        """For an op on what `apply` gives."""
        g = indexing.side_by_side(self.geometry, self._sparse)
        return g.prepadded(g.padded_size) if self._repeats else g

    def apply(self, x: Array, zero: Any = None) -> Array:
        """`zero` is the value that stands for 0, in integers."""
        x = indexing.gather(self.geometry, x, self._sparse, 0 if zero is None else zero)
        if not self._repeats:
            return x
        if zero is None or "zeros" not in self.modes:
            return copies.pad(self._padding(x), x)
        return copies.pad(self._padding(x), x - zero.astype(x.dtype)) + zero.astype(x.dtype)

    def undo(self, x: Array) -> Array:
        """The adjoint of `apply`."""
        check_size((x.size // prod(self.inside.size), *self.geometry.size) if self._sparse else ())
        x = copies.pad_grad(self._padding(x), x) if self._repeats else x
        return indexing.scatter(self.geometry, x, self._sparse)
