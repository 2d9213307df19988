"""Fast convolutions for JAX, with PyTorch's and ONNX's numbers under the same names."""

from jconv import lax, ndimage, onnx, quant, signal
from jconv._src import names as _names
from jconv._src.adapters.accelerating.entry import accelerate, disable, enable
from jconv._src.core.activations import Clip, LeakyRelu
from jconv._src.graph.explain import explain
from jconv._src.ops.checkpoints import dots_saveable
from jconv._src.ops.conv import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jconv._src.ops.gradients import (
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose_grad_input,
    conv_transpose_grad_weight,
)
from jconv._src.ops.options import options
from jconv._src.ops.padding import pad, pad_grad
from jconv._src.ops.patches import fold, unfold
from jconv._src.ops.pooling import (
    adaptive_avg_pool,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from jconv._src.ops.resampling import interpolate
from jconv._src.ops.streaming import causal_conv1d, causal_conv1d_update
from jconv._src.ops.streaming_transposed import (
    causal_conv_transpose1d,
    causal_conv_transpose1d_update,
)
from jconv._src.ops.unpooling import max_unpool, max_unpool1d, max_unpool2d, max_unpool3d
from jconv._src.ops.warping import affine_grid, grid_sample

__version__ = "0.4.0"

__all__ = [
    "Clip",
    "LeakyRelu",
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "causal_conv1d",
    "causal_conv1d_update",
    "causal_conv_transpose1d",
    "causal_conv_transpose1d_update",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_grad_bias",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "conv_transpose_grad_input",
    "conv_transpose_grad_weight",
    "disable",
    "dots_saveable",
    "enable",
    "explain",
    "fold",
    "grid_sample",
    "interpolate",
    "lax",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "ndimage",
    "onnx",
    "options",
    "pad",
    "pad_grad",
    "quant",
    "signal",
    "unfold",
]


_names.publish(__name__)
_names.alias_former_modules()
