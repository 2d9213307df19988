"""Drop-ins for `flax.nnx.Conv` and `flax.nnx.ConvTranspose`, with the same parameter trees."""

from collections.abc import Sequence
from typing import Any

from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from jconv import lax
from jconv._src.adapters import flax as _flax

__all__ = ["Conv", "ConvTranspose"]


def _promote(arrays: Any, **options: Any) -> tuple[Any, ...]:
    return _flax.with_wide_bias(dtypes.promote_dtype(arrays, **options))


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, by jconv's algorithms. Data is `(..., *spatial, C)`.

    >>> import flax.nnx, jax.numpy as jnp, jconv.nnx
    >>> jconv.nnx.Conv(2, 4, (3,), rngs=flax.nnx.Rngs(0))(jnp.ones((8, 2))).shape
    (8, 4)

    The arguments are all Flax's.
    """

    def __init__(
        self, *args: Any, conv_general_dilated: Any = lax.conv_general_dilated, **kwargs: Any
    ) -> None:
        kwargs.setdefault("promote_dtype", _promote)
        super().__init__(*args, conv_general_dilated=conv_general_dilated, **kwargs)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, by jconv's algorithms and with two more arguments.

    >>> import flax.nnx, jax.numpy as jnp, jconv.nnx
    >>> jconv.nnx.ConvTranspose(2, 4, (3,), 2, rngs=flax.nnx.Rngs(0))(jnp.ones((8, 2))).shape
    (16, 4)

    Args:
        output_padding: Cells added at the end of each spatial axis, as in PyTorch.
        feature_group_count: The number of groups. The kernel is then `(K..., Cin/g, Cout)`, or
            `(K..., Cout/g, Cin)` with `transpose_kernel`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        output_padding: int | Sequence[int] = 0,
        feature_group_count: int = 1,
        transpose_kernel: bool = False,
        kernel_init: Any = nnx.initializers.lecun_normal(),  # noqa: B008 (a pure function)
        **kwargs: Any,
    ) -> None:
        shape = _flax.kernel_shape(
            kernel_size, in_features, out_features, feature_group_count, transpose_kernel
        )

        def grouped_init(key: Array, _: Any, dtype: Any) -> Array:
            return kernel_init(key, shape, dtype)

        kwargs |= {"transpose_kernel": transpose_kernel, "kernel_init": grouped_init}
        super().__init__(in_features, out_features, shape[:-2], strides, **kwargs)
        self.kernel_shape = shape
        self.output_padding = output_padding
        self.feature_group_count = feature_group_count

    def __call__(self, inputs: Array) -> Array:
        bias = None if self.bias is None else self.bias[...]
        arrays = inputs, _flax.masked(self.kernel[...], self.mask), bias
        return _flax.apply_transposed(self, *self.promote_dtype(arrays, dtype=self.dtype))
