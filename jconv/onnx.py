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
from jconv._src.adapters.onnx_pooling import average_pool, max_pool, max_unpool
from jconv._src.adapters.onnx_resampling import affine_grid, grid_sample, resize

__all__ = [
    "affine_grid",
    "average_pool",
    "causal_conv_with_state",
    "col2im",
    "conv",
    "conv_integer",
    "conv_transpose",
    "grid_sample",
    "max_pool",
    "max_unpool",
    "pad",
    "qlinear_conv",
    "resize",
]

_names.publish(__name__)
