"""The linear filters of `scipy.ndimage` in jconv's terms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src import compat
from jconv._src.adapters.filters import drop_zero, numpy_result_type
from jconv._src.adapters.images import EPSILON, Float64, Image, opened, precise_for, read_axes
from jconv._src.arguments.entry import concrete, frozen, public_op, shape_of
from jconv._src.arguments.narrowing import check_bound, is_narrowed
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.windows import Int, PerAxis, one_per_axis, per_axis
from jconv._src.errors import MAX_SIZE, BadTypeError, BadValueError, check_size, names_errors
from jconv._src.ops.quant.arithmetic import divide

NO_BLUR = 1e-15  # SciPy skips an axis with a smaller sigma.


def _check(given: dict[str, Any], gain: float = 1) -> None:
    """`gain` is the most by which the filter multiplies a magnitude."""
    if given.pop("output", None) is not None:
        raise BadValueError(
            "output is not supported. Use the result, or convert the input's dtype."
        )
    drop_zero("cval", given)
    x = given.get("input")
    if x is None or jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return
    if not compat.is_traced(x) and is_narrowed((x := np.asarray(x)).dtype):
        fill = concrete("cval", given.get("cval"))
        cells = (
            [x] if fill is None or "constant" not in str(given.get("mode")).lower() else [x, fill]
        )
        check_bound(gain * max(np.abs(a.astype(complex)).max(initial=0) for a in cells), x.dtype)
    if not np.iscomplexobj(given.get("weights", 0)):  # They would make the image complex.
        for name in {"weights", "cval", "sigmas"} & set(given):
            given[name] = _kept_wide(given[name])


def _kept_wide(value: Any) -> Any:
    """A weight's rounding to float32 would show in truncated sums."""
    is_wide = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype == "f8")
    return Float64.of(np.asarray(value)) if is_wide else value


def _check_weights(given: dict[str, Any]) -> None:
    known = concrete("weights", given["weights"])
    if known is None:
        _check(given)
        return
    magnitudes = np.abs(known.astype(complex))
    parts = [known.real, known.imag] if np.iscomplexobj(known) else [magnitudes]
    given["skips_zeros"] = any(bool((np.abs(part) <= EPSILON).any()) for part in parts)
    _check(given, magnitudes.sum())


def _check_box(given: dict[str, Any]) -> None:
    """As in SciPy, a size may be a float, which is truncated."""
    size = concrete("size", given.get("size"))
    if size is not None and size.dtype.kind == "f" and (np.abs(size) < MAX_SIZE).all():
        given["size"] = size.astype(np.int64)
    _check(given)


def _check_bell(given: dict[str, Any]) -> None:
    """The magnitudes of a derivative's weights add up to about (order / sigma) ** order at most."""
    gain, sigmas = 1.0, given["sigmas"]
    orders = per_axis("order", frozen("order", given["order"]), len(sigmas), 0)
    for sigma, order in zip(sigmas, orders, strict=True):
        if order and (known := concrete("sigma", sigma)) is not None and known > NO_BLUR:
            with np.errstate(over="ignore"):
                gain *= (order / np.float64(known)) ** order
    _check(given, gain)


@names_errors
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
    return _correlate(input, weights, mode, cval, origin, axes, False, output=output)


@names_errors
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
    return _correlate(input, weights, mode, cval, origin, axes, True, output=output)


@public_op("input", "cval", check=_check_box)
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
    x = as_array("input", input)
    with precise_for(x):
        image = Image(x, mode, cval, axes)
        lines = zip(
            image.axes,
            per_axis("size", size, len(image.axes), 0),
            per_axis("origin", origin, len(image.axes), -MAX_SIZE),
            strict=True,
        )
        for axis, length, shift in (line for line in lines if line[1] > 1):
            mean = partial(divide, denominator=jnp.asarray(length, image.dtype))
            x = image.along(x, axis, jnp.ones(length), shift, mean)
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
    count = len(read_axes(frozen("axes", axes), shape_of("input", input)))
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


@public_op("input", "sigmas", "cval", check=_check_bell)
def _gaussian(
    input: Any,
    sigmas: Any,
    cval: Any,
    radii: Any,
    order: Any,
    mode: Any,
    axes: Any,
    output: None = None,
) -> Array:
    x = as_array("input", input)
    with precise_for(x):
        image = Image(x, mode, cval, axes)
        orders = per_axis("order", order, len(image.axes), 0)
        for number, (axis, radius) in enumerate(zip(image.axes, radii, strict=True)):
            if radius is not None:
                sigma = opened("sigma", sigmas)[number].astype(jnp.finfo(image.dtype).dtype)
                x = image.along(x, axis, _bell(sigma, radius, orders[number]))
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


@public_op("input", "weights", "cval", check=_check_weights)
def _correlate(
    input: Any,
    weights: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    flips: bool,
    output: None = None,
    skips_zeros: bool = True,
) -> Array:
    x = as_array("input", input)
    is_complex = isinstance(weights, Array) and jnp.iscomplexobj(weights)
    x = x.astype(numpy_result_type(x, np.dtype(np.complex64))) if is_complex else x
    with precise_for(x):
        image, weights = Image(x, mode, cval, axes), opened("weights", weights)
        if weights.ndim != len(image.axes) or weights.size == 0:
            raise BadValueError(
                f"weights has shape {weights.shape}, but it needs one axis, not empty, for each "
                f"of the {len(image.axes)} that are filtered."
            )
        shifts = per_axis("origin", origin, weights.ndim, -MAX_SIZE)
        # As in SciPy, the weights' axes are in ascending order, however `axes` lists them.
        owners = image.axes if len(image.axes) < x.ndim else range(x.ndim)
        origins = [dict(zip(owners, shifts, strict=True)).get(axis, 0) for axis in range(x.ndim)]
        weights = jnp.expand_dims(weights, [a for a in range(x.ndim) if a not in image.axes])
        if flips:
            origins = [n % 2 - 1 - shift for n, shift in zip(weights.shape, origins, strict=True)]
        kernel = jnp.flip(weights) if flips else weights.conj()
        return image.filtered(x, kernel, origins, skips_zeros)
