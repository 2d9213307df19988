"""The networks' operations in plain lax, in PyTorch and in ONNX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.networks import Layer, Network


class LaxOps:
    """Channels last, with Flax's order of weights."""

    relu, relu6, leaky_relu, tanh = map(
        staticmethod, (jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jnp.tanh)
    )
    add, divide = staticmethod(jnp.add), staticmethod(jnp.divide)

    def __init__(self, parameters: Callable[[Array, Layer], tuple[Any, Any]]) -> None:
        self.parameters = parameters

    def conv(self, x: Array, layer: Layer) -> Array:
        (w, bias), rank = self.parameters(x, layer), x.ndim - 2
        space, strides = "HW"[-rank:], [layer.stride] * rank
        numbers = f"N{space}C", f"{space}IO", f"N{space}C"
        if layer.transposed:
            y = lax.conv_transpose(x, w, strides, "SAME", dimension_numbers=numbers)
        else:
            padding, dilation = [(layer.padding, layer.padding)] * rank, [layer.dilation] * rank
            y = lax.conv_general_dilated(
                x, w, strides, padding, None, dilation, numbers, layer.groups
            )
        return y + jnp.expand_dims(bias, range(rank + 1))

    def max_pool(self, x: Array, kernel: int, stride: int) -> Array:
        padding = [(0, 0), *[((kernel - 1) // 2,) * 2] * 2, (0, 0)]
        return lax.reduce_window(
            x, -np.inf, lax.max, (1, kernel, kernel, 1), (1, stride, stride, 1), padding
        )

    def concatenate(self, x: Array, y: Array) -> Array:
        return jnp.concatenate([x, y], -1)


def in_lax(network: Network) -> Callable[..., Array]:
    """A function of the data, then of each weight and bias."""

    def function(x: Array, *parameters: Array) -> Array:
        unread = iter(parameters)
        ops: Any = LaxOps(lambda *_: (next(unread), next(unread)))
        return network.build(ops, x)

    return function


def inputs(network: Network) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The same arrays for lax, and in the layouts of PyTorch and ONNX."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(network.x, np.float32)
    ours, theirs = [np.moveaxis(x, 1, -1)], [x]

    def draw(x: Array, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        rank = x.ndim - 2
        w = rng.standard_normal(
            (*[layer.kernel] * rank, x.shape[-1] // layer.groups, layer.outputs), np.float32
        )
        w *= (layer.outputs / w.size) ** 0.5
        bias = 0.1 * rng.standard_normal(layer.outputs, np.float32)
        ours.extend([w, bias])
        if layer.transposed:
            theirs.extend([np.moveaxis(np.flip(w, tuple(range(rank))), (-2, -1), (0, 1)), bias])
        else:
            theirs.extend([np.moveaxis(w, (-1, -2), (0, 1)), bias])
        return w, bias

    ops: Any = LaxOps(draw)
    jax.eval_shape(lambda x: network.build(ops, x), ours[0])
    return ours, [np.ascontiguousarray(array) for array in theirs]


class TorchOps:
    def __init__(self, parameters: Sequence[Any]) -> None:
        import torch

        self.torch, self.functional, self.unread = torch, torch.nn.functional, iter(parameters)
        self.relu, self.relu6 = (
            partial(f, inplace=True) for f in (self.functional.relu, self.functional.relu6)
        )
        self.leaky_relu, self.tanh, self.add, self.divide = (
            self.functional.leaky_relu,
            torch.tanh,
            torch.add,
            torch.div,
        )

    def conv(self, x: Any, layer: Layer) -> Any:
        function = getattr(self.functional, f"conv{'_transpose' * layer.transposed}{x.ndim - 2}d")
        window = {"padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
        return function(x, next(self.unread), next(self.unread), layer.stride, **window)

    def max_pool(self, x: Any, kernel: int, stride: int) -> Any:
        return self.functional.max_pool2d(x, kernel, stride, (kernel - 1) // 2)

    def concatenate(self, x: Any, y: Any) -> Any:
        return self.torch.cat([x, y], 1)


class OnnxOps:
    """Writes down the nodes of a graph, whose values are names."""

    def __init__(self, parameters: Sequence[np.ndarray]) -> None:
        self.unread, self.rank = iter(parameters), parameters[0].ndim - 2
        self.nodes: list[tuple[str, list[Any], dict[str, Any]]] = []

    def _node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        self.nodes.append((operator, list(inputs), attributes))
        return f"y{len(self.nodes)}"

    def conv(self, x: str, layer: Layer) -> str:
        return self._node(
            "ConvTranspose" if layer.transposed else "Conv",
            x,
            next(self.unread),
            next(self.unread),
            strides=[layer.stride] * self.rank,
            pads=[layer.padding] * 2 * self.rank,
            dilations=[layer.dilation] * self.rank,
            group=layer.groups,
        )

    def max_pool(self, x: str, kernel: int, stride: int) -> str:
        return self._node(
            "MaxPool",
            x,
            kernel_shape=[kernel] * 2,
            strides=[stride] * 2,
            pads=[(kernel - 1) // 2] * 4,
        )

    def relu(self, x: str) -> str:
        return self._node("Relu", x)

    def relu6(self, x: str) -> str:
        return self._node("Clip", x, np.float32(0), np.float32(6))

    def leaky_relu(self, x: str, slope: float) -> str:
        return self._node("LeakyRelu", x, alpha=slope)

    def tanh(self, x: str) -> str:
        return self._node("Tanh", x)

    def add(self, x: str, y: str) -> str:
        return self._node("Add", x, y)

    def divide(self, x: str, number: float) -> str:
        return self._node("Div", x, np.float32(number))

    def concatenate(self, x: str, y: str) -> str:
        return self._node("Concat", x, y, axis=1)
