"""The layers that are timed, and their inputs."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

DECODE_STEPS = 64
# x's scale and zero point, and the result's zero point, in the int8 rows.
X_SCALE, X_ZERO, OUT_ZERO = np.float32(0.02), 3, -5


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    op: str
    x: list[int]  # For fold, the shape of the result.
    weight: list[int] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def kernel(self) -> list[int]:
        return self.options["kernel_size"] if self.weight is None else self.weight[2:]

    @property
    def groups(self) -> int:
        return self.options.get("groups", 1)

    @property
    def modes(self) -> tuple[str, ...]:
        inference_only = self.op in ("quant.conv", "causal_conv1d_update")
        return ("forward",) if inference_only else ("forward", "training")

    def per_axis(self, option: str) -> list[int]:
        return [self.options.get(option, int(option in ("stride", "dilation")))] * self.rank

    def with_batch_times(self, factor: int) -> "Workload":
        return replace(self, x=[self.x[0] * factor, *self.x[1:]])

    def scales(self) -> tuple[np.ndarray, np.float32]:
        """For an int8 row: the weight's scale per channel, and one that spreads the result."""
        assert self.weight is not None
        per_channel = np.linspace(0.005, 0.01, self.weight[0], dtype=np.float32)
        return per_channel, np.float32(0.02 * np.sqrt(np.prod(self.weight[1:])))

    def input_types(self, dtype: str = "float32") -> list[tuple[list[int], np.dtype]]:
        """The shape and dtype of each array, channels first and in PyTorch's weight layout."""
        shapes = [self.x] if self.weight is None else [self.x, self.weight]
        if self.op == "fold":
            padded = np.add(self.x[2:], 2 * self.options.get("padding", 0))
            spans = np.subtract(self.kernel, 1) * self.per_axis("dilation") + 1
            grid = (padded - spans) // self.per_axis("stride") + 1
            shapes = [[self.x[0], self.x[1] * math.prod(self.kernel), int(grid.prod())]]
        if self.op == "grid_sample":
            shapes.append([self.x[0], *self.x[2:], self.rank])
        if self.op == "causal_conv1d_update":
            shapes[0] = [DECODE_STEPS, *self.x]
        return [
            (shape, jnp.dtype("int8" if self.op == "quant.conv" else dtype)) for shape in shapes
        ]

    def inputs(self, dtype: str = "float32") -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        arrays = [
            rng.integers(-127, 128, shape, np.int8)
            if kind == np.int8
            else rng.standard_normal(shape, np.float32).astype(kind)
            for shape, kind in self.input_types(dtype)
        ]
        if self.op == "grid_sample":
            arrays[1] = _smooth_flow(rng, self.x[0], self.x[2:]).astype(dtype)
        return arrays


def _smooth_flow(rng: np.random.Generator, batch: int, size: list[int]) -> np.ndarray:
    """A grid that moves each cell by up to a twentieth of the image, in a few long waves."""
    axes = np.meshgrid(*((np.arange(n) * 2 + 1) / n - 1 for n in size), indexing="ij")
    points = np.stack(axes[::-1], -1)
    waves = [points @ rng.uniform(-4, 4, (len(size),) * 2) + 1 for _ in range(batch)]
    return points + np.sin(waves) / 10


def layers() -> list[Workload]:
    rows = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return [Workload(**row) for row in rows]


def select(labels: list[str], rows: Sequence[Any]) -> list[Any]:
    """The rows with these names or groups; all of them for none."""
    if unknown := set(labels) - {label for row in rows for label in (row.name, row.group)}:
        raise SystemExit(f"No such row or group: {', '.join(sorted(unknown))}")
    return [row for row in rows if not labels or row.name in labels or row.group in labels]
