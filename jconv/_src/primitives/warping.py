"""Reading an image at points.

Its adjoint is the same op transposed, and its derivative in the points is the same op with
differentiated weights. So it is closed under differentiation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src.backends.xla import resampling as in_xla
from jconv._src.backends.xla.arrays import total
from jconv._src.compat.primitives import Curved
from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.geometry import with_item
from jconv._src.core.warping import SlopeProblem, Warp, WarpProblem
from jconv._src.primitives.linear_op import LinearOp, MappedAxes
from jconv._src.primitives.sampling import SamplingCall, in_the_batch, sampled_shape


@dataclass(frozen=True, kw_only=True)
class WarpCall(SamplingCall):
    warp: Warp

    def problem(self, *arrays: Any) -> WarpProblem:
        (x, points), warp = arrays, self.warp
        cells, rest = prod(warp.size) if warp.transposed else points.shape[1], (x.dtype, self.dtype)
        return WarpProblem(
            x.shape, cells, warp.channels_last, *rest, self.epilogue, warp, points.shape[1]
        )

    def shared_axes(self, p: WarpProblem) -> list[Sequence[int]]:
        return [(0, p.channel_axis), (0,), (0, p.channel_axis)]

    @property
    def transposed(self) -> bool:
        return self.warp.transposed

    @property
    def fuses(self) -> bool:
        return not self.transposed


def _vmapped_warp(call: WarpCall, arrays: Sequence[Array], axes: MappedAxes) -> tuple[Array, int]:
    if axes[0] is not None or axes[1] is None or call.transposed:
        return in_the_batch(warp, call, arrays, axes), 0
    points = jnp.moveaxis(arrays[1], axes[1], 1)  # More points read the same image.
    values, axis = warp(call, arrays[0], lax.collapse(points, 1, 3)), 2 - call.warp.channels_last
    return values.reshape(*values.shape[:axis], *points.shape[1:3], *values.shape[axis + 1 :]), axis


def _by_slopes(call: WarpCall, moves: Array, x: Array, points: Array) -> Array:
    """The tangent of the result, from that of the points."""
    terms, dtype = [], accumulation_dtype(call.dtype)
    for axis in range(len(call.warp.size)):
        slope = partial(warp, replace(call, warp=call.warp.derived(axis), dtype=dtype))
        move = jnp.expand_dims(lax.index_in_dim(moves, axis, 2, False), 1 + call.warp.channels_last)
        terms.append(slope(x * move, points) if call.transposed else slope(x, points) * move)
    return total(terms).astype(call.dtype)


def _moving_points(_: int, call: WarpCall, moves: Array, x: Array, points: Array) -> Array:
    if call.transposed or jnp.iscomplexobj(x):
        return _by_slopes(call, moves, x, points)
    return moved(call, moves, x, points)


def _plain_warp(call: WarpCall, x: Array, points: Array) -> Array:
    return in_xla.warp(call.problem(x, points), call.target, x, points).astype(call.dtype)


@partial(
    LinearOp,
    result_shape=sampled_shape,
    vmapped=_vmapped_warp,
    linear=[True, False],
    curved=Curved(_moving_points, _plain_warp),
)
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def warp(call: WarpCall, x: Array, points: Array) -> Array:
    return call.run(x, points)


def _warp_backward(call: WarpCall, operands: Sequence[Array], cotangent: Array) -> tuple[Any, ...]:
    (x, points), adjoint = operands, replace(call.warp, transposed=not call.transposed)
    call = replace(call, warp=adjoint, dtype=accumulation_dtype(x.dtype))
    return warp(call, cotangent, points).astype(x.dtype), None


warp.defvjp(lambda call, *arrays: (warp(call, *arrays), arrays), _warp_backward)


# The tangent in the points is an op of its own, so that its adjoint can be one kernel.


@dataclass(frozen=True, kw_only=True)
class SlopeCall(WarpCall):
    arity = 3

    def problem(self, *arrays: Any) -> SlopeProblem:
        return SlopeProblem(**vars(super().problem(*arrays[:2])))

    def shared_axes(self, p: WarpProblem) -> list[Sequence[int]]:
        return [(0,)] * 4

    @property
    def fuses(self) -> bool:
        return False


def _by_warps(call: SlopeCall, x: Array, points: Array, cotangent: Array) -> Array:
    own = WarpCall(**vars(call))
    return jax.linear_transpose(lambda moves: _by_slopes(own, moves, x, points), points)(cotangent)[
        0
    ]


def _as_made_of_warps(composed: Callable[..., Array], **options: Any) -> Callable[..., LinearOp]:
    """For an op that is `composed` in every transformation but its transpose."""

    def tangent(index: int, call: Any, tangent: Array, *arrays: Array) -> Array:
        def of_one(array: Array) -> Array:
            return composed(call, *with_item(arrays, index, array))

        return jax.jvp(of_one, (arrays[index],), (tangent,))[1]

    def wrap(rule: jax.custom_vjp) -> LinearOp:
        def vmapped(call: Any, arrays: Sequence[Array], axes: MappedAxes) -> tuple[Array, int]:
            return in_the_batch(op, call, arrays, axes), 0

        op = LinearOp(rule, vmapped=vmapped, curved=Curved(tangent, composed), **options)
        return op

    return wrap


@_as_made_of_warps(
    _by_slopes,
    linear=[True, False, False],
    result_shape=lambda call, _, *shapes: sampled_shape(call, *shapes),
)
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def moved(call: WarpCall, moves: Array, x: Array, points: Array) -> Array:
    return _by_slopes(call, moves, x, points)


@_as_made_of_warps(_by_warps, linear=[False, False, True], result_shape=sampled_shape)
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def slopes(call: SlopeCall, x: Array, points: Array, cotangent: Array) -> Array:
    return call.run(x, points, cotangent)


def _moved_backward(call: WarpCall, operands: Sequence[Array], cotangent: Array) -> tuple[Any, ...]:
    x, points = operands
    adjoint = replace(SlopeCall(**vars(call)), dtype=points.dtype, name=f"{call.name}_grad_grid")
    return slopes(adjoint, x, points, cotangent.astype(points.dtype)), None, None


moved.defvjp(lambda call, moves, *rest: (moved(call, moves, *rest), rest), _moved_backward)
slopes.defvjp(
    lambda call, *arrays: (slopes(call, *arrays), arrays[:2]),
    lambda call, rest, moves: (None, None, moved(WarpCall(**vars(call)), moves, *rest)),
)
