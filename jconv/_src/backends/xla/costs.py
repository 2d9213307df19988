"""What XLA's formulations cost.

Among each other they count in the products of a large matrix product, and against a native kernel
in elapsed cycles.
"""

from math import inf, prod

import jax.numpy as jnp
import numpy as np

from jconv._src import compat
from jconv._src.core import rates
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import FUNCTIONS
from jconv._src.core.maps import MapProblem
from jconv._src.core.pooling import PoolProblem
from jconv._src.core.problem import Problem
from jconv._src.core.resampling import ResampleProblem
from jconv._src.core.target import Cpu, Target
from jconv._src.core.warping import IndexedProblem


def _products(p: Problem) -> int:
    return p.positions * p.weight_size


def of_direct(p: Problem) -> float:
    # A loop vectorizes along the innermost axis, which a few channels of a group do not fill.
    is_narrow = p.geometry.channels_last and max(p.x_channels, p.y_channels) > 1
    return rates.XLA_LOOP * _products(p) * (2 if is_narrow else 1)


def of_matmul(p: Problem) -> float:
    windows = p.positions * p.window_values
    return windows * (max(p.y_channels, rates.XLA_NARROW) + rates.XLA_COPY * (p.geometry.taps > 1))


def of_lax(p: Problem, target: Target) -> float:
    is_slow = {"cpu": _is_slow_on_a_cpu, "gpu": _is_slow_on_a_gpu}.get(target.platform)
    if is_slow is not None and is_slow(p):
        return rates.XLA_CLIFF * _products(p)
    return _products(p) if target.platform == "cpu" else 0


def is_matrix_product(p: Problem) -> bool:
    return p.geometry.taps == p.geometry.groups == 1 and p.geometry.unit_stride


def looped_cycles(p: Problem, is_certain: bool) -> float:
    """Of a convolution inside a loop on a CPU, where XLA writes it out as plain code.

    Elsewhere XLA calls a library, which has the price of a call too, and is slower than a kernel.
    """
    # It multiplies the zeros that stand between the cells of a data gradient too.
    products = _products(p) * (prod(p.geometry.stride) if p.op == "data_grad" else 1)
    if is_matrix_product(p):
        return rates.XLA_MATRIX_CYCLES * products
    if is_certain and _is_stencil(p):  # Outside a loop after all, it would be 60 times slower.
        return rates.XLA_VECTOR_CYCLES * products
    is_cliff = products > rates.XLA_SMALL_PRODUCTS and _is_slow_on_a_cpu(p)
    return inf if is_cliff else rates.XLA_SCALAR_CYCLES * products


def _is_stencil(p: Problem) -> bool:
    """A short window that needs no bounds checks, on a few channels that lie apart."""
    g, channels = p.geometry, p.geometry.groups * max(p.x_channels, p.y_channels)
    padding = g.mirrored().padding if p.op == "data_grad" else g.padding
    return (
        (compat.VECTORIZES_ANY_STENCIL or g.rank == 1)
        and p.op != "weight_grad"
        and g.unit_stride
        and max(map(max, padding)) <= 0
        and channels <= (1 if g.channels_last else 4)
        and p.x_channels * g.taps <= rates.XLA_UNROLLED_TERMS
    )


def pooling_cycles(p: PoolProblem) -> float:
    """On a CPU."""
    pooling, cells, windows = p.pooling, prod(p.image_shape), prod(p.windows_shape)
    streaming = (cells + windows) * p.dtype.itemsize / rates.BYTES_PER_CYCLE / rates.USUAL_WORKERS
    if pooling.is_max and p.op == "spread":
        return streaming + windows * pooling.taps * rates.XLA_SCATTER_CYCLES * len(pooling.spans)
    if p.op == "spread" and pooling.tiles_the_image:
        return streaming + cells * rates.XLA_SCALAR_CYCLES
    results = prod(p.result_shape)
    # The library has no maximum that keeps a NaN, no uneven windows and no strided gradient.
    is_plain = pooling.reduction == "max" or any(
        span.shares > 1 or (p.op == "spread" and span.stride > 1) for span in pooling.spans
    )
    per_tap = 2 * rates.XLA_SCALAR_CYCLES if is_plain else 1 / rates.XLA_TAPS_PER_CYCLE
    return max(streaming, results * (rates.XLA_WINDOW_CYCLES + pooling.taps * per_tap))


def gathering_cycles(p: ResampleProblem | IndexedProblem) -> float:
    """On a CPU."""
    return (p.products + prod(p.result_shape)) * rates.XLA_SCATTER_CYCLES


def matrix_cycles(
    rows: int, columns: int, terms: int, dtype: np.dtype, transposes: bool, cpu: Cpu
) -> float:
    """Its library is near the peak rate. It copies a first operand that it must transpose."""
    lanes = cpu.vector_bytes // accumulation_dtype(dtype).itemsize
    products = rows * columns * terms / (lanes * rates.FMA_PER_CYCLE * rates.USUAL_WORKERS)
    copying = rows * terms * transposes * rates.XLA_TRANSPOSE_CYCLES
    return rates.XLA_LIBRARY_CYCLES + products + copying


def map_cycles(p: MapProblem, cpu: Cpu) -> float:
    f, rank, lanes = p.formula, len(p.shape), min(rates.USUAL_LANES, cpu.vector_bytes // 4)
    moved = sum(jnp.dtype(o.dtype).itemsize for o in f.operands if len(o.axes) == rank)
    moved += sum(2 * jnp.dtype(r.dtype).itemsize for r in f.results if not r.summed)
    shared = p.size * (moved / rates.STREAMED_BYTES_PER_CYCLE + f.cycles / lanes)
    shared /= rates.USUAL_WORKERS if shared > rates.WAKE_CYCLES else 1
    sums = sum(bool(result.summed) for result in f.results)
    functions = sum(term.op in FUNCTIONS for term in f.terms)
    slowly = p.size * (sums * rates.XLA_SUM_CYCLES + functions * rates.XLA_FUNCTION_CYCLES)
    return shared + slowly + len(f.results) * rates.CALL_CYCLES


def _is_slow_on_a_cpu(p: Problem) -> bool:
    g = p.geometry
    is_dense = g.groups == 1 and min(p.x_channels, p.y_channels) >= rates.XLA_NARROW
    slides = p.op == "conv" or (g.unit_stride and (p.op == "data_grad" or is_dense))
    is_wide = g.groups == 1 or min(p.x_channels, p.y_channels) >= rates.XLA_NARROW // 2
    return not (
        slides and is_wide and g.rank < 3 and p.sum_dtype == "float32" and g.taps > prod(g.stride)
    )


def _is_slow_on_a_gpu(p: Problem) -> bool:
    """As JAX's issue tracker reports. cuDNN has no convolution of over three axes."""
    g = p.geometry
    if g.rank > 3:
        return True
    if g.groups > 1 and p.x_channels == p.y_channels == 1:
        is_small = max(g.kernel) <= 7 and g.taps <= 7 * 7
        return is_small and (p.op != "conv" or max(g.dilation) > 1)
    thin = p.x_channels < 8 and (g.rank == 3 or g.taps <= prod(g.stride))
    return p.op == "data_grad" and not g.unit_stride and (g.rank == 1 or thin)
