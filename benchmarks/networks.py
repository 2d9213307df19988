"""Whole models with random weights, with their norms, dense layers and resizes, for any library."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol


class Layer(NamedTuple):
    outputs: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    bias: bool = True

    @property
    def padding(self) -> int:
        if self.transposed or self.kernel == self.stride:
            return (self.kernel - self.stride) // 2
        return self.dilation * (self.kernel - 1) // 2


class Ops(Protocol):
    """A library's layers. Each takes the next of the model's parameters."""

    def conv(self, x: Any, layer: Layer) -> Any: ...
    def dense(self, x: Any, outputs: int) -> Any: ...
    def batch_norm(self, x: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int) -> Any: ...
    def layer_norm(self, x: Any) -> Any: ...
    def activate(self, x: Any, name: str, *slope: float) -> Any: ...
    def max_pool(self, x: Any, kernel: int, stride: int) -> Any: ...
    def avg_pool(self, x: Any, kernel: int) -> Any: ...
    def global_mean(self, x: Any) -> Any: ...
    def upsample(self, x: Any, factor: int, method: str) -> Any: ...
    def concatenate(self, x: Any, y: Any) -> Any: ...


def _normed(ops: Ops, x: Any, layer: Layer, activation: str | None = None) -> Any:
    y = ops.batch_norm(ops.conv(x, layer._replace(bias=False)))
    return ops.activate(y, activation) if activation else y


def _resnet_stages(ops: Ops, x: Any, widths: tuple[int, ...]) -> list[Any]:
    x = ops.max_pool(_normed(ops, x, Layer(widths[0], 7, 2), "relu"), 3, 2)
    stages: list[Any] = []
    for width in widths:
        for stride in (2 if stages else 1, 1):
            y = _normed(ops, _normed(ops, x, Layer(width, 3, stride), "relu"), Layer(width, 3))
            shortcut = x if stride == 1 else _normed(ops, x, Layer(width, 1, stride))
            x = ops.activate(y + shortcut, "relu")
        stages.append(x)
    return stages


def resnet18(ops: Ops, x: Any) -> Any:
    return ops.dense(ops.global_mean(_resnet_stages(ops, x, (64, 128, 256, 512))[-1]), 1000)


def mobilenet_v2(ops: Ops, x: Any) -> Any:
    x, width = _normed(ops, x, Layer(32, 3, 2), "relu6"), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, blocks, stride in stages:
        for block in range(blocks):
            hidden = width * (1 if outputs == 16 else 6)
            y = x if hidden == width else _normed(ops, x, Layer(hidden, 1), "relu6")
            y = _normed(ops, y, Layer(hidden, 3, 1 if block else stride, groups=hidden), "relu6")
            y = _normed(ops, y, Layer(outputs, 1))
            x, width = x + y if block else y, outputs
    return ops.dense(ops.global_mean(_normed(ops, x, Layer(1280, 1), "relu6")), 1000)


def efficientnet_v2(ops: Ops, x: Any) -> Any:
    """The B0 size. Its early blocks are dense, and its late ones squeeze and excite."""
    x, width = _normed(ops, _normed(ops, x, Layer(32, 3, 2), "silu"), Layer(16, 3), "silu"), 16
    stages = [(4, 32, 2, 2), (4, 48, 2, 2), (4, 96, 3, 2), (6, 112, 5, 1), (6, 192, 8, 2)]
    for expansion, outputs, blocks, first_stride in stages:
        for block in range(blocks):
            hidden, stride = width * expansion, 1 if block else first_stride
            if outputs < 96:
                y = _normed(ops, x, Layer(hidden, 3, stride), "silu")
            else:
                y = _normed(ops, x, Layer(hidden, 1), "silu")
                y = _normed(ops, y, Layer(hidden, 3, stride, groups=hidden), "silu")
                squeezed = ops.activate(ops.conv(ops.global_mean(y), Layer(width // 4, 1)), "silu")
                y = y * ops.activate(ops.conv(squeezed, Layer(hidden, 1)), "sigmoid")
            y = _normed(ops, y, Layer(outputs, 1))
            x, width = x + y if block else y, outputs
    return ops.dense(ops.global_mean(_normed(ops, x, Layer(1280, 1), "silu")), 1000)


def convnext_femto(ops: Ops, x: Any) -> Any:
    x = ops.layer_norm(ops.conv(x, Layer(48, 4, 4)))
    for width, blocks in [(48, 2), (96, 2), (192, 6), (384, 2)]:
        if width > 48:
            x = ops.conv(ops.layer_norm(x), Layer(width, 2, 2))
        for _ in range(blocks):
            mixed = ops.layer_norm(ops.conv(x, Layer(width, 7, groups=width)))
            x = x + ops.dense(ops.activate(ops.dense(mixed, 4 * width), "gelu"), width)
    return ops.dense(ops.layer_norm(ops.global_mean(x)), 1000)


def unet(ops: Ops, x: Any) -> Any:
    def block(x: Any, width: int) -> Any:
        return _normed(ops, _normed(ops, x, Layer(width, 3), "relu"), Layer(width, 3), "relu")

    skips = {}
    for width in (32, 64, 128):
        skips[width] = block(x, width)
        x = ops.max_pool(skips[width], 2, 2)
    x = block(x, 256)
    for width in (128, 64, 32):
        x = ops.conv(x, Layer(width, 2, 2, transposed=True))
        x = block(ops.concatenate(skips[width], x), width)
    return ops.conv(x, Layer(2, 1))


def latent_decoder(ops: Ops, x: Any) -> Any:
    """As in a diffusion model's autoencoder: group norms, SiLU and nearest upsampling."""

    def half_block(x: Any, width: int) -> Any:
        return ops.conv(ops.activate(ops.group_norm(x, 16), "silu"), Layer(width, 3))

    x = ops.conv(x, Layer(128, 3))
    for width in (128, 64, 32):
        if width < 128:
            x = ops.conv(ops.upsample(x, 2, "nearest"), Layer(width, 3))
        for _ in range(2):
            x = x + half_block(half_block(x, width), width)
    return half_block(x, 3)


