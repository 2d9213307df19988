"""`jax.lax`'s convolutions in jconv's terms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jconv._src.arguments.entry import frozen
from jconv._src.core.geometry import extent
from jconv._src.core.layouts import (
    as_transposed_weight,
    permute,
    permuted_shape,
    swap_letters,
)
from jconv._src.ops import conv as conv_ops

_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, by jconv's algorithms. Fits Flax's `conv_general_dilated=`.

    >>> import jconv, jax.numpy as jnp
    >>> x, w = jnp.array([[[1.0, 2.0, 3.0]]]), jnp.array([[[1.0, 10.0]]])
    >>> jconv.lax.conv_general_dilated(x, w, (1,), "VALID").tolist()
    [[[21.0, 32.0]]]

    Args:
        lhs: The data, with the axes that `dimension_numbers` gives.
        rhs: The kernel, likewise.
        window_strides: The step between windows, per axis.
        padding: A name of lax's, or one `(before, after)` pair per axis.
        lhs_dilation: The step between the cells of `lhs`, per axis.
        rhs_dilation: The step between taps, per axis.
        dimension_numbers: The axes of `lhs`, `rhs` and the result, such as ("NHWC", "HWIO",
            "NHWC").
        feature_group_count: The number of independent blocks of channels.
        batch_group_count: The number of independent blocks of the batch.
        precision: As in `jax.lax`.
        preferred_element_type: The result's dtype.
        out_sharding: The result's sharding on a mesh with explicit axes.

    Returns:
        An array with the axes that `dimension_numbers` gives.
    """
    options = _static(
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    return _route(lax.conv_general_dilated, (*options, ("out_sharding", out_sharding)), lhs, rhs)


def conv_transpose(
    lhs: Array,
    rhs: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> Array:
    """`jax.lax.conv_transpose`, by jconv's algorithms.

    >>> import jconv, jax.numpy as jnp
    >>> x, w = jnp.array([[[1.0], [2.0]]]), jnp.array([[[1.0]], [[10.0]]])
    >>> jconv.lax.conv_transpose(x, w, (2,), "VALID").ravel().tolist()
    [10.0, 1.0, 20.0, 2.0]

    Args:
        lhs: The data, with the axes that `dimension_numbers` gives.
        rhs: The kernel, likewise.
        strides: The step between stamps, per axis.
        padding: A name of lax's, or one `(before, after)` pair per axis.
        rhs_dilation: The step between taps, per axis.
        dimension_numbers: The axes of `lhs`, `rhs` and the result, such as ("NHWC", "HWIO",
            "NHWC").
        transpose_kernel: Whether to flip `rhs` and swap its channel axes.
        precision: As in `jax.lax`.
        preferred_element_type: The result's dtype.
        use_consistent_padding: Whether `padding` is that of the convolution being transposed.

    Returns:
        An array with the axes that `dimension_numbers` gives.
    """
    options = _static(
        strides=strides,
        padding=padding,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        transpose_kernel=transpose_kernel,
        precision=precision,
        preferred_element_type=preferred_element_type,
        use_consistent_padding=use_consistent_padding,
    )
    return _route(lax.conv_transpose, options, lhs, rhs)


def _static(**options: Any) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, value if isinstance(value, lax.ConvDimensionNumbers) else frozen(name, value))
        for name, value in options.items()
    )


@partial(jax.jit, static_argnums=(0, 1))
def _route(function: Any, static: tuple[tuple[str, Any], ...], x: Array, w: Array) -> Array:
    options = dict(static)
    plain = partial(function, **options)
    traced = jax.make_jaxpr(plain)(x, w)
    params, (result,) = traced.eqns[-1].params, traced.out_avals
    if not _has_a_form(params, x, w, result):
        return plain(x, w)
    x_spec, w_spec, y_spec = params["dimension_numbers"]
    last = x_spec[1] == x.ndim - 1
    layout = "NSC" if last else "NCS"
    # The layout nearest to lax's, so that the usual orders of axes need no transpose.
    weight_layout = "".join(sorted("OIK", key=lambda letter: w_spec["OIK".index(letter)]))
    x = permute(x.transpose(x_spec), "NCS", layout)
    w = permute(w.transpose(w_spec), "OIK", weight_layout)
    groups = params["feature_group_count"]
    padding, stride = params["padding"], params["window_strides"]
    op: Any = conv_ops.conv
    if options.get("transpose_kernel") or max(params["lhs_dilation"]) > 1:
        op, stride = conv_ops.conv_transpose, params["lhs_dilation"]
        kernel = permuted_shape(w.shape, weight_layout, "OIK")[2:]
        if options.get("transpose_kernel"):
            weight_layout = swap_letters(weight_layout)
        else:
            w = as_transposed_weight(w, weight_layout, groups)
        spans = map(extent, kernel, params["rhs_dilation"])
        padding = [
            (n - 1 - before, n - 1 - after)
            for n, (before, after) in zip(spans, padding, strict=True)
        ]
    y = op(
        x,
        w,
        stride=stride,
        padding=padding,
        dilation=params["rhs_dilation"],
        groups=groups,
        channels_last=last,
        weight_layout=weight_layout,
        precision=params["precision"],
        out_dtype=result.dtype,
    )
    y = jnp.transpose(permute(y, layout, "NCS"), np.argsort(y_spec).tolist())
    return jax.sharding.reshard(y, result.sharding) if result.sharding.mesh.explicit_axes else y


def _has_a_form(params: dict[str, Any], x: Array, w: Array, result: Any) -> bool:
    return (
        x.dtype.name in _DTYPES
        and result.dtype.name in _DTYPES
        and 3 <= x.ndim <= 5
        and all(
            isinstance(size, int)
            for size in (*w.shape, *(x.shape[a] for a in params["dimension_numbers"][0][1:]))
        )
        and 0 not in (*x.shape, *w.shape, *result.shape)
        and params["batch_group_count"] == 1
        and 1 in (max(params["lhs_dilation"]), max(params["window_strides"]))
        and isinstance(params["precision"], tuple | None)
    )
