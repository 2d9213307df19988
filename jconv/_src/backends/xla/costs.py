"""What each formulation costs, counted in the products of a large matrix product."""

from math import prod

from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

COPY = 24  # A value that is written to memory and read again.
LOOP = 8  # A product in one of XLA's fused loops.
CLIFF = 200  # A product in a convolution for which XLA has no fast library call.
NARROW = 16  # A matrix product takes as long as one with this many columns.


def _products(p: Problem) -> int:
    return p.positions * p.weight_size


def of_direct(p: Problem) -> float:
    # A loop vectorizes along the innermost axis, which a few channels of a group do not fill.
    is_narrow = p.geometry.channels_last and max(p.x_channels, p.y_channels) > 1
    return LOOP * _products(p) * (2 if is_narrow else 1)


def of_matmul(p: Problem) -> float:
    windows = p.positions * p.window_values
    return windows * (max(p.y_channels, NARROW) + COPY * (p.geometry.taps > 1))


def of_lax(p: Problem, target: Target) -> float:
    is_slow = {"cpu": _is_slow_on_a_cpu, "gpu": _is_slow_on_a_gpu}.get(target.platform)
    if is_slow is not None and is_slow(p):
        return CLIFF * _products(p)
    return _products(p) if target.platform == "cpu" else 0


def _is_slow_on_a_cpu(p: Problem) -> bool:
    g = p.geometry
    is_dense = g.groups == 1 and min(p.x_channels, p.y_channels) >= NARROW
    slides = p.op == "conv" or (g.unit_stride and (p.op == "data_grad" or is_dense))
    is_wide = g.groups == 1 or min(p.x_channels, p.y_channels) >= NARROW // 2
    return not (
        slides and is_wide and g.rank < 3 and p.sum_dtype == "float32" and g.taps > prod(g.stride)
    )


def _is_slow_on_a_gpu(p: Problem) -> bool:
    """As JAX's issue tracker reports. cuDNN has no convolution of over three axes."""
    g = p.geometry
    if g.rank > 3:
        return True
    if g.groups > 1 and p.x_channels == p.y_channels == 1:
        return p.op != "conv" or max(g.dilation) > 1
    thin = p.x_channels < 8 and (g.rank == 3 or g.taps <= prod(g.stride))
    return p.op == "data_grad" and not g.unit_stride and (g.rank == 1 or thin)
