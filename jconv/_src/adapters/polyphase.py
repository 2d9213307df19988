"""The polyphase filters of `scipy.signal` in jconv's terms."""

from collections.abc import Callable
from functools import lru_cache
from math import gcd, prod
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jconv._src import options
from jconv._src.adapters.filters import numpy_result_type, refuse_unless
from jconv._src.arguments.entry import as_operand, frozen, public_op
from jconv._src.arguments.operands import as_array
from jconv._src.arguments.qarray import read_axis
from jconv._src.arguments.windows import Int, per_axis, read_name
from jconv._src.backends.xla.arrays import for_each_block, slice_at, zero_pad
from jconv._src.core.geometry import Geometry, ceil_div, covered_size
from jconv._src.core.resampling import Taps
from jconv._src.errors import BadValueError, check_size, names_errors
from jconv._src.ops.conv import conv
from jconv._src.ops.patches import unfold
from jconv._src.primitives.sampling import resampled

_WINDOWS: dict[str, Callable[..., np.ndarray]] = {
    "kaiser": np.kaiser,
    "hann": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "bartlett": np.bartlett,
    "boxcar": np.ones,
}
_ZEROS_ONLY = "It pads with zeros only; for another border, pad the signal first."
TAPS_AT_ONCE = 16


@names_errors
def upfirdn(
    h: ArrayLike,
    x: ArrayLike,
    up: Int = 1,
    down: Int = 1,
    axis: Int = -1,
    mode: str = "constant",
    cval: float = 0,
) -> Array:
    """`scipy.signal.upfirdn`: upsample by inserting zeros, filter, and downsample.

    >>> import jconv
    >>> jconv.signal.upfirdn([1, 1], [1, 2, 3], up=2).tolist()
    [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]

    Args:
        h: The filter's taps.
        x: The signal.
        up: The factor of upsampling.
        down: The factor of downsampling.
        axis: The axis of time.
        mode: Only "constant".
        cval: Only 0.

    Returns:
        An array of floats or complex numbers.
    """
    refuse_unless("mode", mode.lower() if isinstance(mode, str) else mode, "constant", _ZEROS_ONLY)
    refuse_unless("cval", cval, 0, _ZEROS_ONLY)
    return _upfirdn(x, h, _factor("up", up), _factor("down", down), axis, centred=False)


@names_errors
def resample_poly(
    x: ArrayLike,
    up: Int,
    down: Int,
    axis: Int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
) -> Array:
    """`scipy.signal.resample_poly`: change the sample rate by `up / down`.

    >>> import jconv, numpy as np
    >>> jconv.signal.resample_poly(np.ones(441), 160, 441).shape
    (160,)

    Args:
        x: The signal.
        up: The factor of upsampling.
        down: The factor of downsampling.
        axis: The axis of time.
        window: The filter's taps as an array or a list; or the window to design it with:
            `("kaiser", beta)`, "hann", "hamming", "blackman", "bartlett" or "boxcar".
        padtype: Only "constant".
        cval: Only None or 0.

    Returns:
        An array with `ceil(n * up / down)` samples.
    """
    refuse_unless(
        "padtype", padtype.lower() if isinstance(padtype, str) else padtype, "constant", _ZEROS_ONLY
    )
    refuse_unless("cval", 0 if cval is None else cval, 0, _ZEROS_ONLY)
    up, down = _factor("up", up), _factor("down", down)
    up, down = up // gcd(up, down), down // gcd(up, down)
    if up == down == 1:
        return as_array("x", jax.tree.map(jnp.asarray, as_operand("x", x)))
    if isinstance(window, tuple | str | Real):
        design = window if isinstance(window, tuple) else (window,)
        return _upfirdn(x, None, up, down, axis, True, _low_pass(max(up, down), design))
    return _upfirdn(x, window, up, down, axis, centred=True)


def _factor(name: str, value: Any) -> int:
    is_whole = isinstance(value, float | np.floating) and value.is_integer()  # As rates often are.
    return per_axis(name, frozen(name, int(value) if is_whole else value), 1)[0]


