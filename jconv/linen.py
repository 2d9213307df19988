"""Drop-ins for `flax.linen.Conv` and `flax.linen.ConvTranspose`, with the same parameter trees."""

from collections.abc import Sequence
from typing import Any

from flax import linen
from jax import Array

from jconv import lax
from jconv._src.adapters import flax as _flax

__all__ = ["Conv", "ConvTranspose"]


def _promote(*arrays: Any, **options: Any) -> tuple[Any, ...]:
    return _flax.with_wide_bias(linen.dtypes.promote_dtype(*arrays, **options))


class Conv(linen.Conv):
    """`flax.linen.Conv`, by jconv's algorithms. Data is `(..., *spatial, C)`.

    >>> import jax, jconv.linen
    >>> y, _ = jconv.linen.Conv(4, (3,)).init_with_output(jax.random.key(0), jax.numpy.ones((8, 2)))
    >>> y.shape
    (8, 4)

    The arguments are all Flax's.
    """

    conv_general_dilated: Any = lax.conv_general_dilated
    promote_dtype: Any = _promote


class ConvTranspose(linen.ConvTranspose):
    """`flax.linen.ConvTranspose`, by jconv's algorithms and with two more arguments.

    >>> import jax, jconv.linen
    >>> layer = jconv.linen.ConvTranspose(4, (3,), 2, feature_group_count=2)
    >>> layer.init_with_output(jax.random.key(0), jax.numpy.ones((8, 2)))[0].shape
    (16, 4)

    Attributes:
        output_padding: Cells added at the end of each spatial axis, as in PyTorch.
        feature_group_count: The number of groups. The kernel is then `(K..., Cin/g, Cout)`, or
            `(K..., Cout/g, Cin)` with `transpose_kernel`.
    """

    output_padding: int | Sequence[int] = 0
    feature_group_count: int = 1

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        shape = _flax.kernel_shape(
            self.kernel_size,
            inputs.shape[-1],
            self.features,
            self.feature_group_count,
            self.transpose_kernel,
        )
        kernel = _flax.masked(
            self.param("kernel", self.kernel_init, shape, self.param_dtype), self.mask
        )
        bias = (
            self.param("bias", self.bias_init, (self.features,), self.param_dtype)
            if self.use_bias
            else None
        )
        arrays: Any = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        return _flax.apply_transposed(self, *arrays)
