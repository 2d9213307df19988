"""int8 convolution that gives, bit for bit, the integers of ONNX Runtime, Glow or TFLite."""

from jconv._qarray import QArray
from jconv.quant._conv import conv, conv_transpose
from jconv.quant._fixed_point import FixedPoint
from jconv.quant._quantize import fake_quantize, quantize

__all__ = ["FixedPoint", "QArray", "conv", "conv_transpose", "fake_quantize", "quantize"]
