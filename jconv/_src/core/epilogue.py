"""What follows a convolution's sums, as data that a kernel can apply."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from jconv._src.core.activations import Clip, LeakyRelu, as_function
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel


@dataclass(frozen=True)
class Epilogue:
    """activation(sums + bias). Each extra operand has a value for each output channel.

    If it `dequantizes`, the weight is 8-bit, and its zero point and scale come before the bias.
    """

    bias: bool = False
    activation: str | Clip | LeakyRelu | None = None
    dequantizes: bool = False

    def __bool__(self) -> bool:
        return self != Epilogue()

    @property
    def operands(self) -> int:
        return 2 * self.dequantizes + self.bias

    def activate(self, values: Array) -> Array:
        function = as_function(self.activation)
        return values if function is None else function(values)

    def apply(self, g: Geometry, sums: Array, extras: Sequence[Array]) -> Array:
        """The definition, in JAX's own operations."""
        if self.bias:
            sums = sums + per_channel(g, extras[-1])
        return self.activate(sums)


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Requantization:
    """What makes a quantized convolution of two 8-bit arrays. Its operands are all int32:

    the zero points of the data and of the weight; then for each output channel the bias, the
    result's zero point, the least and the greatest steps from that, the rounding's factors if it
    `scales`, and those for negative steps if it `leaks`.
    """

    rounding: str
    scales: bool
    leaks: bool
    is_symmetric: bool = True  # The weight's zero point is 0 as int8, or 128 as uint8.

    @property
    def factors(self) -> int:
        return {"onnx": 1, "tflite": 2, "glow": 3}[self.rounding]

    @property
    def operands(self) -> int:
        return 6 + self.factors * (self.scales + self.leaks)
