"""Run a quantized convolution whose operands are ready."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel
from jconv._src.core.requantization import Requantization
from jconv._src.ops.layer import Layer
from jconv._src.ops.quant.arithmetic import saturate
from jconv._src.ops.quant.roundings import ROUNDINGS
from jconv._src.ops.quant.sums import can_overflow, estimated_sums, exact_sums
from jconv._src.primitives.quantized import QuantizedCall, quantized


@dataclass(frozen=True)
class QuantizedLayer:
    """Its methods take the data, the weight, and the operands of the Requantization."""

    layer: Layer
    geometry: Geometry
    epilogue: Requantization
    dtype: np.dtype

    def run(self, x: Array, w: Array, *operands: Array) -> Array:
        layer, g, op = self.layer, self.geometry, self.layer.forward_op
        if layer.adds_borders(op, g):
            return self(x, w, *operands)
        x = layer.padded(op, g, x, zero=operands[0])
        inner = replace(
            self, layer=replace(layer, modes=("zeros",)), geometry=layer.border(g).inside
        )
        if can_overflow(layer, w):
            return inner(x, w, *operands)
        call = layer.call(op, g, x, w, self.dtype, self.epilogue)
        return quantized(QuantizedCall(**vars(call), definition=inner), x, w, *operands)

    def __call__(self, x: Array, w: Array, x_zero: Array, w_zero: Array, *operands: Array) -> Array:
        """The definition, in JAX's own operations."""
        g, count, scale = (
            self.geometry,
            self.epilogue.factors,
            ROUNDINGS[self.epilogue.rounding].scale,
        )
        bias, zero, low, high, *factors = (per_channel(g, operand) for operand in operands)
        sums = exact_sums(self.layer, g, x, x_zero, w, w_zero)
        estimate = sums.astype(np.float32)
        if can_overflow(self.layer, w):
            estimate = estimated_sums(self.layer, g, x, x_zero, w, w_zero)
        steps = saturate(sums + bias, estimate + bias.astype(np.float32))
        if self.epilogue.scales:
            steps = scale(steps, *factors[:count])
        if self.epilogue.leaks:
            steps = jnp.where(steps < 0, scale(steps, *factors[-count:]), steps)
        return (jnp.clip(steps, low, high) + zero).astype(self.dtype)
