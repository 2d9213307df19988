"""What the drop-ins for SciPy share: filtering arrays that have no batch and no channels."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.arguments.entry import concrete
from jconv._src.arguments.operands import as_array
from jconv._src.core.dtypes import common_dtype
from jconv._src.core.geometry import Modes, Pair
from jconv._src.errors import BadValueError
from jconv._src.ops.conv import conv


def numpy_result_type(*arrays: Any) -> np.dtype:
    """NumPy's promotion, within the dtypes that JAX has."""
    dtypes = [np.dtype(getattr(array, "dtype", array)) for array in arrays]
    if any(dtype.kind not in "biufc" for dtype in dtypes):  # Such as bfloat16.
        return reduce(common_dtype, dtypes)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(*dtypes)))


def refuse_unless(name: str, value: Any, default: Any, remedy: str) -> None:
    if not isinstance(value, str | int | float | np.number) or value != default:
        raise BadValueError(f"{name}={value!r} is not supported. {remedy}")


def read_fill(name: str, value: Any, dtype: np.dtype) -> Array | None:
    """None stands for a 0 that is known when tracing."""
    if value is None:
        return None
    value = as_array(name, value)
    if value.size != 1 or (jnp.iscomplexobj(value) and dtype.kind != "c"):
        raise BadValueError(
            f"{name} must be one number that fits {dtype}, not {jax.typeof(value)}."
        )
    return value.reshape(()).astype(dtype)


def drop_zero(name: str, given: dict[str, Any]) -> None:
    """Zeros are padded inside the kernel, and any other value by a copy."""
    if (
        (known := concrete(name, given.get(name, 0))) is not None
        and known.size == 1
        and not known.any()
    ):
        given[name] = None


def slide(
    x: Array,
    kernel: Array,
    padding: Sequence[Pair],
    modes: Modes = ("zeros",),
    fill: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The correlation of two arrays of one rank and dtype. `fill` is the border of mode "zeros"."""
    modes, pairs = modes * (x.ndim // len(modes)), list(padding)
    if fill is not None:
        filled = [
            pair if mode == "zeros" else (0, 0) for pair, mode in zip(pairs, modes, strict=True)
        ]
        x = lax.pad(x, fill, [(*pair, 0) for pair in filled])
        pairs = [
            (0, 0) if mode == "zeros" else pair for pair, mode in zip(pairs, modes, strict=True)
        ]
    # Leading axes that the kernel leaves alone are the batch.
    first = next(
        (a for a in range(x.ndim) if kernel.shape[a] > 1 or pairs[a] != (0, 0)), x.ndim - 1
    )
    y = conv(
        jnp.expand_dims(x, first),
        kernel.reshape(1, 1, *kernel.shape[first:]),
        padding=pairs[first:],
        padding_mode=modes[first:],
        precision="highest",
        algorithm=algorithm,
    )
    return y.squeeze(first).astype(x.dtype)
