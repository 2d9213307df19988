"""ONNX's operators: their inputs in order (None for an omitted one), and attributes as keywords.

It needs no `onnx` package. Inputs that decide a shape must be known when tracing.
"""

from jconv._src import names as _names
from jconv._src.adapters.onnx import (
    causal_conv_with_state,
    col2im,
    conv,
    conv_integer,
    conv_transpose,
    pad,
    qlinear_conv,
)

__all__ = [
    "causal_conv_with_state",
    "col2im",
    "conv",
    "conv_integer",
    "conv_transpose",
    "pad",
    "qlinear_conv",
]

_names.publish(__name__)
