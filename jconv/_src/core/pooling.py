"""What a pooling is asked to compute."""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any, Literal

import numpy as np

from jconv._src.compat import is_symbolic, smaller
from jconv._src.core.geometry import Ints, Pair, ceil_div, extent

# The two maxima differ in which cell gets the gradient. With lax's rule the padding is cells of
# -inf, and a later cell takes over from a NaN.
Reduction = Literal["max", "lax_max", "sum", "mean"]
# "pool" makes the windows from the image, and "pick" their tangent from the image's. "spread" makes
# the image's cotangent from the windows'. The last two of a maximum also take the image. "find"
# makes the index of each window's maximum, flat over the pooled axes.
PoolOp = Literal["pool", "pick", "spread", "find"]
CELLS_PER_BLOCK = 32  # A float32 sum of no more is within 2e-6 of the sum of their magnitudes.


@dataclass(frozen=True)
class Span:
    """The windows of one axis. Its methods take ints, arrays, or values in generated code."""

    size: int
    count: int
    counted: Pair  # A mean counts the cells from the first of these up to the second.
    stride: int = 1
    shares: int = 1  # Above 1, the stride is a fraction with this denominator.
    overhang: int = 0  # What a window is longer than the stride.
    dilation: int = 1
    before: int = 0

    @classmethod
    def regular(
        cls,
        size: int,
        count: int,
        kernel: int,
        stride: int,
        dilation: int,
        before: int,
        *,
        counted: Pair,
    ) -> "Span":
        return cls(
            size, count, counted, stride, 1, extent(kernel, dilation) - stride, dilation, before
        )

    @classmethod
    def adaptive(cls, size: int, count: int) -> "Span":
        common = 1 if is_symbolic(size) else gcd(size, count)
        return cls(size, count, (0, size), size // common, count // common)

    def start(self, window: Any) -> Any:
        return window * self.stride // self.shares - self.before

    def stop(self, window: Any) -> Any:
        return ceil_div((window + 1) * self.stride, self.shares) + self.overhang - self.before

    @property
    def kernel(self) -> int:
        """The most taps that a window has."""
        longest = ceil_div(self.stride + self.shares - 1, self.shares) + self.overhang
        return ceil_div(longest, self.dilation)

    @property
    def is_regular(self) -> bool:
        """Whether all windows have one length and one stride, known when tracing."""
        return self.shares == 1 and not is_symbolic(self.stride)

    @property
    def padding(self) -> Pair:
        return self.before, self.stop(self.count - 1) - self.size

    def part(self, cells: range, windows: range) -> "Span":
        """Only these, of a regular span. Any other cell counts as padding."""
        low, high = self.start(windows[0]), self.stop(windows[-1])
        first, end = (min(max(n, low), high) - cells.start for n in self.counted)
        changes = {"size": len(cells), "count": len(windows), "before": cells.start - low}
        return replace(self, counted=(first, end), **changes)


@dataclass(frozen=True)
class Pooling:
    reduction: Reduction
    first_axis: int  # The spans follow from here. All other axes are like a batch.
    spans: tuple[Span, ...]

    @property
    def is_max(self) -> bool:
        return self.reduction in ("max", "lax_max")

    @property
    def axes(self) -> range:
        return range(self.first_axis, self.first_axis + len(self.spans))

    @property
    def three_spans(self) -> tuple[Span, ...]:
        """With axes of one cell in front, for a pooling on up to three."""
        return (Span(1, 1, (0, 1)),) * (3 - len(self.spans)) + self.spans

    @property
    def tiles_the_image(self) -> bool:
        """Whether each window begins where the one before it ends."""
        return all(n.shares == n.dilation == 1 and n.overhang == 0 for n in self.spans)

    @property
    def taps(self) -> int:
        """The most that a window visits."""
        skips_padding = self.reduction != "lax_max"
        return prod(smaller(n.kernel, n.size) if skips_padding else n.kernel for n in self.spans)

    @property
    def is_long_sum(self) -> bool:
        return not self.is_max and (is_symbolic(self.taps) or self.taps > CELLS_PER_BLOCK)

    @property
    def overlap(self) -> int:
        """The most windows that hold one cell."""
        return prod(min(n.count, ceil_div(n.kernel * n.shares, n.stride)) for n in self.spans)

    def shape(self, like: Ints, *, of_image: bool) -> Ints:
        sizes = (span.size if of_image else span.count for span in self.spans)
        return *like[: self.axes.start], *sizes, *like[self.axes.stop :]


@dataclass(frozen=True)
class PoolProblem:
    op: PoolOp
    pooling: Pooling
    image_shape: Ints
    dtype: np.dtype

    @property
    def windows_shape(self) -> Ints:
        return self.pooling.shape(self.image_shape, of_image=False)

    @property
    def result_dtype(self) -> np.dtype:
        return np.dtype(np.int32) if self.op == "find" else self.dtype

    @property
    def result_shape(self) -> Ints:
        return self.image_shape if self.op == "spread" else self.windows_shape
