"""interpolate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.arguments.entry import concrete, public_op
from jconv._src.arguments.operands import read_image
from jconv._src.arguments.windows import PerAxis, one_per_axis, per_axis, read_flag, read_name
from jconv._src.backends.xla.resampling import weighted
from jconv._src.compat import is_symbolic, surely
from jconv._src.compat.primitives import wide_enough
from jconv._src.core import interpolation
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints
from jconv._src.core.interpolation import LANCZOS, LINEAR, Kernel, Rows, cubic
from jconv._src.core.resampling import Taps
from jconv._src.errors import BadTypeError, BadValueError, check_size, names_errors
from jconv._src.ops.pooling import adaptive_avg_pool
from jconv._src.primitives.sampling import resampled

_RANKS = {"bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = ("nearest", "nearest-exact", "area", "linear", "cubic", "lanczos", *_RANKS)
MAX_TABLE = 1 << 23  # Of taps on one axis. More are computed on the device, as the op runs.
SMALL_IMAGE = 128  # Up to this height plus width, PyTorch's nearest mode rounds 2.03 to 2.
MAX_LENGTH = 2**31 - 1


class AxisRule(NamedTuple):
    """How one axis is resampled."""

    count: int  # type: ignore[assignment]  # Of results.
    taps: int  # For each.
    rows: Callable[[Any], Rows]  # Of NumPy or jax.numpy.


@names_errors
def interpolate(
    x: ArrayLike,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """Resize the spatial axes, as PyTorch's `interpolate` does.

    >>> import jconv, numpy as np
    >>> jconv.interpolate(np.float32([[[0, 4]]]), scale_factor=2, mode="linear").tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]

    Args:
        x: `(N, C, *spatial)`, of any real dtype. Integers are rounded to nearest, and clipped.
        size: The result's spatial size; an int, or one per axis.
        scale_factor: In place of `size`; a number, or one per axis. The size is rounded down.
        mode: "nearest", "nearest-exact", "area", "linear", "cubic" or "lanczos", at any rank; or
            "bilinear", "trilinear" or "bicubic". "lanczos" needs `antialias`.
        align_corners: Whether the centres of the first and last cells stay in place, and not their
            outer edges. Only for the linear and cubic modes.
        recompute_scale_factor: Whether cells are placed by the ratio of the sizes, and not by
            `scale_factor`.
        antialias: Whether the kernel widens as an axis shrinks, as in Pillow.
        channels_last: Whether `x` and the result are `(N, *spatial, C)`.

    Returns:
        `(N, C, *size)`, in `x`'s dtype.
    """
    flags = align_corners, recompute_scale_factor, antialias, channels_last
    return _interpolate(x, size, read_scales("scale_factor", scale_factor), mode, *flags)


def read_scales(name: str, value: Any) -> tuple[Fraction, ...] | None:
    """As fractions, which a static argument may be."""
    if value is None:
        return None
    if (known := concrete(name, value)) is None:
        raise BadTypeError(f"{name} is traced, but it sets a shape. Make it a static argument.")
    numbers = known.ravel().tolist()
    if (
        known.ndim > 1
        or known.dtype.kind in "bc"
        or not all(isfinite(n) and n > 0 for n in numbers)
    ):
        raise BadValueError(f"{name}={value} must be one finite number above 0, or one per axis.")
    return tuple(map(Fraction, numbers))


@public_op("x")
def _interpolate(
    x: Any,
    size: Any,
    scale_factor: Any,
    mode: Any,
    align_corners: Any,
    recompute_scale_factor: Any,
    antialias: Any,
    channels_last: Any,
) -> Array:
    x, lengths = read_image(x, channels_last)
    antialias, first = read_flag("antialias", antialias), 1 if channels_last else 2
    mode, aligns = _read_mode(mode, len(lengths), align_corners, antialias)
    counts, scales = _read_size(lengths, size, scale_factor, recompute_scale_factor)
    check_size((*x.shape[:first], *counts, *x.shape[first + len(counts) :]))
    if mode == "area":
        with in_floats(x.dtype) as dtype:
            means = adaptive_avg_pool(x.astype(dtype), counts, channels_last=channels_last)
            return rounded(means, x.dtype)
    is_wide = x.dtype in (np.float64, np.complex128) or (x.dtype == np.uint8 and "near" not in mode)
    real = np.float64 if is_wide else np.float32
    if mode == "nearest" and len(counts) == 2 and surely(lambda: sum(counts) <= SMALL_IMAGE):
        axes = zip(lengths, counts, scales, strict=True)
        scales = [None if count in (n, 2 * n) else scale for n, count, scale in axes]
    rules = {}
    for axis, (length, count, scale) in enumerate(zip(lengths, counts, scales, strict=True), first):
        placement = _Placement(length, count, scale, aligns, real)
        if rule := placement.rule(mode, antialias):
            rules[axis] = rule
    if x.dtype == np.uint8 and mode in ("cubic", "lanczos"):
        # As in PyTorch and Pillow, each pass is clipped, and the last axis comes first.
        for axis in reversed(rules):
            x = resized(
                "interpolate",
                x,
                {axis: rules[axis]._replace(rows=partial(_in_16_bits, rules[axis]))},
            )
        return x
    return resized("interpolate", x, rules)


def _in_16_bits(rule: AxisRule, xp: Any) -> Rows:
    """PyTorch's weights for bytes. With others, two passes could end two levels from its result."""
    cells, weights = rule.rows(xp)
    scale = 2 ** xp.minimum(14 - xp.floor(xp.log2(weights.max() * (1 + 2**-16))), 22)
    return Rows(cells, xp.round(weights * scale) / scale)


