"""The linear filters of `scipy.ndimage` in jconv's terms."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src import compat
from jconv._src.adapters.filters import drop_zero, numpy_result_type, read_fill, slide
from jconv._src.arguments.entry import concrete, frozen, public_op, shape_of
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.windows import Int, PerAxis, is_int, one_per_axis, per_axis, read_name
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints, with_item
from jconv._src.errors import MAX_SIZE, BadTypeError, BadValueError, check_size, names_errors
from jconv._src.ops.quant.arithmetic import divide

_MODES = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "circular",
}
NO_BLUR = 1e-15  # SciPy skips an axis with a smaller sigma.


def _check(given: dict[str, Any]) -> None:
    if given.pop("output", None) is not None:
        raise BadValueError(
            "output is not supported. Use the result, or convert the input's dtype."
        )
    drop_zero("cval", given)


@public_op("input", "weights", "cval", check=_check)
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: None = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: PerAxis = 0,
    *,
    axes: PerAxis | None = None,
) -> Array:
    """`scipy.ndimage.correlate`, which conjugates `weights`.

    >>> import jconv
    >>> jconv.ndimage.correlate([1, 2, 3], [1, 10, 100]).tolist()
    [211, 321, 332]

    Args:
        input: An array.
        weights: An array with one axis for each that is filtered.
        output: Only None.
        mode: "reflect", "constant", "nearest", "mirror" or "wrap", as `scipy.ndimage` means them.
        cval: The border of mode "constant".
        origin: How far the weights' centre is moved; an int, or one per axis.
        axes: The axes to filter; by default all.

    Returns:
        An array with the shape and dtype of `input`.
    """
    return _correlate(input, weights, mode, cval, origin, axes, flips=False)


@public_op("input", "weights", "cval", check=_check)
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: None = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: PerAxis = 0,
    *,
    axes: PerAxis | None = None,
) -> Array:
    """`scipy.ndimage.convolve`.

    >>> import jconv
    >>> jconv.ndimage.convolve([1, 2, 3], [1, 10, 100]).tolist()
    [112, 123, 233]

    Args:
        input: An array.
        weights: An array with one axis for each that is filtered.
        output: Only None.
        mode: "reflect", "constant", "nearest", "mirror" or "wrap", as `scipy.ndimage` means them.
        cval: The border of mode "constant".
        origin: How far the weights' centre is moved; an int, or one per axis.
        axes: The axes to filter; by default all.

    Returns:
        An array with the shape and dtype of `input`.
    """
    return _correlate(input, weights, mode, cval, origin, axes, flips=True)


@public_op("input", "cval", check=_check)
def uniform_filter(
    input: ArrayLike,
    size: PerAxis = 3,
    output: None = None,
    mode: str | Sequence[str] = "reflect",
    cval: ArrayLike = 0.0,
    origin: PerAxis = 0,
    *,
    axes: PerAxis | None = None,
) -> Array:
    """`scipy.ndimage.uniform_filter`: the mean of a box around each cell.

    >>> import jconv
    >>> jconv.ndimage.uniform_filter([0.0, 4.0, 8.0], 2).tolist()
    [0.0, 2.0, 6.0]

    Args:
        input: An array.
        size: The box's length; an int, or one per axis.
        output: Only None.
        mode: "reflect", "constant", "nearest", "mirror" or "wrap", as `scipy.ndimage` means them.
        cval: The border of mode "constant".
        origin: How far the box's centre is moved; an int, or one per axis.
        axes: The axes to filter; by default all.

    Returns:
        An array with the shape and dtype of `input`.
    """
    image = _Image(as_array("input", input), mode, cval, axes)
    x, count = image.x, len(image.axes)
    with image.precise():
        lines = zip(
            image.axes,
            per_axis("size", size, count, 0),
            per_axis("origin", origin, count, -MAX_SIZE),
            strict=True,
        )
        for axis, length, shift in (line for line in lines if line[1] > 1):
            sums = image.along(x, axis, jnp.ones(length), shift)
            x = image.rounded(divide(sums, jnp.asarray(length, sums.dtype)))
    return x


@names_errors
def gaussian_filter(
    input: ArrayLike,
    sigma: ArrayLike | Sequence[ArrayLike],
    order: PerAxis = 0,
    output: None = None,
    mode: str | Sequence[str] = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: PerAxis | Sequence[Int | None] | None = None,
    axes: PerAxis | None = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter`.

    >>> import jconv
    >>> jconv.ndimage.gaussian_filter([0, 0, 100, 0, 0], 1).tolist()
    [5, 24, 39, 24, 5]

    Args:
        input: An array.
        sigma: The standard deviation; a number, or one per axis. With `radius` it may be traced.
        order: That of the derivative to take; an int, or one per axis.
        output: Only None.
        mode: "reflect", "constant", "nearest", "mirror" or "wrap", as `scipy.ndimage` means them.
        cval: The border of mode "constant".
        truncate: The kernel's radius, in standard deviations.
        radius: The kernel's radius in cells, in place of `truncate`; an int, or one per axis.
        axes: The axes to filter; by default all.

    Returns:
        An array with the shape and dtype of `input`.
    """
    count = len(_read_axes(frozen("axes", axes), shape_of("input", input)))
    given: list[Any] = list(sigma) if isinstance(sigma, list | tuple) else [sigma]
    if len(given) == 1 and len(shape_of("sigma", given[0])) == 1:
        given = list(given[0] if compat.is_traced(given[0]) else np.asarray(given[0]).tolist())
    sigmas = one_per_axis("sigma", tuple(given), count, "Give one number, or one per axis.")
    radii = one_per_axis("radius", frozen("radius", radius), count, "Give one, or one per axis.")
    radii = tuple(
        _radius(width, known, truncate) for width, known in zip(sigmas, radii, strict=True)
    )
    return _gaussian(input, list(sigmas), cval, radii, order, mode, axes, output=output)


