"""`jax.lax`'s convolutions in jconv's terms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike

# By name, since users assign jconv's functions over lax's.
from jax.lax import conv_general_dilated as plain_conv
from jax.lax import conv_transpose as plain_transpose
from jax.typing import DTypeLike

from jconv._src.arguments.entry import as_operand, static_options
from jconv._src.errors import names_errors
from jconv._src.graph.capture import by_own_ops


@names_errors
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
    return _route(
        plain_conv,
        (*options, ("out_sharding", out_sharding, None)),
        as_operand("lhs", lhs),
        as_operand("rhs", rhs),
    )


@names_errors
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
    return _route(plain_transpose, options, as_operand("lhs", lhs), as_operand("rhs", rhs))


def _static(**options: Any) -> tuple[tuple[str, Any, Any], ...]:
    return static_options(options)


@partial(jax.jit, static_argnums=(0, 1))
def _route(function: Any, static: tuple[tuple[str, Any, Any], ...], x: Array, w: Array) -> Array:
    plain = partial(function, **{name: value for name, value, _ in static})
    return by_own_ops(plain, x, w)
