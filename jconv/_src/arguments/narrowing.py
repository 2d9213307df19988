"""Without `jax_enable_x64`, JAX cuts 64-bit integers to 32. Refuse where that changes a number."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import jax
import numpy as np

from jconv._src import compat
from jconv._src.errors import BadValueError

X64_ADVICE = "JAX keeps 64-bit integers only with jax_enable_x64."
ROUNDING = 1e-5  # Of a bound that was summed in float32.


def unharmed(name: str, value: Any) -> Any:
    if isinstance(value, int) or (
        isinstance(value, np.ndarray) and value.dtype in ("int64", "uint64")
    ):
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(getattr(value, "dtype", np.int64)))
        ends = (value,) if isinstance(value, int) else (value.min(initial=0), value.max(initial=0))
        for end in (end for end in ends if not limits.min <= int(end) <= limits.max):
            raise BadValueError(
                f"{name} holds {end}, which does not fit {limits.dtype}. {X64_ADVICE}"
            )
    return value


def is_narrowed(dtype: np.dtype) -> bool:
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def check_bound(bound: float, dtype: np.dtype) -> None:
    """For results that NumPy would give in this 64-bit dtype."""
    limits = np.iinfo(np.uint32 if dtype.kind == "u" else np.int32)
    if bound > limits.max:
        raise BadValueError(
            f"the sums of these {dtype} values could reach {bound:.3g}, which does not fit "
            f"{limits.dtype}. {X64_ADVICE} Set that, or convert the arrays to floats."
        )


def check_sums(
    terms: Mapping[str, Any], out_dtype: Any, run: Callable[[dict[str, np.ndarray]], Any]
) -> None:
    """`run` makes an op's sums from other values of these operands."""
    dtypes = []
    for value in terms.values():
        if not isinstance(value, jax.Array | np.ndarray | int):
            return
        dtypes.append(np.dtype(getattr(value, "dtype", np.int64)))
        if dtypes[-1].kind not in "biu":
            return
    if not dtypes:
        return
    wanted = _integer_dtype(out_dtype) if out_dtype is not None else np.result_type(*dtypes)
    if wanted is None or not is_narrowed(wanted):
        return
    if compat.is_symbolic(*(size for value in terms.values() for size in np.shape(value))):
        return
    magnitudes = {name: _magnitudes(value, out_dtype is not None) for name, value in terms.items()}
    if prod(1 + array.sum(dtype=float) for array in magnitudes.values()) >= 2**31:
        with jax.ensure_compile_time_eval():
            sums = jax.tree.leaves(run(magnitudes))
        check_bound(max(float(np.asarray(s).max(initial=0)) for s in sums) * (1 + ROUNDING), wanted)


def _integer_dtype(given: Any) -> np.dtype | None:
    try:
        return dtype if (dtype := np.dtype(given)).kind in "iu" else None
    except TypeError:  # The op itself says so.
        return None


def _magnitudes(value: Any, asks_for_64_bits: bool) -> np.ndarray:
    """Whoever traces 32-bit integers, and asks for no more, has chosen their range."""
    if not compat.is_traced(value):
        return np.abs(np.asarray(value).astype(np.float32))
    bits = 8 * value.dtype.itemsize - (value.dtype.kind == "i")
    is_bounded = value.dtype != bool and (asks_for_64_bits or bits <= 16)
    return np.full(value.shape, 2.0**bits if is_bounded else 1, np.float32)