def _radius(sigma: Any, radius: Any, truncate: Any) -> int | None:
    """None for an axis that is skipped."""
    known, cut = concrete("sigma", sigma), concrete("truncate", truncate)
    if sigma is None or shape_of("sigma", sigma) or (known is not None and not 0 <= known < np.inf):
        raise BadValueError(f"sigma must hold finite numbers that are not negative, not {sigma}.")
    if known is not None and known <= NO_BLUR:
        return None
    if radius is not None:
        return per_axis("radius", radius, 1, 0)[0]
    if known is None:
        raise BadTypeError("sigma is traced, so it cannot set the kernel's size. Pass radius.")
    if cut is None or cut.ndim or not 0 <= cut < np.inf:
        raise BadValueError(
            f"truncate must be a known number that is not negative, not {truncate}."
        )
    check_size((reach := int(float(cut) * float(known) + 0.5),))
    return reach


@public_op("x", "sigmas", "cval", check=_check)
def _gaussian(
    x: Any,
    sigmas: Any,
    cval: Any,
    radii: Any,
    order: Any,
    mode: Any,
    axes: Any,
    output: None = None,
) -> Array:
    image = _Image(x := as_array("input", x), mode, cval, axes)
    orders = per_axis("order", order, len(image.axes), 0)
    with image.precise():
        for number, (axis, radius) in enumerate(zip(image.axes, radii, strict=True)):
            if radius is not None:
                sigma = sigmas[number].astype(jnp.finfo(image.dtype).dtype)
                x = image.rounded(image.along(x, axis, _bell(sigma, radius, orders[number])))
    return x


def _bell(sigma: Array, radius: int, order: int) -> Array:
    """A derivative of the Gaussian is the Gaussian times a Hermite polynomial."""
    sigma = jnp.maximum(sigma, NO_BLUR)
    z = jnp.arange(-radius, radius + 1).astype(sigma.dtype) / sigma
    bell = jnp.exp(-z * z / 2)
    previous, hermite = jnp.zeros_like(z), jnp.ones_like(z)
    for n in range(order):
        previous, hermite = hermite, z * hermite - n * previous
    return bell / bell.sum() * hermite / sigma**order


