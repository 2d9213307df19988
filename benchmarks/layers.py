"""Seeded random layers of every op family, drawn from what real models use."""

from math import prod

import numpy as np

from benchmarks.workloads import Workload

FAMILIES = {
    "dense": 7,
    "transposed": 4,
    "depthwise": 3,
    "grouped": 2,
    "patches": 2,
    "streaming": 1,
    "int8": 1,
}
CHANNELS = [1, 2, 3, 4, 8, 16, 24, 32, 32, 48, 64, 64, 96]
CHANNELS += [128, 128, 192, 256, 256, 384, 512, 768, 1024]
KERNELS = {
    1: [1, 2, 3, 3, 4, 5, 7, 8, 11, 16, 31, 64, 128],
    2: [1, 2, 3, 3, 3, 3, 4, 5, 7, 11],
    3: [1, 2, 3, 3, 5],
}
STRIDES = {1: [1, 1, 1, 2, 2, 4, 5, 8], 2: [1, 1, 1, 2, 2, 4], 3: [1, 1, 2]}
SIDES = {
    1: [50, 125, 256, 1000, 1500, 4096, 16000],
    2: [7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224],
    3: [4, 8, 12, 16, 32],
}


def _draw(rng: np.random.Generator, family: str) -> Workload | None:
    def pick(values: list) -> int:
        return values[rng.integers(len(values))]

    rank = 1 if family == "streaming" else pick([1, 1, 2, 2, 2, 3])
    batch, inputs, side = pick([1, 1, 2, 4, 8, 16, 32, 64]), pick(CHANNELS), pick(SIDES[rank])
    outputs = pick([inputs, inputs, min(2 * inputs, 1024), pick(CHANNELS)])
    kernel, stride = pick(KERNELS[rank]), pick(STRIDES[rank])
    dilation = pick([1, 1, 1, 1, 2, 3, 4]) if stride == 1 and kernel > 1 else 1
    groups = pick([2, 4, 8, 16, 32]) if family == "grouped" else 1
    if family == "depthwise" or (family in ("streaming", "int8") and rng.random() < 0.4):
        groups = outputs = inputs
    transposed = family == "transposed" or (
        family in ("depthwise", "grouped", "streaming") and rng.random() < 0.25
    )
    span = dilation * (kernel - 1) + 1
    if (
        inputs % groups
        or outputs % groups
        or span > side
        or stride > max(kernel, 2)
        or (transposed and stride > kernel)
    ):
        return None

    op = {"int8": "quant.conv", "patches": str(rng.choice(["unfold", "fold"]))}.get(family, "conv")
    op = "conv_transpose" if transposed else op
    options: dict = {"stride": stride, "dilation": dilation, "groups": groups}
    if family == "streaming":
        op = f"causal_{op}1d"
    else:
        options["padding"] = max(span - stride + (not transposed and stride > 1), 0) // 2
    x = [batch, inputs, *[side] * rank]
    weight = [inputs, outputs // groups] if transposed else [outputs, inputs // groups]
    windows = batch * (side if transposed else side // stride) ** rank
    values = prod(x) + windows * outputs * (stride**rank if transposed else 1)
    products = windows * prod(weight) * kernel**rank
    if family == "patches":
        del options["groups"]
        options["kernel_size"], values = [kernel] * rank, windows * inputs * kernel**rank
    # Keep layers that take about 0.2 to 20 ms, and on which plain lax ends within seconds.
    if not 1e5 < values < 6e6 or (
        family != "patches" and not 1e6 < products < (1e8 if groups == inputs else 1e9)
    ):
        return None
    kernel_shape = None if family == "patches" else [*weight, *[kernel] * rank]
    return Workload(
        f"{op} {x} {kernel_shape or ''} {options}", family, op, x, kernel_shape, options
    )


def random_layers(count: int, seed: int) -> list[tuple[Workload, bool, str]]:
    """Each layer with whether it is channels last, and its dtype."""
    rng, layers = np.random.default_rng(seed), []
    families = [family for family, share in FAMILIES.items() for _ in range(share)]
    for index in range(count):
        layer = None
        while layer is None:
            layer = _draw(rng, families[index % len(families)])
        layers.append(
            (layer, bool(rng.integers(2)), "bfloat16" if rng.random() < 0.25 else "float32")
        )
    return layers
