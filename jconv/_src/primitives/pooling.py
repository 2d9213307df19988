"""Pooling: a sum and its adjoint; a maximum, its tangent, and the adjoint of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jconv._src.compat.primitives import define_primitive, define_tangent
from jconv._src.core.geometry import Ints, cells_read, windows_reading, with_item, within
from jconv._src.core.plan import Plan
from jconv._src.core.pooling import Pooling, PoolOp, PoolProblem
from jconv._src.options import Options
from jconv._src.planning.choice import choose_pooling
from jconv._src.planning.targets import target_of
from jconv._src.primitives.halos import Part
from jconv._src.primitives.linear_op import PREFIX, Call, LinearOp, MappedAxes, result_type
from jconv._src.primitives.shards import Sharing, on_shards


@dataclass(frozen=True, kw_only=True)
class PoolCall(Call):
    pooling: Pooling
    options: Options
    op: PoolOp = "pool"

    def problem(self, shape: Ints) -> PoolProblem:
        """For a first operand of this shape."""
        return PoolProblem(
            self.op, self.pooling, self.pooling.shape(shape, of_image=True), self.dtype
        )

    def plan(self, problem: PoolProblem) -> Plan:
        return choose_pooling(problem, self.target, self.options)


def pool(call: PoolCall, *arrays: Array) -> Array:
    """Any op of a pooling, on the operands that PoolOp lists."""
    if not call.pooling.is_max:
        return _sums(call, *arrays)
    if call.op == "find":
        return _maxima.bind(lax.stop_gradient(*arrays), call=call)
    return _maxima.bind(*arrays, call=call) if call.op == "pool" else _choices(call, *arrays)


def _run(call: PoolCall, *arrays: Array) -> Array:
    problem = call.problem(arrays[0].shape)
    plan = call.plan(problem)
    if plan.backend == "native" and call.target.partitioned:
        shape, names = problem.result_shape, {axis: f"a{axis}" for axis in range(arrays[0].ndim)}
        cuts = {names[axis]: partial(_part, n) for n, axis in enumerate(call.pooling.axes)}
        sizes = dict(zip(names.values(), shape, strict=True))
        return on_shards(
            _run, call, arrays, shape, Sharing([names] * (len(arrays) + 1), sizes, cuts)
        )
    result = plan.recipe(problem, call.target, *arrays)
    chex.assert_shape(result, problem.result_shape)
    return result


def _part(index: int, call: PoolCall, own: range, _: bool) -> Part:
    """`own` are cells of the result, on the axis of one span."""
    pooling, span = call.pooling, call.pooling.spans[index]
    steps = span.stride + span.overhang, span.stride, span.before
    windows = within(windows_reading(own, *steps), span.count) if call.op == "spread" else own
    cells = within(cells_read(windows, *steps), span.size)
    if call.op == "spread":  # To find a maximum takes its whole window.
        cells = (
            range(min(cells.start, own.start), max(cells.stop, own.stop)) if pooling.is_max else own
        )
    spans = with_item(pooling.spans, index, span.part(cells, windows))
    part = replace(call, pooling=replace(pooling, spans=spans))
    return (
        Part(part, {0: windows, 1: cells}, cells) if call.op == "spread" else Part(part, {0: cells})
    )


def _result_shape(call: PoolCall, shape: Ints, *_: Ints) -> Ints:
    return call.problem(shape).result_shape


def _vmapped(call: PoolCall, arrays: Sequence[Array], axes: MappedAxes) -> tuple[Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    count = next(array.shape[axis] for array, axis in pairs if axis is not None)
    arrays = [
        lax.broadcast(a, (count,)) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in pairs
    ]
    pooling = replace(call.pooling, first_axis=call.pooling.first_axis + 1)
    return pool(replace(call, pooling=pooling), *arrays), 0


def _adjoint(call: PoolCall, image: Sequence[Array], cotangent: Array) -> tuple[Any, ...]:
    op: PoolOp = "spread" if call.op != "spread" else "pick" if image else "pool"
    return pool(replace(call, op=op), cotangent, *image), *[None] * len(image)


def _linear(function: Callable[..., Array], linear: Sequence[bool]) -> LinearOp:
    op = LinearOp(
        jax.custom_vjp(function, nondiff_argnums=(0,)), _result_shape, _vmapped, linear=linear
    )
    op.defvjp(lambda call, first, *image: (op(call, first, *image), image), _adjoint)
    return op


def pool_sums(call: PoolCall, array: Array) -> Array:
    return _run(call, array)


def pool_choices(call: PoolCall, array: Array, image: Array) -> Array:
    return _run(call, array, image)


_sums, _choices = _linear(pool_sums, (True,)), _linear(pool_choices, (True, False))
_maxima = define_primitive(
    PREFIX + "pool_maxima",
    lambda x, *, call: result_type(
        x, _result_shape(call, x.shape), call.problem(x.shape).result_dtype
    ),
    lambda lowering, call, x: _run(replace(call, target=target_of(lowering)), x),
    lambda arrays, axes, *, call: _vmapped(call, arrays, axes),
)
define_tangent(_maxima, lambda call, tangent, x: pool(replace(call, op="pick"), tangent, x))
