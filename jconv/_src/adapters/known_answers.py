"""The native back end's self-check: each kind of kernel against XLA's own operations."""

import sys
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jconv
from jconv._src.backends.native.runtime import library, startup

_RNG = np.random.default_rng(0)
_X, _W = (_RNG.standard_normal(s, np.float32) for s in [(2, 30, 27, 32), (32, 32, 3, 3)])


def _layers(x: Array, w: Array, is_native: bool) -> dict[str, Array]:
    def conv(name: str, w: Array, **options: Any) -> Array:
        algorithm = name if is_native else "lax"
        return jconv.conv(x, w, padding=1, channels_last=True, algorithm=algorithm, **options)

    steps = partial(jconv.quant.quantize, scale=0.03)
    integers = steps(x, zero_point=3), steps(w, zero_point=0)
    return {
        "blocked": conv("blocked", w, stride=2, activation="silu"),
        "winograd": conv("winograd", w),
        "planar": conv("planar", w[:2]),
        "depthwise": conv("depthwise", w[:, :1], groups=32),
        "gradient": jconv.conv_grad_weight(x, x, 3, padding=1, channels_last=True),
        "pooling": jconv.max_pool(x, 3, 2, channels_last=True),
        "resampling": jconv.interpolate(x, (41, 50), mode="bilinear", channels_last=True),
        "int8": jconv.quant.conv(*integers, channels_last=True, out_scale=0.5).dequantize(),
    }


def _wrong_kernels() -> list[str]:
    with jconv.options(native=False):
        expected = jax.device_get(jax.jit(partial(_layers, is_native=False))(_X, _W))
    found = jax.device_get(jax.jit(partial(_layers, is_native=True))(_X, _W))
    assert library.compiled
    return [
        name
        for name, right in expected.items()
        if not abs(found[name] - right).max() <= 1e-4 * abs(right).max()
    ]


if __name__ == "__main__":
    if reason := startup.start():
        sys.exit(reason)
    if wrong := _wrong_kernels():
        sys.exit(f"wrong values from {', '.join(wrong)}")
    print("passed")
