"""A convolution with checked arguments: what the float, streaming and integer ops share."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src import options
from jconv._src.arguments.operands import (
    as_array,
    channel_count,
    default_layout,
    flatten_batch,
    layout_hint,
    read_layout,
    read_precision,
    read_weight,
    spatial_size,
)
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import (
    Placement,
    one_per_axis,
    read_flag,
    read_groups,
    read_modes,
    read_name,
)
from jconv._src.compat import surely
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import IDENTITY, Formula
from jconv._src.core.geometry import Geometry, Ints, Modes
from jconv._src.core.layouts import axes_of, permuted_shape, swap_letters
from jconv._src.core.problem import Op
from jconv._src.errors import BadShapeError, BadValueError
from jconv._src.ops.borders import Border
from jconv._src.options import Options
from jconv._src.planning.algorithms import by_name
from jconv._src.planning.choice import choose
from jconv._src.planning.targets import unlowered_target
from jconv._src.primitives import layers
from jconv._src.primitives.convolutions import OPS, ConvCall


@dataclass(frozen=True)
class Layer:
    """The options of a convolution other than its window."""

    name: str | None
    transposed: bool
    groups: int
    channels_last: bool
    weight_layout: str
    modes: Modes
    precision: Any
    algorithm: str | None
    options: Options
    causal: bool
    half: np.dtype | None = None  # As in ConvCall.

    @classmethod
    def read(
        cls,
        name: str,
        groups: Any,
        channels_last: Any,
        weight_layout: Any,
        padding_mode: Any,
        precision: Any,
        algorithm: Any,
        *,
        transposed: bool = False,
        causal: bool = False,
    ) -> "Layer":
        if algorithm is not None:
            algorithm = read_name("algorithm", algorithm, list(by_name()))
        return cls(
            name=name,
            transposed=transposed,
            groups=read_groups(groups),
            channels_last=read_flag("channels_last", channels_last),
            weight_layout=read_layout(weight_layout or default_layout(transposed)),
            modes=read_modes(padding_mode),
            precision=read_precision(precision),
            algorithm=algorithm,
            options=options.current.value,
            causal=causal,
        )

    @property
    def weight_order(self) -> str:
        """The weight's layout as the underlying convolution sees it."""
        return swap_letters(self.weight_layout) if self.transposed else self.weight_layout

    def weight_shape(self, w: Array) -> Ints:
        """The shape that the weight would have in PyTorch's layout."""
        return permuted_shape(w.shape, self.weight_layout, default_layout(self.transposed))

    def operands(
        self, x: Any, weight: Any, place: Placement
    ) -> tuple[Array, Array, Geometry, Callable[[Array], Array]]:
        """x with one batch axis, the weight as an array, the Geometry that
        `place(size, kernel)` gives, and a function that restores x's batch axes."""
        w = read_weight(weight, self.weight_layout)
        data, restore_batch = flatten_batch("x", as_array("x", x), w.ndim - 2)
        try:
            self.check_channels("x", data, w, is_input=True)
            geometry = place(spatial_size(data, self.channels_last), self.weight_shape(w)[2:])
        except BadShapeError as error:
            context = f" x has shape {x.shape}, and weight {weight.shape} in layout "
            hint = layout_hint(
                x.shape,
                weight.shape,
                self.weight_layout,
                self.groups,
                self.transposed,
                self.channels_last,
            )
            raise BadValueError(f"{error.reason}{context}{self.weight_layout!r}.{hint}") from None
        return data, w, geometry, restore_batch

    def check_channels(self, name: str, data: Array, w: Array, *, is_input: bool) -> None:
        channels = channel_count(data, self.channels_last)
        y_channels, x_channels, *_ = self.weight_shape(w)
        if y_channels % self.groups:
            side = "input" if self.transposed else "output"
            raise BadShapeError(
                f"groups={self.groups} does not divide the {y_channels} {side} channels of weight."
            )
        expected = x_channels * self.groups if is_input != self.transposed else y_channels
        if channels != expected:
            raise BadShapeError(
                f"{name} has {channels} channels, but weight with groups={self.groups} has "
                f"{expected} {'input' if is_input else 'output'} channels. Make them agree."
            )

    def call(
        self,
        op: Op,
        g: Geometry,
        a: Array,
        b: Array,
        dtype: np.dtype,
        epilogue: Any = IDENTITY,
        dequantizes: bool = False,
    ) -> ConvCall:
        before, after = (surely(partial(operator.gt, amount, 0)) for amount in g.padding[0])
        call = ConvCall(
            geometry=replace(self.border(g).inside, groups=self.groups),
            dtype=dtype,
            name=self.name,
            transposed=self.transposed,
            precision=self.precision,
            algorithm=self.algorithm,
            causal=self.causal or (before < after if self.transposed else after < before),
            weight_order=self.weight_order,
            options=self.options,
            epilogue=epilogue,
            dequantizes=dequantizes,
            half=None if dequantizes else self.half,
        )
        if self.algorithm is not None:  # A refusal should come now, not when lowering.
            choose(call.problem(op, a, b), unlowered_target(), self.algorithm, self.options)
        return call

    def border(self, g: Geometry) -> Border:
        return Border.read(g, self.modes)

    def padded(self, op: Op, g: Geometry, a: Array, zero: Any = None) -> Array:
        return a if op == "data_grad" else self.border(g).apply(a, zero)

    def adds_borders(self, op: Op, g: Geometry) -> bool:
        return op == "data_grad" and not self.border(g).is_plain

    def run(self, op: Op, g: Geometry, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Run one of the three ops, with the padding mode applied to the image."""
        a = self.padded(op, g, a)
        if not self.adds_borders(op, g):
            return OPS[op](self.call(op, g, a, b, dtype), a, b)
        result = OPS[op](self.call(op, g, a, b, accumulation_dtype(dtype)), a, b)
        return self.border(g).undo(result).astype(dtype)

    @property
    def mode(self) -> str:
        """Of a layer with one axis."""
        return one_per_axis("padding_mode", self.modes, 1, "Give one mode.")[0]

    @property
    def forward_op(self) -> Op:
        return "data_grad" if self.transposed else "conv"

    def forward(self, g: Geometry, x: Array, w: Array, dtype: np.dtype) -> Array:
        return self.run(self.forward_op, g, x, w, dtype)

    def fused(
        self,
        g: Geometry,
        x: Array,
        w: Array,
        dtype: np.dtype,
        epilogue: Formula,
        *extras: Array,
        dequantizes: bool,
    ) -> Array:
        """The forward op with an epilogue, for a layer that adds no borders afterwards."""
        x = self.padded(self.forward_op, g, x)
        call = self.call(self.forward_op, g, x, w, dtype, epilogue, dequantizes)
        return layers.layer(call, x, w, *extras)

    def per_output_channel(self, weight: QArray) -> list[Array] | None:
        """Its scale and zero point, each a scalar or one per output channel, if they are so."""
        parameters = [weight.scale, weight.zero_point]
        if weight.axis is None or not weight.is_per_channel:
            return parameters
        axes, axis = axes_of(self.weight_layout, weight.ndim), weight.axis % weight.ndim
        if axis in axes["O"]:
            copies = self.groups if self.transposed else 1
            return [jnp.tile(p, copies) if p.ndim else p for p in parameters]
        inputs, outputs, *_ = self.weight_shape(weight.values)
        if axis in axes["I"] and self.transposed and inputs == self.groups:
            return [jnp.repeat(p, outputs) if p.ndim else p for p in parameters]
        return None

    def output_channels(self, w: Array) -> int:
        first, second, *_ = self.weight_shape(w)
        return second * self.groups if self.transposed else first
