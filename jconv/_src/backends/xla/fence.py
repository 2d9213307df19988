"""Keep XLA from fusing a loop with its neighbours."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

from jconv._src import compat
from jconv._src.core.geometry import Ints
from jconv._src.core.layouts import permute
from jconv._src.core.target import Target


def fenced(target: Target, compute: Callable[..., Array], *operands: Array) -> Array:
    """Run `compute` as a loop of its own, with its operands and its result in memory.

    On a CPU, fusion can recompute a producer at every tap, and a reshape fused into a loop puts
    integer divisions inside it. Unless its layout is pinned, a transpose only relabels axes, and
    the copy happens later. Pinned layouts neither shard nor export.
    """

    def pinned(*operands: Array) -> Array:
        result = compute(*operands)
        return compat.pin_row_major(result) if target.is_one_cpu else result

    traced = jax.jit(pinned)
    result = traced.eval_shape(*operands)

    def on_cpu(*operands: Array) -> Array:
        if compat.BARRIERS_STOP_FUSION:
            return lax.optimization_barrier(traced(*lax.optimization_barrier(operands)))
        always = lax.optimization_barrier(np.True_)
        return lax.cond(always, traced, lambda *_: lax.full_like(result, 0), *operands)

    return lax.platform_dependent(*operands, cpu=on_cpu, default=traced)


def fenced_permute(
    target: Target, array: Array, source: str, order: str, shape: Ints | None = None
) -> Array:
    """Permute behind a fence, after a reshape to `shape` that would cost a copy outside it."""
    return fenced(target, lambda: permute(array.reshape(shape or array.shape), source, order))
