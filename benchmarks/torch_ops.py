"""Each workload in PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads import Workload

# float32 means float32 on a GPU too, as the benchmark asks of JAX.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def _function(row: Workload) -> Callable[..., Tensor]:
    options, flat = row.options, row.rank == 1
    if row.group == "resampling":
        return partial(getattr(functional, row.op), **options)
    window: dict[str, Any] = {
        "kernel_size": [1] * flat + row.kernel,
        "stride": [1] * flat + row.per_axis("stride"),
        "padding": [0] * flat + row.per_axis("padding"),
    }

    def unfold(x: Tensor) -> Tensor:
        x = x[:, :, None] if flat else x
        if "padding_mode" not in options:
            return functional.unfold(x, **window)
        x = functional.pad(x, [options["padding"]] * 4, options["padding_mode"])
        return functional.unfold(x, **{**window, "padding": 0})

    def fold(columns: Tensor) -> Tensor:
        return functional.fold(columns, (1,) * flat + tuple(row.x[2:]), **window).reshape(row.x)

    def causal_conv1d(x: Tensor, w: Tensor) -> Tensor:
        return functional.conv1d(functional.pad(x, (row.kernel[0] - 1, 0)), w, **options)

    def causal_conv1d_update(samples: Tensor, w: Tensor) -> Tensor:
        state, outputs = samples.new_zeros(*row.x[:2], row.kernel[0] - 1), []
        for x in samples:
            cells = torch.cat([state, x], 2)
            outputs.append(functional.conv1d(cells, w, **options))
            state = cells[..., 1:]
        return torch.stack(outputs)

    def namesake(*tensors: Tensor) -> Tensor:
        return getattr(functional, f"{row.op}{row.rank}d")(*tensors, **options)

    special: list[Callable[..., Tensor]] = [unfold, fold, causal_conv1d, causal_conv1d_update]
    return {function.__name__: function for function in special}.get(row.op, namesake)


def contestants(
    row: Workload, arrays: list[np.ndarray], cotangent: np.ndarray | None, device: str
) -> Iterator[tuple[str, Callable[[], list[Tensor]]]]:
    """A timed function for each memory format; with a cotangent, it also takes the gradients."""
    if row.op != "quant.conv":
        rank, grid = (
            1 if row.op == "fold" else row.rank,
            arrays[1] if row.op == "grid_sample" else None,
        )
        yield from in_each_format(_function(row), arrays, cotangent, device, rank, grid=grid)


def in_each_format(
    function: Callable[..., Tensor],
    arrays: list[np.ndarray],
    cotangent: np.ndarray | None,
    device: str,
    rank: int,
    fixed: int = 0,
    grid: np.ndarray | None = None,
) -> Iterator[tuple[str, Callable[[], list[Tensor]]]]:
    """The first `fixed` arrays get no gradient, and `grid` keeps its format."""
    formats = {"first": torch.contiguous_format}
    if rank > 1:
        formats["last"] = torch.channels_last if rank == 2 else torch.channels_last_3d

    def contestant(memory_format: torch.memory_format) -> Callable[[], list[Tensor]]:
        def place(array: np.ndarray) -> Tensor:
            tensor = torch.tensor(array.astype(np.float32), device=device)
            tensor = tensor.to(getattr(torch, array.dtype.name))
            is_image = array.ndim == rank + 2 and array is not grid
            return tensor.to(memory_format=memory_format) if is_image else tensor

        tensors = list(map(place, arrays))
        learned = [tensor.requires_grad_(cotangent is not None) for tensor in tensors[fixed:]]
        dy = None if cotangent is None else place(cotangent)

        def run() -> list[Tensor]:
            y = function(*tensors)
            gradients = () if dy is None else torch.autograd.grad(y, learned, dy)
            if device == "cuda":
                torch.cuda.synchronize()
            return [y, *gradients]

        return run

    for layout, memory_format in formats.items():
        yield layout, contestant(memory_format)
