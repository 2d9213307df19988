"""Flax's transposed convolution in jconv's terms, for both of its module systems."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jconv._src.arguments.entry import frozen
from jconv._src.arguments.windows import per_axis, read_groups, read_name, read_padding
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints, Pair, extent, named_cropping
from jconv._src.core.layouts import as_transposed_weight
from jconv._src.errors import BadValueError
from jconv._src.ops.conv import conv_transpose


def kernel_shape(
    kernel_size: Any, inputs: int, outputs: int, groups: Any, transpose_kernel: bool
) -> Ints:
    groups = read_groups(frozen("feature_group_count", groups))
    if inputs % groups or outputs % groups:
        raise BadValueError(
            f"ConvTranspose: feature_group_count={groups} must divide both the {inputs} input "
            f"and the {outputs} output features."
        )
    size = frozen("kernel_size", kernel_size)
    channels = (outputs // groups, inputs) if transpose_kernel else (inputs // groups, outputs)
    return (*(size if isinstance(size, tuple) else (size,)), *channels)


def masked(kernel: Array, mask: Array | None) -> Array:
    if mask is not None and mask.shape != kernel.shape:
        raise BadValueError(
            f"ConvTranspose: mask has shape {mask.shape}, but the kernel {kernel.shape}."
        )
    return kernel if mask is None else kernel * mask


def apply_transposed(layer: Any, x: Array, kernel: Array, bias: Array | None) -> Array:
    """`layer` is either module; they name their options alike."""
    rank, groups = kernel.ndim - 2, layer.feature_group_count
    stride, dilation = (
        per_axis(name, 1 if (value := getattr(layer, name)) is None else frozen(name, value), rank)
        for name in ("strides", "kernel_dilation")
    )
    padding = frozen("padding", layer.padding)
    if isinstance(padding, str):
        padding = (read_name("padding", padding, ("same", "valid", "circular")),) * rank
    else:
        padding = read_padding(padding, rank)
    spans = map(extent, kernel.shape[:rank], dilation)
    if not layer.transpose_kernel:
        kernel = as_transposed_weight(kernel, "KIO", groups)
    y = conv_transpose(
        x,
        kernel,
        stride=stride,
        padding=list(map(_cropping, padding, spans, stride, [layer.transpose_kernel] * rank)),
        output_padding=layer.output_padding,
        groups=groups,
        dilation=dilation,
        padding_mode="circular" if padding[0] == "circular" else "zeros",
        channels_last=True,
        weight_layout="KOI" if layer.transpose_kernel else "KIO",
        precision=layer.precision,
        out_dtype=layer.preferred_element_type,
    )
    # Flax adds the bias after rounding the sums.
    return y if bias is None else y + WideBias(bias)


def _cropping(padding: str | Pair, span: int, stride: int, transpose_kernel: bool) -> Pair:
    if isinstance(padding, tuple):
        return span - 1 - padding[0], span - 1 - padding[1]
    if padding == "valid":
        return 0, min(span - stride, 0)
    odd_cell_first = padding == "circular" and transpose_kernel and span > stride
    return named_cropping("same_lower" if odd_cell_first else "same", span, stride)


class WideBias:
    """Stands in for a bias in Flax's `y += bias.reshape(...)`, to sum its gradient in float32."""

    def __init__(self, values: Array) -> None:
        self.values, self.shape, self.ndim = values, values.shape, values.ndim

    def reshape(self, *_: Any) -> "WideBias":
        return self

    def __radd__(self, y: Array) -> Array:
        dtype = jnp.result_type(y, self.values)
        wide = accumulation_dtype(dtype)
        bias = jnp.expand_dims(self.values.astype(wide), range(y.ndim - self.ndim))
        return (y.astype(wide) + bias).astype(dtype)


def with_wide_bias(promoted: Sequence[Any]) -> tuple[Any, ...]:
    """For the inputs, the kernel and the bias of a `Conv`."""
    *rest, bias = promoted
    return *rest, bias if bias is None else WideBias(bias)
