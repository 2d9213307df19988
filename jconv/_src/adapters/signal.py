"""The convolutions of `scipy.signal` in jconv's terms."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.adapters.filters import drop_zero, numpy_result_type, read_fill, slide
from jconv._src.arguments.entry import concrete, public_op
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.windows import any_below, read_name
from jconv._src.backends.xla import fft
from jconv._src.compat import surely
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import Geometry, Ints
from jconv._src.errors import BadValueError

_BOUNDARIES = {"fill": "zeros", "pad": "zeros", "wrap": "circular", "circular": "circular"}
_BOUNDARIES |= {"symm": "symmetric", "symmetric": "symmetric"}
WITHOUT_A_KERNEL = 8  # How much slower a direct sum is in XLA's own operations.


def _check_fill(given: dict[str, Any]) -> None:
    """As in SciPy, it takes the dtype of integer arrays, and must lie in their range."""
    drop_zero("fillvalue", given)
    fill, arrays = (
        concrete("fillvalue", given.get("fillvalue")),
        [given.get("in1"), given.get("in2")],
    )
    if fill is None or np.iscomplexobj(fill) or not all(hasattr(a, "dtype") for a in arrays):
        return
    if (dtype := numpy_result_type(*arrays)).kind in "iu":
        if not np.all((np.iinfo(dtype).min <= fill) & (fill <= np.iinfo(dtype).max)):
            raise BadValueError(f"fillvalue={fill} does not fit {dtype}. Convert the arrays.")
        given["fillvalue"] = fill.astype(dtype)


@public_op("in1", "in2", sums=2)
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """`scipy.signal.convolve`.

    >>> import jconv
    >>> jconv.signal.convolve([1, 2, 3], [1, 10]).tolist()
    [1, 12, 23, 30]

    Args:
        in1: An array.
        in2: An array of the same rank.
        mode: "full", "valid", or "same" for the shape of `in1`.
        method: "direct", "fft", or "auto" for the cheaper. Integers are always summed directly.

    Returns:
        An array of the dtype that the two promote to.
    """
    return _convolve(*_operands(in1, in2), mode, method)


@public_op("in1", "in2", sums=2)
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """`scipy.signal.correlate`, which conjugates `in2`.

    >>> import jconv
    >>> jconv.signal.correlate([1, 2, 3], [1, 10], "valid").tolist()
    [21, 32]

    Args:
        in1: An array.
        in2: An array of the same rank.
        mode: "full", "valid", or "same" for the shape of `in1`.
        method: "direct", "fft", or "auto" for the cheaper. Integers are always summed directly.

    Returns:
        An array of the dtype that the two promote to.
    """
    x, kernel = _operands(in1, in2)
    return _convolve(x, jnp.flip(kernel).conj(), mode, method)


@public_op("in1", "in2", "fillvalue", sums=3, check=_check_fill)
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Array:
    """`scipy.signal.convolve2d`. It never uses the FFT.

    >>> import jconv
    >>> jconv.signal.convolve2d([[1, 2, 3]], [[1, 10]], "same", "wrap").tolist()
    [[31, 12, 23]]

    Args:
        in1: An array.
        in2: An array of the same rank.
        mode: "full", "valid", or "same" for the shape of `in1`.
        boundary: "fill", "wrap" or "symm".
        fillvalue: The border of boundary "fill".

    Returns:
        A 2-D array of the dtype that the two promote to.
    """
    return _convolve(*_operands(in1, in2, 2), mode, "direct", boundary, fillvalue)


@public_op("in1", "in2", "fillvalue", sums=3, check=_check_fill)
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Array:
    """`scipy.signal.correlate2d`. It never uses the FFT.

    >>> import jconv
    >>> jconv.signal.correlate2d([[1, 2, 3]], [[1, 10]], "same").tolist()
    [[21, 32, 3]]

    Args:
        in1: An array.
        in2: An array of the same rank.
        mode: "full", "valid", or "same" for the shape of `in1`.
        boundary: "fill", "wrap" or "symm".
        fillvalue: The border of boundary "fill".

    Returns:
        A 2-D array of the dtype that the two promote to.
    """
    x, kernel = _operands(in1, in2, 2)
    # Unlike `correlate`, SciPy's function centres an even kernel one cell later.
    y = _convolve(x, jnp.flip(kernel).conj(), mode, "direct", boundary, fillvalue, is_late=True)
    # And where it swaps the operands, it conjugates the first.
    return y.conj() if mode.lower() == "valid" and surely(lambda: kernel.size > x.size) else y


def _operands(in1: Any, in2: Any, rank: int | None = None) -> tuple[Array, Array]:
    x, kernel = as_array("in1", in1), as_array("in2", in2)
    if x.ndim != kernel.ndim or rank not in (None, x.ndim) or 0 in (*x.shape, *kernel.shape):
        wanted = "the same number of" if rank is None else rank
        raise BadValueError(
            f"in1 {x.shape} and in2 {kernel.shape} must have {wanted} axes, none of them empty."
        )
    dtype = numpy_result_type(x, kernel)
    return x.astype(dtype), kernel.astype(dtype)


def _convolve(
    x: Array,
    kernel: Array,
    mode: Any,
    method: Any,
    boundary: Any = "fill",
    fillvalue: Any = None,
    is_late: bool = False,
) -> Array:
    mode = read_name("mode", mode, ("full", "same", "valid"))
    method = read_name("method", method, ("auto", "direct", "fft"))
    border = _BOUNDARIES[read_name("boundary", boundary, list(_BOUNDARIES))]
    fill = read_fill("fillvalue", fillvalue, x.dtype) if border == "zeros" else None
    if x.ndim == 0:
        return x * kernel
    starts, counts = _part_of_the_full_result(mode, x.shape, kernel.shape, is_late)
    commutes = mode == "valid" or (border == "zeros" and fill is None)
    if commutes and surely(lambda: kernel.size > x.size):
        x, kernel = kernel, x
    axes = zip(x.shape, kernel.shape, starts, counts, strict=True)
    padding = tuple((taps - 1 - start, start + count - size) for size, taps, start, count in axes)
    ones = (1,) * x.ndim
    g = Geometry(x.shape, counts, kernel.shape, ones, ones, padding)
    is_exact = not jnp.issubdtype(x.dtype, jnp.inexact)
    uses_fft = not is_exact and (method == "fft" or (method == "auto" and _is_fft_cheaper(g, x)))
    return slide(x, jnp.flip(kernel), padding, (border,), fill, "fft" if uses_fft else None)


def _part_of_the_full_result(
    mode: str, first: Ints, second: Ints, is_late: bool
) -> tuple[Ints, Ints]:
    """Its start and its length on each axis."""
    if mode == "full":
        return (0,) * len(first), tuple(a + b - 1 for a, b in zip(first, second, strict=True))
    if mode == "same":
        return tuple((taps - 1 + is_late) // 2 for taps in second), first
    for large, small in [(first, second), (second, first)]:
        if not any_below(spare := list(map(operator.sub, large, small)), 0):
            return tuple(n - 1 for n in small), tuple(n + 1 for n in spare)
    raise BadValueError(
        f"mode='valid' needs one of in1 {first} and in2 {second} to be at least as large as the "
        "other on every axis."
    )


def _is_fft_cheaper(g: Geometry, x: Array) -> bool:
    has_kernel = options.current.value.native and x.dtype.name in FLOATS
    return not g.is_symbolic and fft.speedup(g) * (1 if has_kernel else WITHOUT_A_KERNEL) > 1
