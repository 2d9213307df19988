"""The parameters of a `lax.conv_general_dilated` as one of jconv's three ops.

JAX writes both gradients as convolutions too. A data gradient has a reversed kernel, and an input
dilation for a stride. In a weight gradient the "kernel" is the cotangent, batch and channels have
changed places, and so have stride and dilation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from jax import Array, lax

from jconv._src.arguments.operands import spatial_size
from jconv._src.arguments.windows import any_below
from jconv._src.compat import is_symbolic
from jconv._src.compat.shards import like_result
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import Ints, covered_size, extent
from jconv._src.core.layouts import (
    as_transposed_weight,
    axes_of,
    permute,
    permuted_shape,
    split_axis,
    swap_letters,
    with_groups_on_inputs,
)
from jconv._src.ops.conv import conv, conv_transpose
from jconv._src.ops.gradients import conv_grad_weight

_DTYPES = (*FLOATS, "complex64", "complex128")
MANY_TAPS = 1024  # Beyond these, a reading with fewer is worth transposing the arrays.


def translate(
    params: dict[str, Any], lhs: Any, rhs: Any, result: Any, is_reversed: bool = False
) -> Callable[[Array, Array], Array] | str:
    """For arrays of these types: a function of the operands, or the reason why there is none.

    If `is_reversed`, that function gets the kernel with its taps in reverse order.
    """
    if not {lhs.dtype.name, result.dtype.name} <= set(_DTYPES):
        return f"it is in {result.dtype}"
    if lhs.ndim < 3:
        return "it has no spatial axis"
    if 0 in (*lhs.shape, *rhs.shape, *result.shape):
        return "an array is empty"
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    c = _Convolution(params, result, is_reversed)
    names = ("lhs_dilation", "window_strides", "rhs_dilation")
    spreads, strides, dilates = (max(params[name]) > 1 for name in names)
    # Each reading with its taps, and whether its batch lies anywhere but in front.
    readings = []
    if not (spreads and strides) and not is_symbolic(*rhs.shape):
        is_misplaced = lhs_spec[1] == 0 or params["batch_group_count"] > 1
        readings.append((prod(rhs.shape[a] for a in rhs_spec[2:]), is_misplaced, c.forward))
    is_misplaced = lhs_spec[0] == 0
    if (
        not (spreads and dilates)
        and not is_symbolic(*result.shape)
        and (readings or not is_misplaced)
    ):
        taps = prod(result.shape[a] for a in out_spec[2:])
        readings.append((taps, is_misplaced, c.weight_gradient))
    if not readings:
        return (
            "it has both strides and input dilation" if spreads else "its kernel's size is symbolic"
        )
    *_, function = min(readings, key=lambda reading: (max(reading[0], MANY_TAPS), reading[1]))
    return like_result(function, result)


def _data_layout(spec: Ints) -> str:
    return "NSC" if spec[1] == len(spec) - 1 else "NCS"


def _weight_layout(spec: Ints) -> str:
    """The nearest to lax's, so that the usual orders of axes need no transpose."""
    return "".join(sorted("OIK", key=lambda letter: spec["OIK".index(letter)]))


def _exchanged(spec: Ints) -> Ints:
    return spec[1], spec[0], *spec[2:]


def _data(array: Array, spec: Ints, layout: str, groups_in_batch: int = 1) -> Array:
    """In the layout, with any groups moved from the batch to the channels."""
    array = array.transpose(permuted_shape(spec, "NCS", layout))
    if groups_in_batch == 1:
        return array
    array = permute(split_axis(array, 0, groups_in_batch), "G" + layout, layout.replace("C", "GC"))
    axis = axes_of(layout, len(spec))["C"][0]
    return lax.collapse(array, axis, axis + 2)


@dataclass(frozen=True)
class _Convolution:
    params: dict[str, Any]
    result: Any
    is_reversed: bool

    def _options(self, layout: str, weight_layout: str) -> dict[str, Any]:
        return {
            "groups": self.params["feature_group_count"] * self.params["batch_group_count"],
            "channels_last": layout == "NSC",
            "weight_layout": weight_layout,
            "precision": self.params["precision"],
            "out_dtype": self.result.dtype,
        }

    def forward(self, lhs: Array, rhs: Array) -> Array:
        p, (lhs_spec, rhs_spec, out_spec) = self.params, self.params["dimension_numbers"]
        layout, weight_layout = _data_layout(lhs_spec), _weight_layout(rhs_spec)
        x = _data(lhs, lhs_spec, layout, p["batch_group_count"])
        w = rhs.transpose(permuted_shape(rhs_spec, "OIK", weight_layout))
        options = self._options(layout, weight_layout) | {"dilation": p["rhs_dilation"]}
        taps = axes_of(weight_layout, w.ndim)["K"]
        # A layer that is not padded at both ends may be causal, which only `conv` would see.
        spares_a_copy = self.is_reversed and not any_below(p["padding"][0], 1)
        if max(p["lhs_dilation"]) > 1 or (spares_a_copy and max(p["window_strides"]) == 1):
            w = with_groups_on_inputs(
                w if self.is_reversed else lax.rev(w, taps), weight_layout, options["groups"]
            )
            spans = map(extent, (w.shape[axis] for axis in taps), p["rhs_dilation"])
            cropping = [
                (n - 1 - a, n - 1 - b) for n, (a, b) in zip(spans, p["padding"], strict=True)
            ]
            y = conv_transpose(x, w, stride=p["lhs_dilation"], padding=cropping, **options)
        else:
            w = lax.rev(w, taps) if self.is_reversed else w
            y = conv(x, w, stride=p["window_strides"], padding=p["padding"], **options)
        return y.transpose(np.argsort(permuted_shape(out_spec, "NCS", layout)).tolist())

    def weight_gradient(self, lhs: Array, rhs: Array) -> Array:
        p = self.params
        lhs_spec, rhs_spec, out_spec = map(_exchanged, p["dimension_numbers"])
        layout, weight_layout = _data_layout(lhs_spec), _weight_layout(out_spec)
        image = _data(lhs, lhs_spec, layout, p["feature_group_count"])
        grid = _data(lax.rev(rhs, rhs_spec[2:]) if self.is_reversed else rhs, rhs_spec, layout)
        kernel = tuple(self.result.shape[axis] for axis in out_spec[2:])
        spans = list(map(extent, kernel, p["window_strides"]))
        stride, before = p["rhs_dilation"], [amount for amount, _ in p["padding"]]
        axes = permuted_shape(out_spec, "OIK", weight_layout)
        if is_transposed := max(p["lhs_dilation"]) > 1:  # Of a layer whose input is the grid.
            image, grid = grid, image
            stride, weight_layout = p["lhs_dilation"], swap_letters(weight_layout)
            before = [span - 1 - amount for span, amount in zip(spans, before, strict=True)]
        size, counts = (spatial_size(array, layout == "NSC") for array in (image, grid))
        covered = map(covered_size, counts, spans, stride)
        padding = [(a, n - length - a) for a, n, length in zip(before, covered, size, strict=True)]
        options = self._options(layout, weight_layout)
        if p["dimension_numbers"].lhs_spec[0] == 0:
            # This is a layer with a long kernel, and a fast weight gradient would round its sums.
            options["precision"] = "highest"
        w = conv_grad_weight(
            image,
            grid,
            kernel,
            stride=stride,
            padding=padding,
            dilation=p["window_strides"],
            **options,
        )
        if is_transposed:
            w = as_transposed_weight(w, weight_layout, options["groups"])
        return w.transpose(np.argsort(axes).tolist())
