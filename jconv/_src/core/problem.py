"""What an algorithm is asked to compute.

Three arrays take part: the image `x` and the window grid `y`, both in the Geometry's layout, and
the weight `w`. Each op makes one from the other two: the convolution makes y, its data gradient
makes x, and its weight gradient makes w. A transposed convolution is a data gradient.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Geometry, Ints
from jconv._src.core.layouts import permuted_shape

Op = Literal["conv", "data_grad", "weight_grad"]
Precision = tuple[lax.Precision, lax.Precision] | None

PRODUCTS_PER_BLOCK = 512  # A float32 sum of so many like terms drifts by less than 1e-5.

# The two operands and the result of each op.
ARRAYS: dict[Op, str] = {"conv": "xwy", "data_grad": "ywx", "weight_grad": "xyw"}


@dataclass(frozen=True)
class Problem:
    op: Op
    geometry: Geometry
    batch: int
    x_channels: int  # Per group.
    y_channels: int  # Per group.
    operand_dtypes: tuple[np.dtype, np.dtype]
    dtype: np.dtype  # In which they are multiplied.
    out_dtype: np.dtype
    precision: Precision
    causal: bool  # No result may depend on a later sample, not even by rounding.
    weight_order: str  # Of O (y channels), I (x channels per group) and K (the kernel).
    epilogue: Any  # A Formula, or for quantized operands a Requantization.
    # The weight is 8-bit, and its zero point and scale follow the epilogue's operands.
    dequantizes: bool = False
    is_steady: bool = False  # The weight may be packed beforehand, at no cost.

    @property
    def x_shape(self) -> Ints:
        g = self.geometry
        return g.shape(self.batch, g.groups * self.x_channels, g.size)

    @property
    def y_shape(self) -> Ints:
        g = self.geometry
        return g.shape(self.batch, g.groups * self.y_channels, g.grid)

    @property
    def w_shape(self) -> Ints:
        """The weight's shape in the order "OIK"."""
        return (self.geometry.groups * self.y_channels, self.x_channels, *self.geometry.kernel)

    @property
    def stored_w_shape(self) -> Ints:
        return permuted_shape(self.w_shape, "OIK", self.weight_order)

    @property
    def shapes(self) -> tuple[Ints, Ints, Ints]:
        """The shapes of the two operands and of the result."""
        shapes = {"x": self.x_shape, "y": self.y_shape, "w": self.stored_w_shape}
        first, second, result = (shapes[name] for name in ARRAYS[self.op])
        return first, second, result

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in self.shapes)

    @property
    def positions(self) -> int:
        """The number of windows in the whole batch."""
        return prod(map(nominal, (self.batch, *self.geometry.grid)))

    @property
    def weight_size(self) -> int:
        return prod(self.w_shape)

    @property
    def window_values(self) -> int:
        return self.geometry.groups * self.x_channels * self.geometry.taps

    @property
    def sum_dtype(self) -> np.dtype:
        widest = max(self.dtype, self.out_dtype, key=lambda dtype: dtype.itemsize)
        return accumulation_dtype(widest)

    @property
    def is_integer(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.integer))

    @property
    def lax_precision(self) -> Precision:
        """Never None, for which lax would look at a global setting."""
        return (
            (lax.Precision.DEFAULT,) * 2
            if self.is_integer or not self.precision
            else self.precision
        )

    @property
    def may_be_causal(self) -> bool:
        """Of a kernel along one axis, whose caller may have padded the input or may crop it."""
        g = self.geometry
        axes = [axis for axis in zip(g.window, g.padding, strict=True) if axis[0] > 1]
        if len(axes) != 1 or self.op == "weight_grad":
            return False
        ((window, (before, after)),) = axes
        return min(before, after) <= 0 or before >= window - 1

    @property
    def is_strict(self) -> bool:
        """Whether the caller rules out extra rounding, and any spreading of an inf or NaN."""
        return lax.Precision.HIGHEST in (self.precision or ())


def nominal(size: Any) -> int:
    """A size to plan with. Under `jax.export` the real one may be symbolic."""
    return size if isinstance(size, int) else 4
