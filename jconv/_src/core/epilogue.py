"""What follows a convolution's sums, as data that a kernel can apply."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from jconv._src.core.activations import Clip, LeakyRelu, as_function
from jconv._src.core.geometry import Geometry
from jconv._src.core.layouts import per_channel


@dataclass(frozen=True)
class Epilogue:
    """activation(sums + bias). The bias is one more operand, with a value for each channel."""

    bias: bool = False
    activation: str | Clip | LeakyRelu | None = None

    def __bool__(self) -> bool:
        return self != Epilogue()

    def activate(self, values: Array) -> Array:
        function = as_function(self.activation)
        return values if function is None else function(values)

    def apply(self, g: Geometry, sums: Array, extras: Sequence[Array]) -> Array:
        """The definition, in JAX's own operations."""
        if self.bias:
            sums = sums + per_channel(g, extras[0])
        return self.activate(sums)


NO_EPILOGUE = Epilogue()
