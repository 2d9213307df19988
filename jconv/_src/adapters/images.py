"""One pass of an `ndimage` filter: its borders, SciPy's integers, and the weights that it skips."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src import options
from jconv._src.adapters.filters import read_fill, slide
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.windows import is_int, one_per_axis, read_name
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import Ints, Pair, with_item
from jconv._src.errors import BadValueError
from jconv._src.primitives.repairs import repaired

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
_IN_NUMPY = {
    "symmetric": "symmetric",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
EPSILON = float(np.finfo(float).eps)  # SciPy skips a weight that is no larger.
SUM_ROUNDING = 1024 * EPSILON  # Of a float64 sum, as a share of its size.


class Float64(NamedTuple):
    """Passes `jax.jit` whole without `jax_enable_x64`, as two words for each value."""

    words: Any

    @classmethod
    def of(cls, values: np.ndarray) -> "Float64":
        return cls(np.ascontiguousarray(values[..., None], float).view(np.uint32))


def opened(name: str, value: Any) -> Array:
    if isinstance(value, Float64):
        return lax.bitcast_convert_type(value.words, np.float64)
    return as_array(name, value)


def read_axes(axes: Any, shape: Ints) -> Ints:
    given = (
        tuple(range(len(shape))) if axes is None else axes if isinstance(axes, tuple) else (axes,)
    )
    if not all(is_int(axis) and -len(shape) <= axis < len(shape) for axis in given):
        raise BadValueError(f"axes={axes} must be axes of the input, whose shape is {shape}.")
    chosen = tuple(axis % len(shape) for axis in given)
    if len(set(chosen)) < len(chosen):
        raise BadValueError(f"axes={axes} must name no axis of the input {shape} twice.")
    return chosen


def precise_for(x: Array) -> contextlib.AbstractContextManager[Any]:
    """As in SciPy, integers are filtered in float64."""
    return contextlib.nullcontext() if jnp.issubdtype(x.dtype, jnp.inexact) else jax.enable_x64()


class Image:
    """Each pass is rounded to the image's dtype. Use it inside `precise_for`."""

    def __init__(self, x: Array, mode: Any, cval: Any, axes: Any) -> None:
        self.axes = read_axes(axes, x.shape)
        names = one_per_axis("mode", mode, len(self.axes), "Give one mode, or one per axis.")
        self.modes = {
            axis: _MODES[read_name("mode", name, list(_MODES))]
            for axis, name in zip(self.axes, names, strict=True)
        }
        self.is_integer = not jnp.issubdtype(x.dtype, jnp.inexact)
        self.dtype = np.dtype(np.float64) if self.is_integer else accumulation_dtype(x.dtype)
        self.fill = None if cval is None else read_fill("cval", opened("cval", cval), self.dtype)

    def along(
        self,
        x: Array,
        axis: int,
        weights: Array,
        origin: int = 0,
        finish: Callable[[Array], Array] = lambda sums: sums,
    ) -> Array:
        weights = weights.reshape(with_item((1,) * x.ndim, axis, weights.size))
        return self.filtered(x, weights, with_item((0,) * x.ndim, axis, origin), finish=finish)

    def filtered(
        self,
        x: Array,
        weights: Array,
        origins: Sequence[int],
        skips_zeros: bool = False,
        finish: Callable[[Array], Array] = lambda sums: sums,
    ) -> Array:
        """`finish` scales the sums."""
        padding = [
            (n // 2 + shift, (n - 1) // 2 - shift)
            for n, shift in zip(weights.shape, origins, strict=True)
        ]
        if any(min(pair) < 0 for pair in padding):
            raise BadValueError(
                f"origin moves the centre outside the filter, whose shape is {weights.shape}."
            )
        if x.size == 0:
            return x
        modes = [self.modes[axis] if n > 1 else "zeros" for axis, n in enumerate(weights.shape)]
        correlate = partial(_correlate, padding, tuple(modes), options.current.value)
        data, taps = x.astype(self.dtype), weights.astype(self.dtype)
        if skips_zeros:
            taps = _without_tiny(taps)
        sums = finish(correlate(data, taps, self.fill))
        if not self.is_integer:
            if skips_zeros:
                fill = jnp.zeros((), self.dtype) if self.fill is None else self.fill
                sums = repaired(sums, partial(_skipping_zeros, correlate), data, taps, fill)
            return sums.astype(x.dtype)
        result = _truncated(sums, x.dtype)
        if x.dtype.itemsize <= 4 and not _has_coarse_floats(weights):
            return result  # Then the sum of a flat window is whole but for its own rounding.
        slack = 8 * EPSILON if weights.dtype.kind in "biu" else _rounding_of(weights.dtype)
        keeps_level = abs(finish(taps.sum()) - 1) <= slack * finish(abs(taps).sum())
        return jnp.where(keeps_level & self._is_flat(x, padding, modes), x, result)

    def _is_flat(self, x: Array, padding: Sequence[Pair], modes: Sequence[str]) -> Array:
        """Whether each window holds one value."""
        least = most = x.astype(np.float32 if x.dtype.itemsize < 4 else np.float64)
        for axis, (pair, mode) in enumerate(zip(padding, modes, strict=True)):
            pairs, window = with_item(((0, 0),) * x.ndim, axis, pair), sum(pair) + 1
            how: Any = {"mode": _IN_NUMPY[mode]} if mode != "zeros" else {}
            how = how or {"constant_values": 0 if self.fill is None else self.fill}
            shape = with_item((1,) * x.ndim, axis, window)
            least = lax.reduce_window(jnp.pad(least, pairs, **how), np.inf, lax.min, shape)
            most = lax.reduce_window(jnp.pad(most, pairs, **how), -np.inf, lax.max, shape)
        return least == most


def _has_coarse_floats(weights: Array) -> bool:
    return jnp.issubdtype(weights.dtype, jnp.floating) and weights.dtype != np.float64


def _rounding_of(dtype: np.dtype) -> float:
    """Of weights that were normalized, perhaps in float32, and then stored in this dtype."""
    return float(jnp.finfo(dtype).eps) + 8 * float(jnp.finfo(accumulation_dtype(dtype)).eps)


def _truncated(sums: Array, dtype: np.dtype) -> Array:
    """Towards 0, but a sum that is whole but for rounding does not fall."""
    nearest = jnp.round(sums)
    sums = jnp.where(abs(sums - nearest) <= SUM_ROUNDING * abs(nearest), nearest, sums)
    wrapped = sums.astype(np.int64).astype(dtype)
    return jnp.where(sums > 0, sums.astype(dtype), wrapped) if dtype == np.uint64 else wrapped


def _correlate(
    padding: Sequence[Pair],
    modes: tuple[str, ...],
    chosen: options.Options,
    x: Array,
    weights: Array,
    fill: Array | None,
) -> Array:
    if x.ndim == 0:
        return x * weights
    with options.current(chosen):  # A repair is traced later.
        return slide(x, weights, padding, modes, fill)


@jax.custom_jvp
def _without_tiny(weights: Array) -> Array:
    return jnp.where(abs(weights) <= EPSILON, 0, weights)


_without_tiny.defjvps(lambda tangent, *_: tangent)


def _skipping_zeros(
    correlate: Callable[..., Array], x: Array, weights: Array, fill: Array
) -> Array:
    """Sums the finite cells, and counts the others that have a weight."""
    if jnp.iscomplexobj(x):
        (rr, ri), (ir, ii) = (
            [
                _skipping_zeros(correlate, part(x), w, part(fill))
                for w in (weights.real, weights.imag)
            ]
            for part in (jnp.real, jnp.imag)
        )
        return lax.complex(rr - ii, ri + ir)

    def total(of_cell: Callable[[Array], Array], factors: Array) -> Array:
        return correlate(of_cell(x).astype(x.dtype), factors, of_cell(fill).astype(x.dtype))

    signs = jnp.sign(weights)
    finite = total(lambda cell: jnp.where(jnp.isfinite(cell), cell, 0), weights)
    others = total(lambda cell: ~jnp.isfinite(cell), abs(signs))
    infinities = total(lambda cell: jnp.where(jnp.isinf(cell), jnp.sign(cell), 0), signs)
    agreed = jnp.where(abs(infinities) == others, infinities * np.inf, np.nan)
    return jnp.where(others == 0, finite, agreed)
