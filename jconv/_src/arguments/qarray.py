"""Integers with a scale and a zero point."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv._src.arguments.entry import concrete, frozen
from jconv._src.core.dtypes import common_dtype
from jconv._src.errors import BadArgumentError, BadTypeError, BadValueError

_LEAVES = ("values", "scale", "zero_point")


def check_scale(name: str, scale: Any) -> None:
    if (known := concrete(name, scale)) is not None:
        limits, wide = np.finfo(np.float32), known.astype(np.float64)
        if not ((wide >= limits.tiny) & (wide <= limits.max)).all():
            raise BadValueError(f"{name} must be positive and finite in float32, not {known}.")


def check_zero_point(name: str, zero_point: Any, dtype: np.dtype) -> None:
    if (known := concrete(name, zero_point)) is None:
        if not jnp.issubdtype(given := jnp.asarray(zero_point).dtype, jnp.integer):
            raise BadTypeError(f"{name} must be an integer, not {given}.")
        return
    limits = np.iinfo(dtype)
    if not ((known >= limits.min) & (known <= limits.max) & (known == np.round(known))).all():
        raise BadValueError(
            f"{name} must be an integer from {limits.min} to {limits.max} for {dtype}, not {known}."
        )


def read_axis(axis: Any, shape: tuple[int, ...]) -> int | None:
    if axis is None:
        return None
    if not isinstance(axis := frozen("axis", axis), int):
        raise BadTypeError(f"axis must be an integer or None, not {axis!r}.")
    if not -len(shape) <= axis < len(shape):
        raise BadValueError(f"axis={axis} is out of range for shape {shape}.")
    return int(axis)


def read_parameter(
    name: str, value: Any, dtype: Any, shape: tuple[int, ...], axis: int | None
) -> Array:
    """A scalar, or a vector with one entry per channel of `axis`."""
    array = jnp.array(value, dtype)  # A weight in shared memory would be hashed on each call.
    if array.size == 1:
        return array.reshape(())
    if axis is None:
        raise BadValueError(f"{name} has shape {array.shape}, so axis must name the channel axis.")
    if array.size != shape[axis] or array.size not in array.shape:
        raise BadValueError(
            f"{name} has shape {array.shape}, but axis {axis} of {shape} has {shape[axis]} "
            "channels. Give one number, or one per channel."
        )
    return array.ravel()


def along(parameter: Array, axis: int | None, ndim: int) -> Array:
    """Shape a scale or zero point to broadcast along `axis`."""
    shape = [1] * ndim
    if axis is not None:
        shape[axis] = parameter.size
    return parameter.reshape(shape)


@jax.tree_util.register_pytree_with_keys_class
class QArray:
    """Integers that stand for `(values - zero_point) * scale`. A pytree.

    >>> import jconv, numpy as np
    >>> jconv.quant.QArray(np.uint8([10, 14]), scale=0.5, zero_point=10).dequantize().tolist()
    [0.0, 2.0]

    Attributes:
        values: int8, uint8 or int32.
        scale: float32; a scalar, or one per channel.
        zero_point: int32, within the range of the values' dtype; a scalar, or one per channel.
        axis: The axis of `values` that per-channel parameters follow.
    """

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
    ) -> None:
        try:
            dtype = getattr(values, "dtype", type(values).__name__)
            if isinstance(values, QArray) or scale is None:
                raise BadTypeError("it takes an array of integers, and their scale.")
            zero_point = 0 if zero_point is None else zero_point
            if str(dtype) not in ("int8", "uint8", "int32"):
                raise BadTypeError(
                    f"values must be an int8, uint8 or int32 array, not {dtype}. Use astype for "
                    "integers, and jconv.quant.quantize for floats."
                )
            self.values = jnp.asarray(values)
            self.axis = read_axis(axis, self.shape)
            check_scale("scale", scale)
            check_zero_point("zero_point", zero_point, self.dtype)
            self.scale = read_parameter("scale", scale, np.float32, self.shape, self.axis)
            self.zero_point = read_parameter(
                "zero_point", zero_point, np.int32, self.shape, self.axis
            )
        except BadArgumentError as error:
            error.args = (f"jconv.quant.QArray: {error.reason}",)
            raise

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def is_per_channel(self) -> bool:
        return self.scale.size != 1 or self.zero_point.size != 1

    def dequantize(self, dtype: DTypeLike = np.float32) -> Array:
        """The real numbers, computed in at least float32."""
        wide = common_dtype(dtype, np.float32)
        scale, zero_point = (along(p, self.axis, self.ndim) for p in (self.scale, self.zero_point))
        # Subtracting as floats cannot wrap, and is exact for 8-bit values.
        steps = self.values.astype(wide) - zero_point.astype(wide)
        return (steps * scale.astype(wide)).astype(dtype)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*_LEAVES, "axis"))
        return f"QArray({fields})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int | None]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, self.axis

    @classmethod
    def tree_unflatten(cls, axis: int | None, leaves: Any) -> "QArray":
        # JAX rebuilds trees from placeholders and batched leaves, which must not be checked.
        array = object.__new__(cls)
        vars(array).update(zip(_LEAVES, leaves, strict=True), axis=axis)
        return array
