"""What follows the sums of a quantized convolution, as data that a kernel can apply."""

from dataclasses import dataclass

from jconv._src.core.formula import Operand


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
    def operands(self) -> tuple[Operand, ...]:
        return (Operand((1,)),) * (6 + self.factors * (self.scales + self.leaks))
