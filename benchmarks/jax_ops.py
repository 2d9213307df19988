"""Each workload as a JAX function: with jconv, and as a user would write it with `jax.lax`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jconv
from benchmarks.workloads import OUT_ZERO, X_SCALE, X_ZERO, Workload


@dataclass(frozen=True)
class Form:
    """A function, and how the workload's data and weight are arranged for it beforehand."""

    function: Callable[..., Array]
    data: Callable[[np.ndarray], np.ndarray]
    weight: Callable[[np.ndarray], np.ndarray]

    def arrange(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [self.data(arrays[0]), *map(self.weight, arrays[1:])]


def _data_layout(row: Workload, last: bool) -> Callable[[np.ndarray], np.ndarray]:
    axis = 2 if row.op == "causal_conv1d_update" else 1
    return lambda array: np.moveaxis(array, axis, -1) if last else array


def _taps_first(w: np.ndarray) -> np.ndarray:
    return np.moveaxis(w, (0, 1), (-1, -2))


def _decode(step: Callable[..., Any], row: Workload, last: bool, samples: Array, w: Array) -> Array:
    batch, channels, history = *row.x[:2], row.kernel[0] - 1
    state = jnp.zeros((batch, history, channels) if last else (batch, channels, history), w.dtype)
    return lax.scan(lambda state, x: step(x, state, w)[::-1], state, samples)[1]


def with_jconv(row: Workload, last: bool, **extra: Any) -> Form:
    """Channels-last data comes with Flax's weight layout."""
    options = {**row.options, "channels_last": last, **extra}
    transposed = "transpose" in row.op
    if last and row.weight is not None:
        options["weight_layout"] = "KIO"

    def quantized(x: Array, w: Array) -> Array:
        weight_scale, out_scale = row.scales()
        weight = jconv.quant.QArray(w, weight_scale, axis=-1 if last else 0)
        data = jconv.quant.QArray(x, X_SCALE, X_ZERO)
        return jconv.quant.conv(
            data, weight, out_scale=out_scale, out_zero_point=OUT_ZERO, **options
        ).values

    def arrange_weight(w: np.ndarray) -> np.ndarray:
        is_moved = last and row.weight is not None  # A grid is no weight.
        return _taps_first(w.swapaxes(0, 1) if transposed else w) if is_moved else w

    function: Callable[..., Array] = quantized
    if row.op == "fold":
        function = partial(jconv.fold, output_size=row.x[2:], **options)
    elif row.op == "causal_conv1d_update":
        function = partial(_decode, partial(jconv.causal_conv1d_update, **options), row, last)
    elif row.op != "quant.conv":
        function = partial(getattr(jconv, row.op), **options)
    return Form(function, _data_layout(row, last), arrange_weight)


def with_lax(row: Workload, last: bool) -> Form:
    """The weight comes flipped and regrouped as lax wants it, so that takes none of its time."""
    if row.group == "resampling":
        resample = partial(_resize if row.op == "interpolate" else _map_coordinates, row, last)
        return Form(resample, _data_layout(row, last), np.asarray)
    transposed = "transpose" in row.op
    taps_first = last or row.op == "quant.conv"

    def arrange_weight(w: np.ndarray) -> np.ndarray:
        if transposed:
            w = w.reshape(row.groups, -1, *w.shape[1:]).swapaxes(1, 2)
            w = np.flip(w.reshape(-1, *w.shape[2:]), tuple(range(2, 2 + row.rank)))
        return _taps_first(w) if taps_first else w

    plain = _PlainLax(row, last, taps_first)
    return Form(getattr(plain, row.op.replace(".", "_")), _data_layout(row, last), arrange_weight)


def _resize(row: Workload, last: bool, x: Array) -> Array:
    options, axes = row.options, range(2 - last, 2 - last + row.rank)
    size, method = np.array(options["size"]), options["mode"]
    shape = (len(x), *size, x.shape[-1]) if last else (*x.shape[:2], *size)
    if not options.get("align_corners"):
        return jax.image.resize(x, shape, method, options.get("antialias", False))
    scale = (size - 1) / (np.array(row.x[2:]) - 1)
    return jax.image.scale_and_translate(
        x, shape, tuple(axes), scale, (1 - scale) / 2, method, False
    )


def _map_coordinates(row: Workload, last: bool, x: Array, grid: Array) -> Array:
    def of_example(image: Array, points: Array) -> Array:
        places = [((points[..., -1 - axis] + 1) * n - 1) / 2 for axis, n in enumerate(row.x[2:])]
        read = partial(jax.scipy.ndimage.map_coordinates, coordinates=places, order=1)
        return jax.vmap(read, -last, -last)(image)

    return jax.vmap(of_example)(x, grid)


class _PlainLax:
    def __init__(self, row: Workload, last: bool, taps_first: bool) -> None:
        self.row, self.last = row, last
        space = "DHW"[-row.rank :]
        data = f"N{space}C" if last else f"NC{space}"
        self.numbers = (data, f"{space}IO" if taps_first else f"OI{space}", data)
        self.padding = [(amount, amount) for amount in row.per_axis("padding")]
        self.reach = [
            d * (k - 1) for d, k in zip(row.per_axis("dilation"), row.kernel, strict=True)
        ]

    def conv(self, x: Array, w: Array, **overrides: Any) -> Array:
        options = {"window_strides": self.row.per_axis("stride"), "padding": self.padding}
        return lax.conv_general_dilated(
            x,
            w,
            rhs_dilation=self.row.per_axis("dilation"),
            dimension_numbers=self.numbers,
            feature_group_count=self.row.groups,
            **{**options, **overrides},
        )

    def conv_transpose(self, x: Array, w: Array, causal: bool = False) -> Array:
        stride, cut = self.row.per_axis("stride"), self.row.options.get("padding", 0)
        extra = self.row.options.get("output_padding", 0)
        padding = [(n - cut, stride[0] - 1 if causal else n - cut + extra) for n in self.reach]
        return self.conv(
            x, w, window_strides=[1] * len(stride), padding=padding, lhs_dilation=stride
        )

    def causal_conv1d(self, x: Array, w: Array) -> Array:
        return self.conv(x, w, padding=[(self.reach[0], 0)])

    def causal_conv_transpose1d(self, x: Array, w: Array) -> Array:
        return self.conv_transpose(x, w, causal=True)

    def causal_conv1d_update(self, samples: Array, w: Array) -> Array:
        axis = 1 if self.last else 2

        def step(x: Array, state: Array, w: Array) -> tuple[Array, Array]:
            window = jnp.concatenate([state, x], axis)
            return self.conv(window, w), lax.slice_in_dim(window, 1, None, axis=axis)

        return _decode(step, self.row, self.last, samples, w)

    def unfold(self, x: Array) -> Array:
        row, padding = self.row, self.padding
        if row.options.get("padding_mode") == "replicate":
            widths = [(0, 0), *padding, (0, 0)] if self.last else [(0, 0), (0, 0), *padding]
            x, padding = jnp.pad(x, widths, "edge"), [(0, 0)] * row.rank
        columns = lax.conv_general_dilated_patches(
            x,
            row.kernel,
            row.per_axis("stride"),
            padding,
            rhs_dilation=row.per_axis("dilation"),
            dimension_numbers=self.numbers,
        )
        return lax.collapse(columns, 1, -1) if self.last else lax.collapse(columns, 2)

    def fold(self, columns: Array) -> Array:
        batch, channels, *size = self.row.x
        shape = (batch, *size, channels) if self.last else self.row.x
        return jax.linear_transpose(self.unfold, jax.ShapeDtypeStruct(shape, columns.dtype))(
            columns
        )[0]

    def max_pool(self, x: Array, start: float = -np.inf, combine: Any = lax.max) -> Array:
        def on_all_axes(values: list[Any], neutral: Any) -> list[Any]:
            return [neutral, *values, neutral] if self.last else [neutral, neutral, *values]

        kernel, stride = (
            on_all_axes(self.row.kernel, 1),
            on_all_axes(self.row.per_axis("stride"), 1),
        )
        return lax.reduce_window(
            x, start, combine, kernel, stride, on_all_axes(self.padding, (0, 0))
        )

    def avg_pool(self, x: Array) -> Array:
        return self.max_pool(x, 0, lax.add) / math.prod(self.row.kernel)

    def quant_conv(self, x: Array, w: Array) -> Array:
        # Padding with the zero point and correcting afterwards keeps the operands int8.
        widths = [(0, 0), *self.padding, (0, 0)] if self.last else [(0, 0), (0, 0), *self.padding]
        x = jnp.pad(x, widths, constant_values=X_ZERO)
        sums = self.conv(x, w, padding="VALID", preferred_element_type=jnp.int32)
        weight_scale, out_scale = self.row.scales()
        shape = (-1,) if self.last else (-1, *[1] * self.row.rank)
        sums -= X_ZERO * jnp.sum(w, range(w.ndim - 1), jnp.int32).reshape(shape)
        y = jnp.rint(sums * (X_SCALE * weight_scale / out_scale).reshape(shape)) + OUT_ZERO
        return jnp.clip(y, -128, 127).astype(jnp.int8)


def training(function: Callable[..., Array]) -> Callable[..., list[Array]]:
    """The forward result and every gradient, given the result's cotangent."""

    def step(cotangent: Array, *arrays: Array) -> list[Array]:
        y, pullback = jax.vjp(function, *arrays)
        return [y, *pullback(cotangent)]

    return step


def compiled(function: Callable[..., Any], arrays: list[np.ndarray]) -> Callable[[], Any]:
    on_device = jax.device_put([np.ascontiguousarray(array) for array in arrays])
    executable = jax.jit(function).lower(*on_device).compile()
    return lambda: jax.block_until_ready(executable(*on_device))


def agrees(actual: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    """Whether a result of any library equals a JAX one. uint8 is taken as shifted int8."""
    expected = np.asarray(expected)
    values = (
        actual.detach().float().cpu().numpy() if hasattr(actual, "detach") else np.asarray(actual)
    )
    if expected.dtype == np.int8:
        return np.array_equal(values.astype(int) - 128 * (values.dtype == np.uint8), expected)
    tolerance = tolerance if expected.dtype == np.float32 else 5e-2
    values, expected = values.astype(np.float32), expected.astype(np.float32)
    return bool(np.abs(values - expected).max() <= tolerance * np.abs(expected).max())


def without_native(row: Workload, last: bool) -> Form:
    form = with_jconv(row, last)

    def function(*arrays: Any) -> Any:
        with jconv.options(native=False):
            return form.function(*arrays)

    return replace(form, function=function)
