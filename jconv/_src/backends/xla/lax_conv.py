"""The "lax" algorithm: each op as one `lax.conv_general_dilated`."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax
from jax.lax import conv_general_dilated  # By name, since users assign jconv's over lax's.

from jconv._src.backends.xla import costs
from jconv._src.backends.xla.arrays import zero_pad
from jconv._src.backends.xla.entry import xla_plan
from jconv._src.backends.xla.fence import fenced
from jconv._src.compat import is_symbolic
from jconv._src.core.geometry import Geometry, Ints, Pairs, window_count
from jconv._src.core.layouts import mirror_weight, permute
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

NAME = "lax"


def plan(p: Problem, target: Target) -> Plan | str:
    if p.is_integer and target.platform == "gpu":
        return "XLA cannot compile an integer convolution for a GPU"
    return xla_plan(NAME, p, _convolve, costs.of_lax(p, target))


def _convolve(p: Problem, target: Target, a: Array, b: Array) -> Array:
    g = p.geometry
    spatial = tuple(range(g.first_spatial_axis, g.first_spatial_axis + g.rank))
    data, weight = (0, g.channel_axis, *spatial), tuple(range(g.rank + 2))

    def convolve(image: Array, kernel: Array, specs: tuple[Ints, ...], **options: Any) -> Array:
        if is_symbolic(*itertools.chain(*options["padding"])):  # Only lax.pad takes such amounts.
            gaps = options.pop("lhs_dilation", (1,) * g.rank)
            config = tuple(
                (*pair, gap - 1) for pair, gap in zip(options["padding"], gaps, strict=True)
            )
            image = lax.pad(image, np.zeros((), image.dtype), g.shape((0, 0, 0), (0, 0, 0), config))
            options["padding"] = ((0, 0),) * g.rank
        return conv_general_dilated(
            image,
            kernel,
            dimension_numbers=lax.ConvDimensionNumbers(*specs),
            precision=p.lax_precision,
            preferred_element_type=p.dtype if p.out_dtype == p.dtype else p.sum_dtype,
            **options,
        )

    if p.op == "data_grad":
        padding = g.mirrored().padding
        x = convolve(
            a,
            mirror_weight(b, g.groups),
            (data, weight, data),
            window_strides=(1,) * g.rank,
            padding=_positive(padding) if _crops_all(g) else padding,
            lhs_dilation=g.stride,
            rhs_dilation=g.dilation,
            feature_group_count=g.groups,
        )
        return zero_pad(x, spatial[0], _negative(padding)) if _crops_all(g) else x
    padding = g.padding if p.op == "conv" and _fills_padding(g) else g.padding_to(g.covered)
    if not g.is_symbolic and min(map(min, padding)) < 0:
        a, padding = zero_pad(a, spatial[0], padding), ((0, 0),) * g.rank
    if p.op == "conv":
        if p.is_integer and g.channels_last:
            # XLA widens int8, and is 100x slower, if it can fold a transpose into the
            # convolution. Flattening each operand behind a fence settles the order of its axes.
            b = permute(b, "OIK", "KIO")
            a = fenced(target, partial(lax.collapse, a, 1)).reshape(a.shape)
            b = fenced(target, b.ravel).reshape(b.shape)
            weight = (g.rank + 1, g.rank, *range(g.rank))
        return convolve(
            a,
            b,
            (data, weight, data),
            window_strides=g.stride,
            padding=padding,
            rhs_dilation=g.dilation,
            feature_group_count=g.groups,
        )
    summing_batch = (g.channel_axis, 0, *spatial)
    return convolve(
        a,
        b,
        (summing_batch, summing_batch, (1, 0, *weight[2:])),
        window_strides=g.dilation,
        padding=padding,
        rhs_dilation=g.stride,
        batch_group_count=g.groups,
    )


def _fills_padding(g: Geometry) -> bool:
    """Whether the grid has every window that fits. A large output padding leaves some out."""
    return g.grid == tuple(map(window_count, g.padded_size, g.window, g.stride))


def _crops_all(g: Geometry) -> bool:
    """Whether a data gradient's padding cuts past the end of y, which XLA does not handle."""
    axes = zip(g.mirrored().padding, g.grid, g.stride, strict=True)
    return not g.is_symbolic and any(
        min(pair) < -(count - 1) * stride for pair, count, stride in axes
    )


def _positive(padding: Pairs) -> Pairs:
    return tuple((max(before, 0), max(after, 0)) for before, after in padding)


def _negative(padding: Pairs) -> Pairs:
    return tuple((min(before, 0), min(after, 0)) for before, after in padding)
