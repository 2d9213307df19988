"""Turn a packed panel of 8-bit steps into the weights that they stand for."""

from dataclasses import dataclass
from functools import partial

from jconv._src.backends.native.codegen.ir import Pointer, Value, dot
from jconv._src.backends.native.codegen.routine import Body, Routine, Static
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors
from jconv._src.core.geometry import Ints, with_item


@dataclass(frozen=True)
class Dequantize(Routine):
    simd: Static[Simd]
    lanes_axis: Static[int]  # Of the groups, the made channels and the terms.
    strides: Ints  # Along those.
    channel_strides: Ints
    taps: int
    zero_points: int  # The number of their buffer. The scales have the next.

    def emit(
        self,
        f: Body,
        panel: Pointer,
        origin: tuple[Value, Value],
        extent: tuple[Value, Value, Value],
    ) -> None:
        v, counts = Vectors(f, self.simd), (*extent[:2], extent[2] * self.taps)
        zero_points, scales = (f.buffer(self.zero_points + n, self.simd.dtype) for n in range(2))
        for index in f.loops(counts, with_item((1, 1, 1), self.lanes_axis, v.lanes)):
            left = Lanes(0, counts[self.lanes_axis] - index[self.lanes_axis])
            channel = dot(origin, self.channel_strides) + dot(index[:2], self.channel_strides)
            read = v.broadcast if self.lanes_axis == 2 else partial(v.read, part=left)
            at = panel.to(self.simd.dtype) + dot(index, self.strides)
            v.write(
                at, (v.read(at) - read(zero_points + channel)) * read(scales + channel), left.high
            )
