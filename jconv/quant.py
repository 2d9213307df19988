"""int8 convolution that gives, bit for bit, the integers of ONNX Runtime, Glow or TFLite."""

from jconv._src import names as _names
from jconv._src.arguments.qarray import QArray
from jconv._src.ops.quant.conv import conv, conv_transpose
from jconv._src.ops.quant.fixed_point import FixedPoint
from jconv._src.ops.quant.quantize import fake_quantize, quantize

__all__ = ["FixedPoint", "QArray", "conv", "conv_transpose", "fake_quantize", "quantize"]


_names.publish(__name__)
