"""Run an op on each device's share of arrays that the compiler shards."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jconv._src.compat.private import partitioning
from jconv._src.core.geometry import Ints, ceil_div
from jconv._src.primitives.halos import Division, Factors, Part, in_parts

_NO_MESH = jax.sharding.AbstractMesh((), ())


@dataclass(frozen=True)
class Sharing:
    """The factors of an op's axes that devices may share out."""

    factors: Sequence[Factors]  # The arrays', and then the result's. One that it lacks is summed.
    sizes: Mapping[str, int]  # The first has first pick of the mesh.
    # The factors of space, on which the arrays differ in length. Each gets a call, some cells, and
    # whether a part that reads beyond the ends of an array finds zeros.
    cuts: Mapping[str, Callable[[Any, range, bool], Part]] = field(default_factory=dict)
    # For sums across devices: a call without the epilogue, and what applies that afterwards.
    unfused: tuple[Any, Callable[..., Array]] | None = None

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(name for name in self.sizes if name not in self.factors[-1].values())

    def is_whole_axis(self, name: str, size: int) -> bool:
        return name in self.cuts or size == self.sizes[name]


def on_shards(
    run: Callable[..., Array], call: Any, arrays: Sequence[Array], shape: Ints, sharing: Sharing
) -> Array:
    """`run(call, *arrays)`, which has this shape, in a program that XLA has yet to partition."""
    shapes = [*(array.shape for array in arrays), shape]

    def run_here(call: Any, *arrays: Array) -> Array:
        return run(replace(call, target=replace(call.target, partitioned=False)), *arrays)

    def partition(mesh: Any, types: Any, result: Any) -> tuple[Any, ...]:
        placed = _placement(mesh, [kind.sharding.spec for kind in types], shapes, sharing)
        counts = {name: prod(mesh.shape[axis] for axis in axes) for name, axes in placed.items()}
        names = [
            [own.get(axis, "") for axis in range(len(sizes))]
            for own, sizes in zip(sharing.factors, shapes, strict=True)
        ]
        *inputs, output = (NamedSharding(mesh, jax.P(*map(placed.get, own))) for own in names)
        tile = [ceil_div(n, counts.get(name, 1)) for n, name in zip(shape, names[-1], strict=True)]
        across = tuple(axis for name in sharing.summed for axis in placed.get(name, ()))
        own_call, finish = sharing.unfused if across and sharing.unfused else (call, None)
        made = jax.ShapeDtypeStruct(tile, own_call.dtype if finish else result.dtype)
        uneven = {
            name
            for own, sizes in zip(names, shapes, strict=True)
            for name, size in zip(own, sizes, strict=True)
            if size % counts.get(name, 1)
        }
        unlike = {name: placed[name] for name in placed if name in sharing.cuts or name in uneven}

        def cut(call: Any, name: str, cells: range) -> Part:
            own = sharing.cuts.get(name)
            return own(call, cells, name not in uneven) if own else Part(call)

        division = Division(mesh, unlike, sharing.sizes, cut)

        def shard(*arrays: Array) -> Array:
            with jax.sharding.use_abstract_mesh(_NO_MESH):  # A shard is not to be sharded again.
                if unlike:
                    share = in_parts(run_here, own_call, arrays, made, sharing.factors, division)
                else:
                    share = run_here(own_call, *arrays)
                share = lax.psum(share, across) if across else share
                return finish(share, *arrays) if finish else share

        return mesh, shard, output, tuple(inputs)

    partitioned = partitioning().custom_partitioning(lambda *arrays: run_here(call, *arrays))
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=_rule(shapes, sharing),
    )
    return partitioned(*arrays)


def _rule(shapes: Sequence[Ints], sharing: Sharing) -> Any:
    """By which the compiler passes a sharding on from array to array."""
    sharded, fresh = partitioning(), (f"f{n}" for n in itertools.count())
    whole, stated = [], dict(sharing.sizes)

    def of_axis(name: str | None, size: int) -> Any:
        if name is not None and sharing.is_whole_axis(name, size):
            stated.pop(name, None)
            return name
        whole.append(rest := next(fresh))
        if name is None:
            return rest
        stated[rest] = size // sharing.sizes[name]
        return sharded.CompoundFactor(name, rest)

    *inputs, output = (
        sharded.ArrayMapping(*(of_axis(own.get(axis), size) for axis, size in enumerate(shape)))
        for own, shape in zip(sharing.factors, shapes, strict=True)
    )
    options: dict[str, Any] = stated
    return sharded.SdyShardingRule(
        tuple(inputs),
        (output,),
        reduction_factors=sharing.summed,
        need_replication_factors=tuple(whole),
        **options,
    )


def _placement(
    mesh: Any, specs: Sequence[Any], shapes: Sequence[Ints], sharing: Sharing
) -> dict[str, tuple[str, ...]]:
    """The mesh axes of each factor: those on which some operand has it.

    One that shares an axis with another must be divided evenly.
    """
    in_compounds = {
        name
        for own, shape in zip(sharing.factors, shapes, strict=True)
        for axis, name in own.items()
        if not sharing.is_whole_axis(name, shape[axis])
    }
    placed: dict[str, tuple[str, ...]] = {}
    operands = list(zip(specs, sharing.factors, strict=False))
    for (name, size), (spec, own) in itertools.product(sharing.sizes.items(), operands):
        for axes in (axes for axis, axes in enumerate(spec) if axes and own.get(axis) == name):
            axes = axes if isinstance(axes, tuple) else (axes,)
            is_free = set(axes).isdisjoint(itertools.chain(*placed.values()))
            is_even = size % prod(mesh.shape[axis] for axis in axes) == 0
            if is_free and (is_even or name not in in_compounds):
                placed.setdefault(name, axes)
    return placed