def _read_mode(mode: Any, rank: int, align_corners: Any, antialias: bool) -> tuple[str, bool]:
    name = read_name("mode", mode, _MODES)
    kind = name.removeprefix("bi").removeprefix("tri")
    if _RANKS.get(name, rank) != rank:
        raise BadValueError(
            f"mode={mode!r} is for {_RANKS[name]} spatial axes, but x has {rank} after its batch "
            f"and channel axes. {kind!r} serves at any rank."
        )
    aligns = align_corners is not None and read_flag("align_corners", align_corners)
    if kind in ("nearest", "nearest-exact", "area") and (antialias or align_corners is not None):
        raise BadValueError(f"mode={mode!r} takes neither align_corners nor antialias. Omit them.")
    if kind == "lanczos" and (aligns or not antialias):
        raise BadValueError("mode='lanczos' needs antialias=True, and no align_corners.")
    return kind, aligns


def _read_size(
    lengths: Ints, size: Any, factors: Any, recomputes: Any
) -> tuple[Ints, Sequence[Any]]:
    """The result's size, and each axis's scale if it is not the ratio of the sizes."""
    rank, recomputes = (
        len(lengths),
        recomputes is not None and read_flag("recompute_scale_factor", recomputes),
    )
    if (size is None) == (factors is None) or (recomputes and factors is None):
        raise BadValueError("give either size, or scale_factor with any recompute_scale_factor.")
    if factors is None:
        return per_axis("size", size, rank), (None,) * rank
    scales = one_per_axis(
        "scale_factor", tuple(map(float, factors)), rank, "Give one, or one per axis."
    )
    counts = []
    for length, scale in zip(lengths, scales, strict=True):
        if is_symbolic(length):
            counts.append(length * Fraction(scale).numerator // Fraction(scale).denominator)
        elif 1 <= length * scale <= MAX_LENGTH:
            counts.append(int(length * scale))
        else:
            raise BadValueError(
                f"scale_factor={scale} would make an axis of {length} cells {length * scale:.3g} "
                "long, but it must have 1 to 2**31 - 1."
            )
    return tuple(counts), (None,) * rank if recomputes else scales


class _Placement(NamedTuple):
    """PyTorch's, with its rounding: it computes in `real`."""

    size: int
    count: int  # type: ignore[assignment]
    scale: float | None
    aligns: bool
    real: Any

    def _step(self, xp: Any) -> Any:
        """The cells from one result to the next."""
        size, count = (xp.asarray(n).astype(self.real) for n in (self.size, self.count))
        if self.aligns:
            return (size - 1) / xp.maximum(count - 1, 1) * (count > 1)
        return size / count if self.scale is None else xp.asarray(1 / self.scale, self.real)

    def _places(self, xp: Any, shift: float, back: float) -> Any:
        wide = float if xp is np else self.real
        steps = xp.arange(self.count).astype(wide) + shift
        return (steps * self._step(xp).astype(wide) - back).astype(self.real).astype(wide)

    def rule(self, mode: str, antialias: bool) -> AxisRule | None:
        """None if the axis stays as it is."""
        is_scaled = self.scale not in (None, 1) and not self.aligns
        keeps_cells = not is_scaled or mode == "linear" or antialias
        if keeps_cells and surely(lambda: self.size == self.count):
            return None
        if mode.startswith("nearest"):
            return AxisRule(self.count, 1, partial(self._nearest, 0.5 * (mode != "nearest")))
        kernel = {"linear": LINEAR, "cubic": cubic(-0.5 if antialias else -0.75)}.get(mode, LANCZOS)
        if not antialias:
            return AxisRule(self.count, 2 * kernel.radius, partial(self._between, kernel))
        if is_symbolic(self.size, self.count) and (self.scale is None or self.aligns):
            raise BadValueError("antialias needs a scale_factor where a size is symbolic.")
        widening = max(1.0, 1 / self.scale if is_symbolic(self.size) else float(self._step(np)))  # type: ignore[operator]
        taps = interpolation.taps_per_result(kernel, widening)
        return AxisRule(self.count, taps, partial(self._widened, kernel, widening))

    def _nearest(self, shift: float, xp: Any) -> Rows:
        return interpolation.nearest(xp, self.size, xp.floor(self._places(xp, shift, 0)))

    def _between(self, kernel: Kernel, xp: Any) -> Rows:
        shift = 0 if self.aligns else 0.5
        return interpolation.around(xp, self.size, self._places(xp, shift, shift), kernel)

    def _widened(self, kernel: Kernel, widening: float, xp: Any) -> Rows:
        places = self._places(xp, 0.5, 0) - 0.5
        return interpolation.around(xp, self.size, places, kernel, widening, repeats_edges=False)


@contextmanager
def in_floats(dtype: np.dtype) -> Iterator[np.dtype]:
    """Gives the dtype in which such values are interpolated, which may need 64 bits."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    with wide_enough(jax.ShapeDtypeStruct((), dtype)):
        yield dtype


def rounded(y: Array, dtype: np.dtype) -> Array:
    """To nearest, and for integers clipped."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return y.astype(dtype)
    return y >= 0.5 if dtype.kind == "b" else jnp.floor(y + 0.5).astype(dtype)  # That saturates.


def resized(name: str, x: Array, rules: Mapping[int, AxisRule]) -> Array:
    if any(surely(lambda: rule.count > MAX_LENGTH) for rule in rules.values()):  # noqa: B023
        raise BadValueError(
            "an axis of the result would have over 2**31 - 1 cells. Check the size."
        )
    only_copies = all(rule.taps == 1 for rule in rules.values())
    with nullcontext(x.dtype) if only_copies else in_floats(x.dtype) as dtype:
        y, tables = x if x.dtype.itemsize == 1 and x.dtype != bool else x.astype(dtype), {}
        for axis, rule in rules.items():
            if is_symbolic(rule.count, x.shape[axis]) or rule.count * rule.taps > MAX_TABLE:
                cells, weights = rule.rows(jnp)
                y = y if only_copies else y.astype(accumulation_dtype(dtype))
                y = weighted(y, axis, cells, None if only_copies else weights)
            else:
                tables[axis] = Taps.of(x.shape[axis], *rule.rows(np))
        y = resampled(name, y, tables, dtype, options.current.value)
        return y if only_copies else rounded(y, x.dtype)
