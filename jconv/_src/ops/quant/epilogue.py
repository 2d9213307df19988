"""What follows the integer sums: bias, requantization, activation and the clamp."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.arguments.operands import check_bias_shape
from jconv._src.arguments.qarray import QArray
from jconv._src.core.activations import Clip, LeakyRelu
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel
from jconv._src.errors import BadTypeError, BadValueError
from jconv._src.ops.quant.arithmetic import add_zero_point, divide, round_to_int32
from jconv._src.ops.quant.fixed_point import FixedPoint
from jconv._src.ops.quant.roundings import ROUNDINGS, glow_parameters

_NAMED = {"relu": Clip(0, math.inf), "relu6": Clip(0, 6)}


def read_activation(activation: Any, rounding: str) -> Clip | LeakyRelu | None:
    function = _NAMED.get(activation.lower()) if isinstance(activation, str) else activation
    if activation is not None and not isinstance(function, Clip | LeakyRelu):
        shown = repr(activation) if isinstance(activation, str) else "a function"
        raise BadValueError(
            f"activation={shown} has no integer form. Use 'relu', 'relu6', jconv.Clip or "
            "jconv.LeakyRelu, or dequantize the result first."
        )
    if isinstance(function, LeakyRelu) and function.alpha == 0:
        return _NAMED["relu"]
    if isinstance(function, LeakyRelu) and function.alpha < 0 and rounding != "onnx":
        raise BadValueError(f"rounding={rounding!r} has no integer form of activation={function}.")
    return function


@dataclass(frozen=True)
class IntegerEpilogue:
    geometry: Geometry
    channels: int
    rounding: str

    def spread(self, name: str, value: Any, dtype: Any) -> Array:
        """Shape one value, or one per output channel, to broadcast against the sums."""
        array = jnp.asarray(value, dtype)
        if array.size != 1 and array.shape != (self.channels,):
            raise BadValueError(
                f"{name} has shape {array.shape}, but the output has {self.channels} channels. "
                "Give one number, or one per channel."
            )
        return per_channel(self.geometry, array)

    def fixed_point(self, name: str, given: FixedPoint) -> FixedPoint:
        return FixedPoint(*(self.spread(name, field, np.int32) for field in given))

    def bias(self, bias: Array | QArray, sum_scale: Array, rescale: FixedPoint | None) -> Array:
        """The bias in int32, at the scale of the sums."""
        check_bias_shape(bias.shape, self.channels)
        if not isinstance(bias, QArray) and not jnp.issubdtype(bias.dtype, jnp.integer):
            if rescale is not None or not jnp.issubdtype(bias.dtype, jnp.floating):
                raise BadTypeError(
                    f"bias is {bias.dtype}, but it must be integers, a QArray or, without "
                    "bias_requantize, floats."
                )
            return round_to_int32(divide(self.spread("bias", bias.ravel(), np.float32), sum_scale))
        values = bias.values if isinstance(bias, QArray) else bias
        steps = self.spread("bias", values.ravel(), np.int32)
        if isinstance(bias, QArray):
            steps = add_zero_point(steps, -self.spread("bias", bias.zero_point, np.int32))
        if rescale is not None:
            return self.fixed_point("bias_requantize", rescale).apply(steps)
        if not isinstance(bias, QArray):
            return steps
        scale = self.spread("bias", bias.scale, np.float32)
        if self.rounding == "glow":
            return glow_parameters(divide(scale, sum_scale)).apply(steps)
        rescaled = round_to_int32(divide(steps.astype(np.float32) * scale, sum_scale))
        return jnp.where(scale == sum_scale, steps, rescaled)

    def bounds(self, activation: Any, scale: Array, zero: Array, dtype: np.dtype) -> list[Array]:
        """The least and the greatest steps of `scale` from the zero point."""
        bounds: list[Any] = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        if isinstance(activation, Clip):
            bounds = [
                jnp.clip(
                    ROUNDINGS[self.rounding].bound(divide(jnp.float32(bound), scale), zero), *bounds
                )
                for bound in np.clip([activation.low, activation.high], -3e38, 3e38)
            ]
        return [jnp.int32(bound) - zero for bound in bounds]
