"""Run a function on each device's share of arrays that the compiler shards."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jconv._src.compat.private import partitioning

_NO_MESH = jax.sharding.AbstractMesh((), ())
Factors = Mapping[int, str]  # For an array: the name of the factor that leads each of some axes.


def on_shards(
    function: Callable[..., Array],
    arrays: Sequence[Array],
    result_shape: tuple[int, ...],
    factors: Sequence[Factors],
    sizes: Mapping[str, int],
) -> Array:
    """Only the named factors are shared out, and the first of `sizes` has first pick of the mesh.

    `factors` are the arrays' and then the result's. One that the result lacks is summed over.
    """
    sharded = partitioning()
    shapes = [*(array.shape for array in arrays), result_shape]
    summed = tuple(name for name in sizes if name not in factors[-1].values())

    def partition(mesh: Any, types: Any, _: Any) -> tuple[Any, ...]:
        placed = _placement(mesh, [kind.sharding.spec for kind in types], factors, sizes)
        *inputs, output = (
            NamedSharding(
                mesh, jax.P(*(placed.get(own.get(axis, "")) for axis in range(len(shape))))
            )
            for own, shape in zip(factors, shapes, strict=True)
        )
        across = tuple(axis for name in summed for axis in placed.get(name, ()))

        def shard(*arrays: Array) -> Array:
            with jax.sharding.use_abstract_mesh(_NO_MESH):  # A shard is not to be sharded again.
                share = function(*arrays)
                return lax.psum(share, across) if across else share

        return mesh, shard, output, tuple(inputs)

    fresh, whole, stated = (f"f{n}" for n in itertools.count()), [], dict(sizes)

    def of_axis(name: str | None, size: int) -> Any:
        if name is not None and size == sizes[name]:
            stated.pop(name, None)
            return name
        whole.append(rest := next(fresh))
        if name is None:
            return rest
        stated[rest] = size // sizes[name]
        return sharded.CompoundFactor(name, rest)

    *inputs, output = (
        sharded.ArrayMapping(*(of_axis(own.get(axis), size) for axis, size in enumerate(shape)))
        for own, shape in zip(factors, shapes, strict=True)
    )
    options: dict[str, Any] = stated
    rule = sharded.SdyShardingRule(
        tuple(inputs),
        (output,),
        reduction_factors=summed,
        need_replication_factors=tuple(whole),
        **options,
    )
    partitioned = sharded.custom_partitioning(lambda *arrays: function(*arrays))
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=rule,
    )
    return partitioned(*arrays)


def _placement(
    mesh: Any, specs: Sequence[Any], factors: Sequence[Factors], sizes: Mapping[str, int]
) -> dict[str, tuple[str, ...]]:
    """The mesh axes of each factor: those on which some operand has it, if they divide it."""
    placed: dict[str, tuple[str, ...]] = {}
    for name, (spec, own) in itertools.product(sizes, zip(specs, factors, strict=False)):
        for axes in (axes for axis, axes in enumerate(spec) if axes and own.get(axis) == name):
            axes = axes if isinstance(axes, tuple) else (axes,)
            is_free = set(axes).isdisjoint(itertools.chain(*placed.values()))
            if is_free and sizes[name] % prod(mesh.shape[axis] for axis in axes) == 0:
                placed.setdefault(name, axes)
    return placed


def with_auto_axes(
    function: Callable[..., Any], mesh: Any, out_sharding: Any, *operands: Any
) -> Any:
    """Explicitly sharded axes refuse most reshapes and slices, so let the compiler place them."""
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)
        # shard_map mistypes a residual from inside, so keep none. XLA merges what is repeated.
        return (jax.checkpoint(run, prevent_cse=False) if mesh.manual_axes else run)(*operands)


def like_result(function: Callable[..., Array], result: Any) -> Callable[..., Array]:
    """The function, with a result that is sharded as this type is on any explicit axes."""
    mesh = result.sharding.mesh
    return (
        partial(with_auto_axes, function, mesh, result.sharding) if mesh.explicit_axes else function
    )
