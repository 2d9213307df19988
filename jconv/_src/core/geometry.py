"""One description of a sliding window, and all size and padding arithmetic."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from jconv._src.compat import is_symbolic, larger

Ints = tuple[int, ...]
Pair = tuple[int, int]
Pairs = tuple[Pair, ...]
Modes = tuple[str, ...]  # Of padding, one for each axis.

PADDING_NAMES = ("valid", "same", "same_upper", "same_lower", "causal", "full")


def ceil_div(a: Any, b: Any) -> Any:
    """Of ints, or of values in generated code."""
    return (a + b - 1) // b


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def extent(kernel: int, dilation: int) -> int:
    """The number of cells from a window's first tap to its last."""
    return dilation * (kernel - 1) + 1


def window_count(padded_size: int, window: int, stride: int) -> int:
    return (padded_size - window) // stride + 1


def covered_size(count: int, window: int, stride: int) -> int:
    """The number of cells from the start of the first window to the end of the last."""
    return (count - 1) * stride + window


def split_padding(total: int, *, extra_first: bool) -> Pair:
    """Halve `total`, which may be negative, and give the odd cell to one side."""
    half = total // 2
    return (total - half, half) if extra_first else (half, total - half)


def named_padding(name: str, size: int, window: int, stride: int) -> Pair:
    """The cells that a padding name adds before and after one axis of an input."""
    if name == "valid":
        return 0, 0
    if name == "causal":
        return window - 1, 0
    if name == "full":
        return window - 1, window - 1
    total = larger(0, covered_size(ceil_div(size, stride), window, stride) - size)
    return split_padding(total, extra_first=name == "same_lower")


def named_cropping(name: str, window: int, stride: int) -> Pair:
    """The cells that a padding name cuts from one axis of a transposed convolution."""
    total = window - stride
    if name == "valid":
        return 0, 0
    if name == "full":
        return window - 1, window - 1
    if name == "causal" or (name == "same" and total < 0):
        return 0, total
    return split_padding(total, extra_first=name == "same_lower")


def cells_read(windows: range, window: int, stride: int, before: int) -> range:
    """Of an image with no ends."""
    start = windows.start * stride - before
    return range(start, start + covered_size(len(windows), window, stride))


def windows_reading(cells: range, window: int, stride: int, before: int) -> range:
    """Of a grid with no ends. If none does, it is the next."""
    first = ceil_div(cells.start + before - window + 1, stride)
    return range(first, max(first + 1, ceil_div(cells.stop + before, stride)))


def within(cells: range, size: int) -> range:
    """Those that an axis has, or else its nearest one."""
    first = min(max(cells.start, 0), size - 1)
    return range(first, max(first + 1, min(cells.stop, size)))


def with_item(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def interleaved(first: Ints, second: Ints) -> Ints:
    return tuple(value for pair in zip(first, second, strict=True) for value in pair)


@dataclass(frozen=True)
class Geometry:
    """Tap k of window i reads cell `i*stride + k*dilation - before` of the image.

    A convolution maps the image (`size`) to the windows (`grid`). A transposed one maps the
    windows to the image, and has the same Geometry as the convolution that it transposes.
    """

    size: Ints
    grid: Ints
    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs
    groups: int = 1
    channels_last: bool = False

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def window(self) -> Ints:
        return tuple(map(extent, self.kernel, self.dilation))

    @property
    def covered(self) -> Ints:
        return tuple(map(covered_size, self.grid, self.window, self.stride))

    @property
    def blocks(self) -> Ints:
        """The number of stride-long blocks of the padded image that some window touches."""
        return tuple(map(ceil_div, self.covered, self.stride))

    @property
    def block_aligned(self) -> Ints:
        return tuple(count * stride for count, stride in zip(self.blocks, self.stride, strict=True))

    @property
    def padded_size(self) -> Ints:
        return tuple(size + sum(pair) for size, pair in zip(self.size, self.padding, strict=True))

    @property
    def is_symbolic(self) -> bool:
        """Whether `jax.export` leaves a size open."""
        return is_symbolic(*self.size, *self.grid)

    @property
    def unit_stride(self) -> bool:
        return prod(self.stride) == 1

    @property
    def layout(self) -> str:
        """The order of the data's axes: batch, channels and all spatial axes."""
        return "NSC" if self.channels_last else "NCS"

    @property
    def channel_axis(self) -> int:
        return self.rank + 1 if self.channels_last else 1

    @property
    def first_spatial_axis(self) -> int:
        return 1 if self.channels_last else 2

    def shape(self, batch: Any, channels: Any, spatial: tuple[Any, ...]) -> tuple[Any, ...]:
        return (batch, *spatial, channels) if self.channels_last else (batch, channels, *spatial)

    def padding_to(self, lengths: Ints) -> Pairs:
        """The padding that keeps the windows in place and gives the image these lengths."""
        return tuple(
            (before, length - size - before)
            for (before, _), size, length in zip(self.padding, self.size, lengths, strict=True)
        )

    def prepadded(self, size: Ints) -> Self:
        """The same windows on an image that has already been padded to `size`."""
        return replace(self, size=size, padding=((0, 0),) * self.rank)

    def with_axis(self, axis: int, **values: Any) -> Self:
        changes: dict[str, Any] = {
            name: with_item(getattr(self, name), axis, value) for name, value in values.items()
        }
        return replace(self, **changes)

    def part(self, axis: int, cells: range, windows: range) -> Self:
        """Only these on one axis. Any other cell counts as padding."""
        stride = self.stride[axis]
        before = self.padding[axis][0] + cells.start - windows.start * stride
        after = covered_size(len(windows), self.window[axis], stride) - len(cells) - before
        return self.with_axis(axis, size=len(cells), grid=len(windows), padding=(before, after))

    def on_axes(self, axes: slice) -> Self:
        per_axis = ("size", "grid", "kernel", "stride", "dilation", "padding")
        return replace(self, **{name: getattr(self, name)[axes] for name in per_axis})

    def mirrored(self) -> Self:
        """Swap image and grid: at stride 1, a data gradient is a convolution on this Geometry."""
        pairs = zip(self.window, self.padding_to(self.covered), strict=True)
        padding = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in pairs)
        return replace(self, size=self.grid, grid=self.size, padding=padding)