def pyramid_segmenter(ops: Ops, x: Any) -> Any:
    """A half-width ResNet-18, whose stages are summed from the top down, and 19 classes."""
    *finer, x = (ops.conv(y, Layer(48, 1)) for y in _resnet_stages(ops, x, (32, 64, 128, 256)))
    for lateral in reversed(finer):
        x = lateral + ops.upsample(x, 2, "bilinear")
    x = ops.conv(_normed(ops, x, Layer(48, 3), "relu"), Layer(19, 1))
    return ops.upsample(x, 4, "bilinear")


def small_classifier(ops: Ops, x: Any) -> Any:
    for width in (24, 48, 96):
        x = ops.avg_pool(ops.activate(ops.conv(x, Layer(width, 3)), "relu"), 2)
    return ops.dense(ops.activate(ops.dense(ops.global_mean(x), 128), "relu"), 10)


def hifigan_v3(ops: Ops, x: Any) -> Any:
    def layer(x: Any, shape: Layer, slope: float = 0.1) -> Any:
        return ops.conv(ops.activate(x, "leaky_relu", slope), shape)

    x = ops.conv(x, Layer(256, 7))
    for width, stride in [(128, 8), (64, 8), (32, 4)]:
        x, branches = layer(x, Layer(width, 2 * stride, stride, transposed=True)), []
        for kernel, dilations in [(3, (1, 2)), (5, (2, 6)), (7, (3, 12))]:
            y = x
            for dilation in dilations:
                y = layer(y, Layer(width, kernel, dilation=dilation)) + y
            branches.append(y)
        x = sum(branches[1:], branches[0]) / 3
    return ops.activate(layer(x, Layer(1, 7), 0.01), "tanh")


@dataclass(frozen=True)
class Network:
    name: str
    build: Callable[[Ops, Any], Any]
    x: tuple[int, ...]  # Channels first.
    training_batch: int
    group = "models"
    modes = ("forward", "training")

    def with_batch_times(self, factor: int) -> "Network":
        batch, *rest = self.x
        return replace(self, x=(batch * factor, *rest), training_batch=self.training_batch * factor)


NETWORKS = [
    Network("resnet18", resnet18, (1, 3, 224, 224), 8),
    Network("mobilenet_v2", mobilenet_v2, (1, 3, 224, 224), 4),
    Network("efficientnet_v2", efficientnet_v2, (1, 3, 192, 192), 4),
    Network("convnext_femto", convnext_femto, (1, 3, 224, 224), 4),
    Network("unet", unet, (1, 3, 128, 128), 2),
    Network("latent_decoder", latent_decoder, (1, 4, 32, 32), 2),
    Network("pyramid_segmenter", pyramid_segmenter, (1, 3, 256, 256), 2),
    Network("small_classifier", small_classifier, (64, 3, 32, 32), 64),
    Network("hifigan_v3", hifigan_v3, (1, 80, 128), 1),
]
