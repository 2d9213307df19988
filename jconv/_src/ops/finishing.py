"""The dtypes of a convolution, and the bias and activation that follow its sums."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.arguments.activations import AwaitingActivation, activate_later, read_activation
from jconv._src.arguments.operands import check_bias_shape, result_dtype
from jconv._src.arguments.qarray import QArray
from jconv._src.core.activations import Activation, as_function
from jconv._src.core.dtypes import accumulation_dtype, common_dtype
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel
from jconv._src.ops.layer import Layer


class Finishing:
    def __init__(
        self, x: Any, weight: Any, bias: Any, activation: Activation, out_dtype: Any
    ) -> None:
        self.operand_dtype, self.dtype = result_dtype(out_dtype, x=x, weight=weight, bias=bias)
        self.bias, self.weight = bias, weight
        self.activation = read_activation(activation, self.operand_dtype)
        self.is_integer = jnp.issubdtype(self.dtype, jnp.integer)
        self.sum_dtype = self.operand_dtype
        if not self.is_integer:
            self.sum_dtype = accumulation_dtype(common_dtype(self.operand_dtype, self.dtype))

    def sums(self, layer: Layer, g: Geometry, x: Array, w: Array) -> Array:
        """The layer's sums, unrounded."""
        return self._marked(layer).forward(g, *self._multiplied(x, w), self.sum_dtype)

    def _marked(self, layer: Layer) -> Layer:
        is_half = self.dtype == self.operand_dtype != self.sum_dtype
        return replace(layer, half=self.dtype) if is_half else layer

    def _multiplied(self, x: Array, w: Array) -> tuple[Array, Array]:
        return x.astype(self.operand_dtype), w.astype(self.operand_dtype)

    def _operands(self, layer: Layer, x: Array, w: Array) -> tuple[Array, ...]:
        """Where a kernel can read an 8-bit weight as it is, its zero point and scale follow."""
        weight = self.weight
        is_8_bit = isinstance(weight, QArray) and weight.dtype.itemsize == 1
        sums_floats = jnp.issubdtype(x.dtype, jnp.floating) and self.sum_dtype == np.float32
        if not (is_8_bit and sums_floats and weight.shape == w.shape):
            return self._multiplied(x, w)
        if not (parameters := layer.per_output_channel(weight)):
            return self._multiplied(x, w)
        scale, zero_point = (jnp.broadcast_to(p, layer.output_channels(w)) for p in parameters)
        return x, weight.values, zero_point.astype(np.float32), scale

    def result(
        self,
        layer: Layer,
        g: Geometry,
        x: Array,
        w: Array,
        restore_batch: Callable[[Array], Array] = lambda y: y,
    ) -> Any:
        """`finish` of `sums`, with as much as possible in one primitive."""
        if self.is_integer or layer.adds_borders(layer.forward_op, g):
            return self.finish(g, self.sums(layer, g, x, w), restore_batch)
        x, w, *extras = self._operands(layer, x, w)
        dequantizes, bias_axis = bool(extras), None if self.bias is None else g.channel_axis
        if self.bias is not None:
            check_bias_shape(self.bias.shape, layer.output_channels(w))
            extras.insert(0, self.bias.reshape(-1).astype(self.sum_dtype))
        waits = self.activation is activate_later
        epilogue = Formula.of(bias_axis, None if waits else self.activation)
        dtype = self.sum_dtype if waits else self.dtype
        y = self._marked(layer).fused(g, x, w, dtype, epilogue, *extras, dequantizes=dequantizes)
        y = restore_batch(y)
        return AwaitingActivation(y, None, self.dtype) if waits else y

    def finish(
        self,
        g: Geometry,
        sums: Array,
        restore_batch: Callable[[Array], Array] = lambda y: y,
        keep: Array | None = None,
    ) -> Any:
        if self.bias is not None:
            check_bias_shape(self.bias.shape, sums.shape[g.channel_axis])
            sums = sums + per_channel(g, self.bias).astype(sums.dtype)
        result = AwaitingActivation(restore_batch(sums), keep, self.dtype)
        return (
            result
            if self.activation is activate_later
            else result.finish(as_function(self.activation))
        )