@lru_cache(16)
def _low_pass(rate: int, window: tuple[Any, ...]) -> bytes:
    """A windowed sinc with ten zero crossings on each side, and a gain of 1, in float64."""
    name, *parameters = window if window and isinstance(window[0], str) else ("kaiser", *window)
    name = read_name("window", name, list(_WINDOWS))
    is_usable = all(isinstance(beta, Real) and abs(float(beta)) < 700 for beta in parameters)
    if len(parameters) != (name == "kaiser") or not is_usable:
        raise BadValueError(
            f"window={window}: 'kaiser' takes a number below 700, and the others none."
        )
    check_size((20 * rate,))
    taps = np.sinc(np.arange(-10 * rate, 10 * rate + 1) / rate) * _WINDOWS[name](
        20 * rate + 1, *parameters
    )
    return (taps / taps.sum()).tobytes()


@public_op("x", "h")
def _upfirdn(
    x: Any, h: Any, up: int, down: int, axis: Any, centred: bool, designed: bytes = b""
) -> Array:
    """A `designed` filter stands in for `h`. It is known when tracing, and so can be a table."""
    x, h = as_array("x", x), np.frombuffer(designed) if designed else as_array("the filter", h)
    axis = read_axis(axis, x.shape)
    if h.ndim != 1 or h.size == 0 or axis is None:
        raise BadValueError(
            f"the filter {h.shape} must have one axis that is not empty, and axis must name one "
            f"of x {x.shape}."
        )
    dtype = numpy_result_type(
        x, np.dtype(np.float32), *[h] * (not designed or x.dtype.kind in "biu")
    )
    x, h = jnp.moveaxis(x, axis, -1).astype(dtype), h if designed else h.astype(dtype)
    *batch, length = x.shape
    if centred:
        h, delay, count = h * up, (len(h) - 1) // 2, ceil_div(length * up, down)
    else:
        delay, count = 0, max(0, ((length - 1) * up + len(h) - 1) // down + 1)
    check_size((*batch, count))
    if x.size == 0:
        return jnp.moveaxis(jnp.zeros((*batch, count), dtype), -1, axis)
    y = _polyphase(x.reshape(prod(batch), length), h, up, down, delay, count)
    return jnp.moveaxis(y.reshape(*batch, count), -1, axis)


def _polyphase(x: Array, h: Any, up: int, down: int, delay: int, count: int) -> Array:
    """y[j] = the sum over i of x[i] * h[j * down + delay - i * up].

    Every `phases` results the same taps return, `stride` samples later.
    """
    phases, stride = min(up // gcd(up, down), count), down // gcd(up, down)
    taps, rounds = ceil_div(len(h), up), ceil_div(count, phases)
    stride = stride if rounds > 1 else 1
    lasts, residues = np.divmod(np.arange(phases) * down + delay, up)
    numbers = np.minimum(residues[:, None] + up * np.arange(taps)[None, ::-1], len(h))
    xp: Any = np if isinstance(h, np.ndarray) else jnp
    weights = xp.append(h, xp.zeros(1, h.dtype))[numbers]
    # Phase p reads `taps` samples of the padded signal from `starts[p]` on, in round 0.
    before, starts = taps - 1 - int(lasts[0]), lasts - lasts[0]
    span = int(starts[-1]) + taps
    g = Geometry(x.shape[1:], (rounds,), (span,), (stride,), (1,), ((before, 0),))
    has_few_phases = phases * stride <= 2 * span  # A shifted copy for each is then the smaller.
    if xp is np and not has_few_phases:
        table = Taps.of(span, starts[:, None] + np.arange(taps), weights)
        frames = unfold(
            x[..., None], (span,), 1, g.padding_to(g.covered), stride, channels_last=True
        )
        y = resampled("upfirdn", frames, {2: table}, x.dtype, options.current.value)
        return lax.collapse(y, 1)[:, :count]
    x, weights = zero_pad(x, 1, g.padding_to(g.covered)), jnp.asarray(weights, x.dtype)
    if has_few_phases:
        length = covered_size(rounds, taps, stride)
        copies = jax.vmap(lambda start: slice_at(x, start, length, 1), out_axes=1)(starts)
        y = conv(copies, weights[:, None], stride=stride, groups=phases, precision="highest")
    else:
        rows = unfold(x[:, None], (span,), stride=stride)

        def add_taps(first: Any, number: int, y: Array) -> Array:
            for n in range(number):
                cells = jnp.take(rows, jnp.asarray(starts) + first + n, 1, mode="clip")
                y += cells * slice_at(weights, first + n, 1, 1)[None]
            return y

        y = for_each_block(
            taps, TAPS_AT_ONCE, add_taps, jnp.zeros((len(x), phases, rounds), x.dtype)
        )
    return lax.collapse(y.swapaxes(1, 2), 1)[:, :count]
