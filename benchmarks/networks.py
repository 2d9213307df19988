"""Whole networks with random weights and folded batch norms, written once for any library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Layer(NamedTuple):
    outputs: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def padding(self) -> int:
        if self.transposed:
            return (self.kernel - self.stride) // 2
        return self.dilation * (self.kernel - 1) // 2


class Ops(Protocol):
    """A library's operations. Each `conv` takes the next weight and bias."""

    def conv(self, x: Any, layer: Layer) -> Any: ...
    def max_pool(self, x: Any, kernel: int, stride: int) -> Any: ...
    def relu(self, x: Any) -> Any: ...
    def relu6(self, x: Any) -> Any: ...
    def leaky_relu(self, x: Any, slope: float) -> Any: ...
    def tanh(self, x: Any) -> Any: ...
    def add(self, x: Any, y: Any) -> Any: ...
    def divide(self, x: Any, number: float) -> Any: ...
    def concatenate(self, x: Any, y: Any) -> Any: ...


def resnet18(ops: Ops, x: Any) -> Any:
    x = ops.max_pool(ops.relu(ops.conv(x, Layer(64, 7, 2))), 3, 2)
    for width in (64, 128, 256, 512):
        for stride in (1 if width == 64 else 2, 1):
            y = ops.conv(ops.relu(ops.conv(x, Layer(width, 3, stride))), Layer(width, 3))
            x = ops.relu(ops.add(y, x if stride == 1 else ops.conv(x, Layer(width, 1, stride))))
    return x


def mobilenet_v2(ops: Ops, x: Any) -> Any:
    x, width = ops.relu6(ops.conv(x, Layer(32, 3, 2))), 32
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            hidden = width * expansion
            y = x if expansion == 1 else ops.relu6(ops.conv(x, Layer(hidden, 1)))
            y = ops.relu6(ops.conv(y, Layer(hidden, 3, 1 if block else stride, groups=hidden)))
            y = ops.conv(y, Layer(outputs, 1))
            x, width = ops.add(x, y) if block else y, outputs
    return ops.relu6(ops.conv(x, Layer(1280, 1)))


def unet(ops: Ops, x: Any) -> Any:
    def block(x: Any, width: int) -> Any:
        return ops.relu(ops.conv(ops.relu(ops.conv(x, Layer(width, 3))), Layer(width, 3)))

    skips = {}
    for width in (32, 64, 128):
        skips[width] = block(x, width)
        x = ops.max_pool(skips[width], 2, 2)
    x = block(x, 256)
    for width in (128, 64, 32):
        x = block(
            ops.concatenate(skips[width], ops.conv(x, Layer(width, 2, 2, transposed=True))), width
        )
    return ops.conv(x, Layer(2, 1))


def hifigan_v3(ops: Ops, x: Any) -> Any:
    x = ops.conv(x, Layer(256, 7))
    for width, stride in [(128, 8), (64, 8), (32, 4)]:
        x = ops.conv(ops.leaky_relu(x, 0.1), Layer(width, 2 * stride, stride, transposed=True))
        total = None
        for kernel, dilations in [(3, (1, 2)), (5, (2, 6)), (7, (3, 12))]:
            y = x
            for dilation in dilations:
                y = ops.add(
                    ops.conv(ops.leaky_relu(y, 0.1), Layer(width, kernel, dilation=dilation)), y
                )
            total = y if total is None else ops.add(total, y)
        x = ops.divide(total, 3)
    return ops.tanh(ops.conv(ops.leaky_relu(x, 0.01), Layer(1, 7)))


@dataclass(frozen=True)
class Network:
    name: str
    build: Callable[[Ops, Any], Any]
    x: tuple[int, ...]  # Channels first.
    group = "networks"
    modes = ("forward", "training")

    def with_batch_times(self, factor: int) -> "Network":
        return Network(self.name, self.build, (self.x[0] * factor, *self.x[1:]))


NETWORKS = [
    Network("resnet18_b1", resnet18, (1, 3, 224, 224)),
    Network("resnet18_b8", resnet18, (8, 3, 224, 224)),
    Network("mobilenet_v2_b1", mobilenet_v2, (1, 3, 224, 224)),
    Network("mobilenet_v2_b8", mobilenet_v2, (8, 3, 224, 224)),
    Network("unet", unet, (1, 3, 128, 128)),
    Network("hifigan_v3", hifigan_v3, (1, 80, 128)),
]
