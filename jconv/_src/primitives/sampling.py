"""Resampling by known taps, whose adjoint is the same op transposed; and unpooling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.core.dtypes import accumulation_dtype
from jconv._src.core.formula import IDENTITY, Formula
from jconv._src.core.geometry import Ints
from jconv._src.core.plan import Plan
from jconv._src.core.resampling import MAX_AXES, ResampleProblem, Resampling, Taps
from jconv._src.core.warping import IndexedProblem
from jconv._src.options import Options
from jconv._src.planning.choice import choose_sampling
from jconv._src.primitives.halos import Part
from jconv._src.primitives.linear_op import Call, LinearOp, MappedAxes
from jconv._src.primitives.shards import Sharing, on_shards


@dataclass(frozen=True, kw_only=True)
class SamplingCall(Call, ABC):
    options: Options
    epilogue: Formula = IDENTITY  # Only the compiler gives it one.

    arity: ClassVar[int] = 2  # Without the epilogue's operands.

    @abstractmethod
    def problem(self, *arrays: Any) -> Any: ...

    @abstractmethod
    def shared_axes(self, p: Any) -> list[Sequence[int]]:
        """For each operand and then the result, the axes that devices may share out."""

    def cuts(self) -> dict[int, Callable[..., Part]]:
        """For those of them on which it reads a neighbour's cells."""
        return {}

    @property
    def transposed(self) -> bool:
        return False

    @property
    def fuses(self) -> bool:
        """Whether its kernel finishes each cell at one time."""
        return False

    def plan(self, problem: Any) -> Plan:
        return choose_sampling(problem, self.target, self.options)

    def run(self, *arrays: Array) -> Array:
        p = self.problem(*arrays[: self.arity])
        plan = self.plan(p)
        if plan.backend != "native":
            sums = plan.recipe(p, self.target, *arrays[: self.arity])
            result = self.epilogue.evaluate(sums, *arrays[self.arity :])[0]
        elif self.target.partitioned:
            result = self._run_on_shards(p, arrays)
        else:
            result = plan.recipe(p, self.target, *arrays)
        chex.assert_shape(result, p.result_shape)
        return result.astype(self.dtype)

    def _run_on_shards(self, p: Any, arrays: Sequence[Array]) -> Array:
        *operands, result = ({axis: f"a{axis}" for axis in axes} for axes in self.shared_axes(p))
        extras = [
            {n: result[axis] for n, axis in enumerate(operand.axes) if axis in result}
            for operand in self.epilogue.operands
        ]
        sizes = {name: p.result_shape[axis] for axis, name in result.items()}
        cuts = {result[axis]: cut for axis, cut in self.cuts().items()}
        sharing = Sharing([*operands, *extras, result], sizes, cuts)
        return on_shards(SamplingCall.run, self, arrays, p.result_shape, sharing)


def sampled_shape(call: SamplingCall, *shapes: Ints) -> Ints:
    return call.problem(*(jax.ShapeDtypeStruct(s, call.dtype) for s in shapes)).result_shape


@dataclass(frozen=True, kw_only=True)
class ResampleCall(SamplingCall):
    resampling: Resampling

    arity = 1

    def problem(self, *arrays: Any) -> ResampleProblem:
        (x,) = arrays
        return ResampleProblem(self.resampling, x.shape, x.dtype, self.dtype, self.epilogue)

    def shared_axes(self, p: ResampleProblem) -> list[Sequence[int]]:
        return [range(len(p.source_shape))] * 2

    def cuts(self) -> dict[int, Callable[..., Part]]:
        return {axis: partial(_resampled_part, axis) for axis in self.resampling.taps}

    @property
    def transposed(self) -> bool:
        return self.resampling.transposed

    @property
    def fuses(self) -> bool:
        return True


def _resampled_part(axis: int, call: ResampleCall, results: range, _: bool) -> Part:
    taps, axes = call.resampling.taps, call.resampling.axes
    taps[axis], cells = taps[axis].part(results)
    resampling = Resampling(axes.start, tuple(map(taps.get, axes)))
    return Part(replace(call, resampling=resampling), {0: cells})


def resampled(
    name: str, x: Array, taps: Mapping[int, Taps], dtype: np.dtype, options: Options
) -> Array:
    """With these taps on each of any axes."""
    if not taps:
        return x.astype(dtype)
    first = min(taps)
    later = {axis: own for axis, own in taps.items() if axis >= first + MAX_AXES}
    axes = range(first, max(taps.keys() - later.keys()) + 1)
    resampling = Resampling(first, tuple(map(taps.get, axes)))
    made = accumulation_dtype(dtype) if later else dtype
    call = ResampleCall(dtype=made, name=name, options=options, resampling=resampling)
    return resampled(name, resample(call, x), later, dtype, options)


def _vmapped_resample(
    call: ResampleCall, arrays: Sequence[Array], axes: MappedAxes
) -> tuple[Array, int]:
    assert axes[0] is not None
    resampling = replace(call.resampling, first_axis=call.resampling.first_axis + 1)
    return resample(replace(call, resampling=resampling), jnp.moveaxis(arrays[0], axes[0], 0)), 0


@partial(LinearOp, result_shape=sampled_shape, vmapped=_vmapped_resample, linear=[True])
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def resample(call: ResampleCall, x: Array) -> Array:
    return call.run(x)


def _resample_backward(call: ResampleCall, like: Array, cotangent: Array) -> tuple[Array]:
    resampling = replace(call.resampling, transposed=not call.transposed)
    return (resample(replace(call, resampling=resampling, dtype=like.dtype), cotangent),)


resample.defvjp(lambda call, x: (resample(call, x), x), _resample_backward)


def in_the_batch(op: LinearOp, call: Any, arrays: Sequence[Array], axes: MappedAxes) -> Array:
    pairs = list(zip(arrays, axes, strict=True))
    count = next(array.shape[axis] for array, axis in pairs if axis is not None)
    arrays = [lax.broadcast(a, (count,)) if n is None else jnp.moveaxis(a, n, 0) for a, n in pairs]
    result = op(call, *(lax.collapse(array, 0, 2) for array in arrays))
    return result.reshape(*arrays[0].shape[:2], *result.shape[1:])


@dataclass(frozen=True, kw_only=True)
class UnpoolCall(SamplingCall):
    cells: int
    channels_last: bool

    def problem(self, *arrays: Any) -> IndexedProblem:
        x = arrays[0]
        return IndexedProblem(x.shape, self.cells, self.channels_last, x.dtype, x.dtype, IDENTITY)

    def shared_axes(self, p: IndexedProblem) -> list[Sequence[int]]:
        return [(0, p.channel_axis)] * 3


def _vmapped_unpool(
    call: UnpoolCall, arrays: Sequence[Array], axes: MappedAxes
) -> tuple[Array, int]:
    return in_the_batch(unpool, call, arrays, axes), 0


@partial(LinearOp, result_shape=sampled_shape, vmapped=_vmapped_unpool, linear=[True, False])
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def unpool(call: UnpoolCall, x: Array, indices: Array) -> Array:
    return call.run(x, indices)


def _unpool_backward(call: UnpoolCall, indices: Array, cotangent: Array) -> tuple[Any, ...]:
    """As in PyTorch, values with one index all get its cotangent."""
    shares = jnp.take_along_axis(cotangent, indices, 2 - call.channels_last, mode="clip")
    return jnp.where((indices >= 0) & (indices < call.cells), shares, 0), None


unpool.defvjp(lambda call, x, indices: (unpool(call, x, indices), indices), _unpool_backward)