def _read_axes(axes: Any, shape: Ints) -> Ints:
    given = (
        tuple(range(len(shape))) if axes is None else axes if isinstance(axes, tuple) else (axes,)
    )
    if not all(is_int(axis) and -len(shape) <= axis < len(shape) for axis in given):
        raise BadValueError(f"axes={axes} must be axes of the input, whose shape is {shape}.")
    chosen = tuple(axis % len(shape) for axis in given)
    if not chosen or len(set(chosen)) < len(chosen):
        raise BadValueError(
            f"axes={axes} must name at least one axis of the input {shape}, and none twice."
        )
    return chosen


class _Image:
    """As in SciPy, integers are filtered in float64, and each pass is truncated to their dtype."""

    def __init__(self, x: Array, mode: Any, cval: Any, axes: Any, is_complex: bool = False) -> None:
        self.x = x.astype(numpy_result_type(x, np.dtype(np.complex64))) if is_complex else x
        self.axes, self.cval = _read_axes(axes, x.shape), cval
        names = one_per_axis("mode", mode, len(self.axes), "Give one mode, or one per axis.")
        modes = {
            axis: _MODES[read_name("mode", name, list(_MODES))]
            for axis, name in zip(self.axes, names, strict=True)
        }
        self.modes = tuple(modes.get(axis, "zeros") for axis in range(x.ndim))
        self.is_integer = not jnp.issubdtype(self.x.dtype, jnp.inexact)
        self.dtype = np.dtype(np.float64) if self.is_integer else accumulation_dtype(self.x.dtype)

    def precise(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.is_integer else contextlib.nullcontext()

    def correlated(self, x: Array, weights: Array, origins: Sequence[int]) -> Array:
        padding = [
            (n // 2 + shift, (n - 1) // 2 - shift)
            for n, shift in zip(weights.shape, origins, strict=True)
        ]
        if min(map(min, padding)) < 0:
            raise BadValueError(
                f"origin moves the centre outside the filter, whose shape is {weights.shape}."
            )
        if x.size == 0:
            return x.astype(self.dtype)
        modes = tuple(
            mode if n > 1 else "zeros" for mode, n in zip(self.modes, weights.shape, strict=True)
        )
        fill = read_fill("cval", self.cval, self.dtype)
        return slide(x.astype(self.dtype), weights.astype(self.dtype), padding, modes, fill)

    def along(self, x: Array, axis: int, weights: Array, origin: int = 0) -> Array:
        shape = with_item((1,) * x.ndim, axis, weights.size)
        return self.correlated(x, weights.reshape(shape), with_item((0,) * x.ndim, axis, origin))

    def rounded(self, y: Array) -> Array:
        return (y.astype(np.int64) if self.is_integer else y).astype(self.x.dtype)


def _correlate(
    x: Any, weights: Any, mode: Any, cval: Any, origin: Any, axes: Any, flips: bool
) -> Array:
    x, weights = as_array("input", x), as_array("weights", weights)
    image = _Image(x, mode, cval, axes, jnp.iscomplexobj(weights))
    if weights.ndim != len(image.axes) or weights.size == 0:
        raise BadValueError(
            f"weights has shape {weights.shape}, but it needs one axis, not empty, for each of the "
            f"{len(image.axes)} that are filtered."
        )
    shifts = per_axis("origin", origin, weights.ndim, -MAX_SIZE)
    # As in SciPy, the weights' axes are in ascending order, however `axes` lists them.
    owners = image.axes if len(image.axes) < x.ndim else range(x.ndim)
    origins = [dict(zip(owners, shifts, strict=True)).get(axis, 0) for axis in range(x.ndim)]
    weights = jnp.expand_dims(weights, [axis for axis in range(x.ndim) if axis not in image.axes])
    if flips:
        origins = [n % 2 - 1 - shift for n, shift in zip(weights.shape, origins, strict=True)]
    with image.precise():
        kernel = jnp.flip(weights) if flips else weights.conj()
        return image.rounded(image.correlated(image.x, kernel, origins))
