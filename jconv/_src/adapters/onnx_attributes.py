"""ONNX's window attributes, checked as its specification asks, in jconv's terms."""

from dataclasses import dataclass
from typing import Any

from jconv._src.arguments.entry import frozen, shape_of
from jconv._src.arguments.windows import any_below, is_int, read_name
from jconv._src.compat import larger
from jconv._src.core.geometry import Ints, Pairs, covered_size, extent, split_padding
from jconv._src.errors import BadValueError


def text(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """An empty attribute has its default, which is the first choice."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return choices[0] if isinstance(value, str) and not value else read_name(name, value, choices)


def flag(name: str, value: Any) -> bool:
    if (known := frozen(name, value)) not in (0, 1):
        raise BadValueError(f"{name}={value!r} must be 0 or 1.")
    return bool(known)


def integers(name: str, value: Any, count: int, minimum: int) -> Ints:
    """A list attribute, whose default is its minimum."""
    values = frozen(name, value)
    values = (minimum,) * count if values in (None, ()) else values
    if (
        not isinstance(values, tuple)
        or len(values) != count
        or not all(is_int(v) and v >= minimum for v in values)
    ):
        raise BadValueError(f"{name}={value} must hold {count} integers of at least {minimum}.")
    return values


def spatial_part(output_shape: Any, channels: Any, rank: int) -> Any:
    """Some exporters put the batch and the channels in front."""
    shape = frozen("output_shape", output_shape)
    if not isinstance(shape, tuple) or len(shape) != rank + 2:
        return shape or None
    if shape[1] != channels:  # The batch may have been fixed for the export alone.
        raise BadValueError(f"output_shape={shape} must have the {channels} channels that W makes.")
    return shape[2:]


def as_pairs(pads: Ints) -> Pairs:
    """ONNX lists all beginnings, then all ends."""
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


@dataclass(frozen=True)
class Window:
    kernel: Ints
    auto_pad: str
    stride: Ints
    dilation: Ints
    pads: Pairs

    @classmethod
    def read(
        cls,
        x: Any,
        w: Any,
        auto_pad: Any,
        dilations: Any,
        kernel_shape: Any,
        pads: Any,
        strides: Any,
    ) -> "Window":
        x, w = shape_of("X", x), shape_of("W", w)
        kernel, rank = w[2:], len(w) - 2
        if len(x) != len(w) or rank < 1:
            raise BadValueError(f"X {x} and W {w} must have the same rank, of at least 3.")
        if (
            frozen("kernel_shape", kernel_shape)
            and integers("kernel_shape", kernel_shape, rank, 1) != kernel
        ):
            raise BadValueError(
                f"kernel_shape={kernel_shape} must match the spatial shape of W, {kernel}."
            )
        return cls.of(kernel, auto_pad, dilations, pads, strides)

    @classmethod
    def of(cls, kernel: Ints, auto_pad: Any, dilations: Any, pads: Any, strides: Any) -> "Window":
        rank = len(kernel)
        return cls(
            kernel,
            text("auto_pad", auto_pad, ("notset", "valid", "same_upper", "same_lower")),
            integers("strides", strides, rank, 1),
            integers("dilations", dilations, rank, 1),
            as_pairs(integers("pads", pads, 2 * rank, 0)),
        )

    def conv_options(self) -> dict[str, Any]:
        padding = self.pads if self.auto_pad == "notset" else self.auto_pad
        return {"stride": self.stride, "dilation": self.dilation, "padding": padding}

    def transposed_output(
        self, size: Ints, output_padding: Any, output_shape: Any
    ) -> tuple[Pairs, Ints]:
        """What ConvTranspose cuts from each end of the stamped signal, and the size left."""
        rank = len(size)
        extras = integers("output_padding", output_padding, rank, 0)
        wanted = None if output_shape is None else integers("output_shape", output_shape, rank, 0)
        cuts, lengths = [], []
        for axis, (stride, dilation) in enumerate(zip(self.stride, self.dilation, strict=True)):
            if extras[axis] >= max(stride, dilation):
                raise BadValueError(
                    f"output_padding={extras} must be below the strides {self.stride} or the "
                    f"dilations {self.dilation}."
                )
            stamped = covered_size(
                larger(size[axis], 1), extent(self.kernel[axis], dilation), stride
            )
            full = stamped + extras[axis]
            if wanted is not None or self.auto_pad.startswith("same"):
                length = size[axis] * stride if wanted is None else wanted[axis]
                before, _ = split_padding(full - length, extra_first=self.auto_pad != "same_upper")
            else:
                before, after = (0, 0) if self.auto_pad == "valid" else self.pads[axis]
                length = full - before - after
            if any_below([length], 0):
                raise BadValueError(
                    f"pads {self.pads} cut more than the {full} cells of output axis {axis}."
                )
            cuts.append((before, stamped - before - length))
            lengths.append(length)
        return tuple(cuts), tuple(lengths)
