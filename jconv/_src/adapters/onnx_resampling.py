"""ONNX's Resize, GridSample and AffineGrid in jconv's terms."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from math import isclose, prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src.adapters.onnx_attributes import flag, integers, text
from jconv._src.arguments.entry import concrete, frozen, public_op, shape_of
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.windows import is_int
from jconv._src.core import interpolation
from jconv._src.core.interpolation import LINEAR, Kernel, Rows, cubic
from jconv._src.errors import BadTypeError, BadValueError, check_size, names_errors
from jconv._src.ops import warping
from jconv._src.ops.resampling import AxisRule, read_scales, resized, rounded

_TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
_ROUNDINGS = {
    "round_prefer_floor": lambda xp, places: xp.ceil(places - 0.5),
    "round_prefer_ceil": lambda xp, places: xp.floor(places + 0.5),
    "floor": lambda xp, places: xp.floor(places),
    "ceil": lambda xp, places: xp.ceil(places),
}


@names_errors
def resize(
    X: ArrayLike,
    roi: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    sizes: ArrayLike | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str | bytes = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str | bytes = "stretch",
    mode: str | bytes = "nearest",
    nearest_mode: str | bytes = "round_prefer_floor",
) -> Array:
    """Resize.

    >>> import jconv, numpy as np
    >>> jconv.onnx.resize(np.float32([0, 4]), None, [2], mode="linear").tolist()
    [0.0, 1.0, 3.0, 4.0]

    Args:
        X: An array of any rank.
        roi: For "tf_crop_and_resize": the start on each of `axes`, then each end, from 0 to 1.
        scales: One for each of `axes`.
        sizes: In place of `scales`.
        antialias: Whether the kernel widens as an axis shrinks.
        axes: Those that are resized; by default all.
        coordinate_transformation_mode: "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
            "align_corners", "asymmetric", "tf_crop_and_resize" or "tf_half_pixel_for_nn".
        cubic_coeff_a: The cubic kernel's slope at a distance of 1.
        exclude_outside: Whether taps outside `X` are dropped, and not moved to its edge.
        extrapolation_value: What "tf_crop_and_resize" gives outside `X`.
        keep_aspect_ratio_policy: For `sizes`: "stretch", "not_larger" or "not_smaller".
        mode: "nearest", "linear" or "cubic".
        nearest_mode: "round_prefer_floor", "round_prefer_ceil", "floor" or "ceil".

    Returns:
        An array of `X`'s rank and dtype.
    """
    roi, scales, sizes = (
        None if given is None or not prod(shape_of(name, given)) else given
        for name, given in [("roi", roi), ("scales", scales), ("sizes", sizes)]
    )
    transformation = text(
        "coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS
    )
    method = _Method(
        text("mode", mode, ("nearest", "linear", "cubic")),
        text("nearest_mode", nearest_mode, tuple(_ROUNDINGS)),
        transformation,
        _fractions("cubic_coeff_a", cubic_coeff_a)[0],
        flag("antialias", antialias),
        flag("exclude_outside", exclude_outside),
    )
    policy = text(
        "keep_aspect_ratio_policy",
        keep_aspect_ratio_policy,
        ("stretch", "not_larger", "not_smaller"),
    )
    crops = transformation == "tf_crop_and_resize"
    region = _fractions("roi", roi) if crops and roi is not None else None
    return _resize(
        X, extrapolation_value, axes, read_scales("scales", scales), sizes, region, policy, *method
    )


def _fractions(name: str, value: Any) -> tuple[Fraction, ...]:
    if (known := concrete(name, value)) is None:
        raise BadTypeError(f"{name} must be known when tracing.")
    if known.dtype.kind == "c" or not np.isfinite(known).all():
        raise BadValueError(f"{name}={value} must hold finite numbers.")
    return tuple(map(Fraction, known.ravel().tolist()))


class _Method(NamedTuple):
    mode: str
    rounding: str
    transformation: str
    slope: Fraction
    antialias: bool
    excludes_outside: bool


class _Axis(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    scale: float
    start: float
    end: float
    method: _Method

    def places(self, xp: Any) -> Any:
        results, last, many = xp.arange(self.count) * 1.0, self.size - 1, self.count > 1
        centres = (results + 0.5) / self.scale - 0.5
        match self.method.transformation:
            case "half_pixel_symmetric":
                return self.size / 2 * (1 - self.count / (self.scale * self.size)) + centres
            case "pytorch_half_pixel":
                return centres * many
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "asymmetric":
                return results / self.scale
            case "align_corners":
                return results * last / max(self.count - 1, 1)
            case "tf_crop_and_resize":
                steps, length = (results, self.count - 1) if many else (results + 1, 2)
                return steps * (self.end - self.start) * last / length + self.start * last
        return centres

    def rule(self) -> AxisRule:
        method = self.method
        if method.mode == "nearest":
            return AxisRule(self.count, 1, self._nearest)
        kernel = LINEAR if method.mode == "linear" else cubic(float(method.slope))
        widening = max(1, 1 / self.scale) if method.antialias else 1
        taps = interpolation.taps_per_result(kernel, widening)
        return AxisRule(self.count, taps, partial(self._around, kernel, widening))

    def _nearest(self, xp: Any) -> Rows:
        cells = _ROUNDINGS[self.method.rounding](xp, self.places(xp))
        return interpolation.nearest(xp, self.size, cells)

    def _around(self, kernel: Kernel, widening: float, xp: Any) -> Rows:
        places, repeats = xp.clip(self.places(xp), -1, self.size), not self.method.excludes_outside
        return interpolation.around(xp, self.size, places, kernel, widening, repeats)


@public_op("X", "fill")
def _resize(
    X: Any,
    fill: Any,
    axes: Any,
    scales: Any,
    sizes: Any,
    roi: Any,
    policy: str,
    mode: str,
    rounding: str,
    transformation: str,
    slope: Fraction,
    antialias: bool,
    excludes_outside: bool,
) -> Array:
    x, method = (
        as_array("X", X),
        _Method(mode, rounding, transformation, slope, antialias, excludes_outside),
    )
    chosen = _read_axes(axes, x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    counts, ratios = _read_size(lengths, scales, sizes, policy)
    if roi is not None and len(roi) != 2 * len(chosen):
        raise BadValueError(
            f"roi must hold a start for each of the {len(chosen)} axes, then an end."
        )
    bounds = [0] * len(chosen) + [1] * len(chosen) if roi is None else list(map(float, roi))
    shape = [dict(zip(chosen, counts, strict=True)).get(axis, n) for axis, n in enumerate(x.shape)]
    check_size(tuple(shape))
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    lines = zip(chosen, lengths, counts, ratios, bounds, bounds[len(chosen) :], strict=False)
    changed = {
        axis: _Axis(size, count, scale, start, end, method)
        for axis, size, count, scale, start, end in lines
        if not (size == count and isclose(scale, 1) and (start, end) == (0, 1))
    }
    y = resized("resize", x, {axis: line.rule() for axis, line in changed.items()})
    for axis, line in changed.items() if roi is not None else ():
        is_outside = (line.places(np) < 0) | (line.places(np) > line.size - 1)
        if is_outside.any():
            value = rounded(fill * 1.0, x.dtype)
            y = jnp.where(lax.broadcast_in_dim(is_outside, y.shape, [axis]), value, y)
    return y


def _read_axes(axes: Any, rank: int) -> list[int]:
    given = axes or tuple(range(rank))
    is_usable = isinstance(given, tuple) and all(
        is_int(axis) and -rank <= axis < rank for axis in given
    )
    if not is_usable or len({axis % rank for axis in given}) < len(given):
        raise BadValueError(f"axes={axes} must be a list of distinct axes of X, which has {rank}.")
    return [axis % rank for axis in given]


def _read_size(
    lengths: list[int], scales: Any, sizes: Any, policy: str
) -> tuple[list[int], list[float]]:
    if (scales is None) == (sizes is None) or len(scales or sizes) != len(lengths):
        raise BadValueError(
            f"give either scales or sizes, with one entry for each of {len(lengths)} axes."
        )
    if scales is not None:
        return [int(n * float(s)) for n, s in zip(lengths, scales, strict=True)], list(
            map(float, scales)
        )
    counts = list(integers("sizes", sizes, len(lengths), 0))
    if 0 in lengths and 0 not in counts:
        raise BadValueError(f"an empty axis of X cannot be resized to sizes={sizes}.")
    ratios = [count / n if n else 1 for count, n in zip(counts, lengths, strict=True)]
    if policy == "stretch":
        return counts, ratios
    ratio = (min if policy == "not_larger" else max)(ratios)
    return [int(ratio * n + 0.5) for n in lengths], [ratio] * len(lengths)


@names_errors
def grid_sample(
    X: ArrayLike,
    grid: ArrayLike,
    *,
    align_corners: int = 0,
    mode: str | bytes = "linear",
    padding_mode: str | bytes = "zeros",
) -> Array:
    """GridSample.

    >>> import jconv, numpy as np
    >>> jconv.onnx.grid_sample(np.float32([[[[2, 4]]]]), np.zeros((1, 1, 1, 2))).tolist()
    [[[[3.0]]]]

    Args:
        X: `(N, C, *spatial)`.
        grid: `(N, *out_spatial, rank)`, from -1 to 1, with the last axis first.
        align_corners: Whether -1 and 1 are the centres of the outer cells, and not their edges.
        mode: "linear", "nearest" or "cubic"; or as before opset 20, "bilinear" or "bicubic".
        padding_mode: "zeros", "border" or "reflection".

    Returns:
        `(N, C, *out_spatial)`.
    """
    kind = text("mode", mode, ("linear", "nearest", "cubic", "bilinear", "bicubic"))
    border = text("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return warping.grid_sample(X, grid, kind, border, flag("align_corners", align_corners))


@names_errors
def affine_grid(theta: ArrayLike, size: ArrayLike, *, align_corners: int = 0) -> Array:
    """AffineGrid.

    >>> import jconv, numpy as np
    >>> jconv.onnx.affine_grid(np.eye(2, 3)[None], [1, 1, 1, 2], align_corners=1).tolist()
    [[[[-1.0, 0.0], [1.0, 0.0]]]]

    Args:
        theta: `(N, 2, 3)` or `(N, 3, 4)`.
        size: `(N, C, *spatial)`.
        align_corners: As for `grid_sample`.

    Returns:
        `(N, *spatial, rank)`.
    """
    return warping.affine_grid(theta, frozen("size", size), flag("align_corners", align_corners))
