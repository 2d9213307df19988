"""The models' layers in plain JAX and in PyTorch, on the same parameters."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.networks import Layer, Network

EPSILON = 1e-5


class JaxOps:
    """Channels last, with Flax's order of weights and its formulas."""

    def __init__(self, take: Callable[[str, tuple[int, ...]], Any], training: bool) -> None:
        """`take` gives the next parameter, from its kind and shape."""
        self.take, self.training = take, training

    def _per_channel(self, kind: str, x: Array) -> Array:
        return jnp.expand_dims(self.take(kind, x.shape[-1:]), range(x.ndim - 1))

    def conv(self, x: Array, layer: Layer) -> Array:
        rank = x.ndim - 2
        space, strides = "HW"[-rank:], [layer.stride] * rank
        numbers = f"N{space}C", f"{space}IO", f"N{space}C"
        shape = *[layer.kernel] * rank, x.shape[-1] // layer.groups, layer.outputs
        if layer.transposed:
            y = lax.conv_transpose(
                x, self.take("transposed", shape), strides, "SAME", None, numbers
            )
        else:
            padding, dilation = [(layer.padding, layer.padding)] * rank, [layer.dilation] * rank
            y = lax.conv_general_dilated(
                x,
                self.take("weight", shape),
                strides,
                padding,
                None,
                dilation,
                numbers,
                layer.groups,
            )
        return y + self._per_channel("shift", y) if layer.bias else y

    def dense(self, x: Array, outputs: int) -> Array:
        y = x @ self.take("weight", (x.shape[-1], outputs))
        return y + self._per_channel("shift", y)

    def _normalized(self, x: Array, mean: Array, variance: Array) -> Array:
        factor = lax.rsqrt(variance + EPSILON) * self._per_channel("scale", x)
        return (x - mean) * factor + self._per_channel("shift", x)

    def batch_norm(self, x: Array) -> Array:
        if self.training:
            return self._normalized(x, *_moments(x, range(x.ndim - 1)))
        return self._normalized(x, self._per_channel("shift", x), self._per_channel("scale", x))

    def group_norm(self, x: Array, groups: int) -> Array:
        size = x.shape[-1] // groups
        moments = _moments(x.reshape(*x.shape[:-1], groups, size), (1, 2, 4))
        return self._normalized(x, *(jnp.repeat(m[..., 0], size, -1) for m in moments))

    def layer_norm(self, x: Array) -> Array:
        return self._normalized(x, *_moments(x, (-1,)))

    def activate(self, x: Array, name: str, *slope: float) -> Array:
        return jax.nn.gelu(x, False) if name == "gelu" else getattr(jax.nn, name)(x, *slope)

    def max_pool(self, x: Array, kernel: int, stride: int) -> Array:
        padding = [(0, 0), *[((kernel - 1) // 2,) * 2] * 2, (0, 0)]
        window, strides = (1, kernel, kernel, 1), (1, stride, stride, 1)
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    def avg_pool(self, x: Array, kernel: int) -> Array:
        window = 1, kernel, kernel, 1
        return lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") / kernel**2

    def global_mean(self, x: Array) -> Array:
        return x.mean((1, 2), keepdims=True)

    def upsample(self, x: Array, factor: int, method: str) -> Array:
        batch, height, width, channels = x.shape
        return jax.image.resize(x, (batch, factor * height, factor * width, channels), method)

    def concatenate(self, x: Array, y: Array) -> Array:
        return jnp.concatenate([x, y], -1)


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean, square = (values.mean(tuple(axes), keepdims=True) for values in (x, x * x))
    return mean, jnp.maximum(square - mean * mean, 0)


def in_jax(network: Network, training: bool) -> Callable[..., Any]:
    """A function of the data and the parameters. In training, a cotangent comes first."""

    def forward(x: Array, parameters: Sequence[Array]) -> Array:
        unread = iter(parameters)
        return network.build(JaxOps(lambda *_: next(unread), training), x)

    def step(cotangent: Array, x: Array, parameters: Sequence[Array]) -> Any:
        y, pullback = jax.vjp(lambda parameters: forward(x, parameters), parameters)
        return y, pullback(cotangent)

    return step if training else forward


def inputs(network: Network, training: bool) -> tuple[list[Any], list[np.ndarray]]:
    """The arguments of `in_jax`; and the data and the parameters in PyTorch's layouts."""
    rng, ours = np.random.default_rng(0), []
    batch = network.training_batch if training else network.x[0]
    theirs = [rng.standard_normal((batch, *network.x[1:]), np.float32)]

    def draw(kind: str, shape: tuple[int, ...]) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        if kind in ("scale", "shift"):
            values = stored = 0.1 * values + (kind == "scale")
        else:
            values *= prod(shape[:-1]) ** -0.5
            stored = np.moveaxis(values, (-1, -2), (0, 1))
        if kind == "transposed":
            stored = np.flip(stored.swapaxes(0, 1), tuple(range(2, len(shape))))
        ours.append(values)
        theirs.append(np.ascontiguousarray(stored))
        return values

    x = np.ascontiguousarray(np.moveaxis(theirs[0], 1, -1))
    y = jax.eval_shape(lambda x: network.build(JaxOps(draw, training), x), x)
    cotangent = [rng.standard_normal(y.shape, np.float32)] if training else []
    return [*cotangent, x, ours], theirs


class TorchOps:
    def __init__(self, parameters: Sequence[Any], training: bool) -> None:
        import torch

        self.torch = torch
        self.functional: Any = torch.nn.functional
        self.unread, self.training = iter(parameters), training

    def _take(self, count: int) -> list[Any]:
        return [next(self.unread) for _ in range(count)]

    def conv(self, x: Any, layer: Layer) -> Any:
        function = getattr(self.functional, f"conv{'_transpose' * layer.transposed}{x.ndim - 2}d")
        window = {"padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
        return function(x, *self._take(1 + layer.bias), stride=layer.stride, **window)

    def dense(self, x: Any, outputs: int) -> Any:
        return self.functional.linear(x.permute(0, 2, 3, 1), *self._take(2)).permute(0, 3, 1, 2)

    def batch_norm(self, x: Any) -> Any:
        running = [None, None] if self.training else self._take(2)
        return self.functional.batch_norm(x, *running, *self._take(2), self.training, eps=EPSILON)

    def group_norm(self, x: Any, groups: int) -> Any:
        return self.functional.group_norm(x, groups, *self._take(2), EPSILON)

    def layer_norm(self, x: Any) -> Any:
        scale, shift = self._take(2)
        size = [int(x.shape[1])]
        y = self.functional.layer_norm(x.permute(0, 2, 3, 1), size, scale, shift, EPSILON)
        return y.permute(0, 3, 1, 2)

    def activate(self, x: Any, name: str, *slope: float) -> Any:
        options = {"inplace": True} if name in ("relu", "relu6") else {}
        return getattr(self.functional, name)(x, *slope, **options)

    def max_pool(self, x: Any, kernel: int, stride: int) -> Any:
        return self.functional.max_pool2d(x, kernel, stride, (kernel - 1) // 2)

    def avg_pool(self, x: Any, kernel: int) -> Any:
        return self.functional.avg_pool2d(x, kernel)

    def global_mean(self, x: Any) -> Any:
        return self.functional.adaptive_avg_pool2d(x, 1)

    def upsample(self, x: Any, factor: int, method: str) -> Any:
        return self.functional.interpolate(x, scale_factor=factor, mode=method)

    def concatenate(self, x: Any, y: Any) -> Any:
        return self.torch.cat([x, y], 1)
