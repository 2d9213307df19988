"""The dtypes in which values are multiplied and summed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FLOATS = ("float16", "bfloat16", "float32", "float64")


def accumulation_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values are summed: at least 32 bits wide."""
    dtype = np.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def common_dtype(first: DTypeLike, second: DTypeLike) -> np.dtype:
    """Promote as `jax.numpy` does by default, even if the caller asked for strict promotion."""
    if first != second:  # JAX does not promote 8-bit floats.
        first, second = (np.float32 if "float8" in np.dtype(t).name else t for t in (first, second))
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(first, second))
