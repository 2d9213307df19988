"""What the streaming ops share: their arguments."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.arguments.entry import concrete
from jconv._src.arguments.operands import as_array, channel_count, default_layout, weight_array
from jconv._src.arguments.windows import read_window
from jconv._src.core.geometry import Geometry, Ints
from jconv._src.errors import BadShapeError, BadTypeError, BadValueError
from jconv._src.ops.finishing import Finishing
from jconv._src.ops.layer import Layer


class Stream:
    """A causal 1-D layer and one stretch of its input."""

    def __init__(
        self, layer: Layer, finishing: Finishing, x: Any, weight: Any, stride: Any, dilation: Any
    ) -> None:
        x, weight = as_array("x", x), weight_array(weight)
        if x.ndim != 3 or weight.ndim not in (2, 3):
            raise BadValueError(
                f"x has shape {x.shape} and weight {weight.shape}, but x needs exactly the axes "
                "(N, C, L), or (N, L, C) with channels_last, and weight needs one kernel axis."
            )
        if weight.ndim == 2:
            channels = channel_count(x, layer.channels_last)
            if len(weight) != channels or layer.groups not in (1, channels):
                raise BadShapeError(
                    f"a weight with two axes is depthwise, (C, K). x {x.shape} has {channels} "
                    f"channels, but weight is {weight.shape} and groups={layer.groups}."
                )
            layout = default_layout(layer.transposed)
            layer, weight = replace(layer, groups=channels, weight_layout=layout), weight[:, None]

        def place(size: Ints, kernel: Ints) -> Geometry:
            return replace(read_window(kernel, stride, dilation, layer.channels_last), size=size)

        self.layer, self.finishing = layer, finishing
        self.x, self.w, self._window, _ = layer.operands(x, weight, place)
        self.axis = self._window.first_spatial_axis
        self.batch, self.length = x.shape[0], x.shape[self.axis]
        (self.span,), (self.stride,) = self._window.window, self._window.stride

    def geometry(self, size: int, grid: int, before: int, after: int) -> Geometry:
        return replace(self._window, size=(size,), grid=(grid,), padding=((before, after),))

    def per_sample(self, values: Array) -> Array:
        """Shape (N, L) values to broadcast against the data."""
        return jnp.expand_dims(values, self._window.channel_axis)

    def read_state(self, state: Any, channels: int, length: int, dtype: np.dtype) -> Array:
        state = as_array("state", state)
        expected = self._window.shape(self.batch, channels, (length,))
        if state.shape != expected:
            raise BadValueError(
                f"state has shape {state.shape}, but this layer and x need {expected}. Pass None "
                "to start a stream, and then the state that the last call returned."
            )
        return state.astype(dtype)

    def read_integers(self, name: str, value: Any, shape: Ints) -> Array:
        value = as_array(name, value)
        if not jnp.issubdtype(value.dtype, jnp.integer):
            raise BadTypeError(f"{name} must hold integers, not {value.dtype}.")
        if value.shape != shape:
            raise BadValueError(
                f"{name} has shape {value.shape}, but x {self.x.shape} needs {shape}."
            )
        if self.layer.mode != "zeros":
            raise BadValueError(f"{name} needs padding_mode 'zeros', not {self.layer.mode!r}.")
        if self.stride != 1 and name != "lengths":
            raise BadValueError(f"{name} needs stride 1, not stride {self.stride}.")
        return value

    def read_lengths(self, lengths: Any) -> Array:
        lengths = self.read_integers("lengths", lengths, (self.batch,))
        return jnp.clip(lengths.astype(np.int32), 0, self.length)


def check_lengths(given: dict[str, Any]) -> None:
    lengths, shape = concrete("lengths", given.get("lengths")), getattr(given.get("x"), "shape", ())
    if lengths is not None and len(shape) == 3:
        limit = shape[1 if given.get("channels_last") else 2]
        if np.any((lengths < 0) | (lengths > limit)):
            raise BadValueError(
                f"lengths={lengths} must lie from 0 to the chunk's length, {limit}."
            )
