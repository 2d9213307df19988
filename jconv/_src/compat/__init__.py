"""Every JAX version test, and every use of a JAX name that has no promise of stability."""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax._src import dispatch
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

# Before, XLA's CPU back end fuses across optimization barriers.
BARRIERS_STOP_FUSION = jax.__version_info__ >= (0, 11)

# The lowering platforms that have rules of their own, and the names that jconv knows them by.
_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", None: "other"}

Primitive = core.Primitive
is_lowering_an_op = ContextVar("is_lowering_an_op", default=False)
NO_MESH = jax.sharding.AbstractMesh((), ())


class Lowering(NamedTuple):
    """What JAX knows of a program once it lowers it."""

    platform: str
    one_device: bool = True
    exporting: bool = False
    partitioned: bool = False  # The compiler shares the arrays out among several devices.
    knows_shards: bool = True  # Whether `on_batch_shards` or shard_map gives a device its share.


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def default_matmul_precision() -> Any:
    return jax.config.values["jax_default_matmul_precision"]


def pin_row_major(array: Array) -> Array:
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside shard_map, the operands of a primitive must vary over the same mesh axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(union - axes), to="varying") if union - axes else array
        for array, axes in zip(arrays, varying, strict=True)
    ]


def unsharded_type(like: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """The abstract value of a result that lives on the same mesh as the operand `like`."""
    sharding = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def define_primitive(
    name: str,
    result_type: Callable[..., Any],
    body: Callable[..., Array],
    batched: Callable[..., tuple[Array, int]],
) -> Primitive:
    """A primitive with one parameter, `call`, that lowers to `body(lowering, call, *arrays)`."""
    primitive = core.Primitive(name)
    compiled = jax.jit(primitive.bind, static_argnames="call")

    def run_eagerly(*arrays: Array, call: Any) -> Array:
        with jax.disable_jit(False):  # The body exists only as a lowering.
            return compiled(*arrays, call=call)

    def lower(platform: str, context: Any, *operands: Any, call: Any) -> Any:
        lowering = lowering_of(platform, context)
        token = is_lowering_an_op.set(True)
        try:
            return lower_as(partial(body, lowering, call), context, *operands)
        finally:
            is_lowering_an_op.reset(token)

    dispatch.prim_requires_devices_during_lowering.add(primitive)  # For custom_partitioning.
    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_type)
    for platform, known_as in _PLATFORMS.items():
        mlir.register_lowering(primitive, partial(lower, known_as), platform=platform)
    batching.primitive_batchers[primitive] = batched
    return primitive


def lower_as(function: Callable[..., Array], context: Any, *operands: Any) -> Any:
    # The function's loops start from zeros, which vary over no mesh axis: forget those types.
    invariant = jax.sharding.ManualAxisType()
    context = context.replace(
        avals_in=[aval.update(manual_axis_type=invariant) for aval in context.avals_in]
    )
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def lowering_of(platform: str, context: Any) -> Lowering:
    module = context.module_context
    axes = module.axis_context
    devices, manual = getattr(axes, "num_devices", None), getattr(axes, "manual_axes", ())
    mesh_axes = axes.mesh.axis_names if hasattr(axes, "mesh") else ()
    partitioned = devices is not None and devices > 1
    has_mesh = partitioned and axes.device_assignment and axes.abstract_mesh is not None
    return Lowering(
        platform,
        one_device=devices == 1,
        exporting=module.lowering_parameters.for_export,
        partitioned=partitioned,
        knows_shards=bool(has_mesh) if partitioned else set(mesh_axes) <= set(manual),
    )


def on_batch_shards(
    function: Callable[..., Array], batched: Sequence[bool], *arrays: Array
) -> Array:
    """Run on each device's share of the leading axis, of the operands and result that have a batch.

    All else is replicated. A result without a batch is summed over the shares.
    """
    from jax.experimental import custom_partitioning as sharded  # Slow to import.

    *operands, result = batched

    def partition(mesh: Any, types: Any, _: Any) -> tuple[Any, ...]:
        leading = [t.sharding.spec[:1] for t, has in zip(types, operands, strict=True) if has]
        names = next((spec[0] for spec in leading if spec and spec[0]), None)
        if names and len(arrays[0]) % prod(mesh.shape[name] for name in np.atleast_1d(names)):
            names = None
        *inputs, output = (NamedSharding(mesh, jax.P(names if has else None)) for has in batched)

        def shard(*arrays: Array) -> Array:
            with jax.sharding.use_abstract_mesh(NO_MESH):  # A shard is not to be sharded again.
                share = function(*arrays)
                return share if result or not names else lax.psum(share, names)

        return mesh, shard, output, tuple(inputs)

    factors = (f"f{n}" for n in itertools.count())
    ranks = [array.ndim for array in arrays] + [arrays[0].ndim]
    *inputs, output = (
        ("n",) * has + tuple(itertools.islice(factors, rank - has))
        for rank, has in zip(ranks, batched, strict=True)
    )
    whole = tuple(name for names in (*inputs, output) for name in names if name != "n")
    rule = sharded.SdyShardingRule(
        tuple(sharded.ArrayMapping(*names) for names in inputs),
        (sharded.ArrayMapping(*output),),
        reduction_factors=() if result else ("n",),
        need_replication_factors=whole,
    )
    partitioned = sharded.custom_partitioning(lambda *arrays: function(*arrays))
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=rule,
    )
    return partitioned(*arrays)


def define_linear(
    primitive: Primitive,
    linear: Sequence[bool],
    bind: Callable[..., Array],
    adjoint: Callable[..., Array],
) -> None:
    """Declare `bind(call, *arrays)` linear in some arrays and flat in the others.

    `adjoint` is the same function with a VJP.
    """

    def tangent(index: int, tangent: Array, *arrays: Array, call: Any) -> Array:
        return bind(call, *arrays[:index], tangent, *arrays[index + 1 :])

    def transpose(cotangent: Any, *arrays: Any, call: Any) -> list[Array | None]:
        (index,) = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]

        def of_one(operand: Array) -> Array:
            return adjoint(call, *arrays[:index], operand, *arrays[index + 1 :])

        # The forward result is unused, and the jit around every public op drops it.
        _, pullback = jax.vjp(of_one, ad.instantiate_zeros(ad.Zero(arrays[index].aval)))
        (gradient,) = pullback(ad.instantiate_zeros(cotangent))
        return [gradient if i == index else None for i in range(len(arrays))]

    ad.defjvp(primitive, *(partial(tangent, i) if flag else None for i, flag in enumerate(linear)))
    ad.primitive_transposes[primitive] = transpose


def define_tangent(primitive: Primitive, tangent: Callable[..., Array]) -> None:
    """`tangent(call, the operand's tangent, the operand)`, for a primitive of one operand."""
    ad.defjvp(primitive, lambda *arrays, call: tangent(call, *arrays))


def define_as(primitive: Primitive, jvp: Callable[..., Any], plain: Callable[..., Array]) -> None:
    """Give a primitive the transpose of `plain(call, *arrays)`, and a JVP.

    `jvp(call, arrays, tangents)` gets None for a tangent that is zero.
    """

    def forward(arrays: Any, tangents: Any, *, call: Any) -> Any:
        return jvp(call, arrays, [None if type(t) is ad.Zero else t for t in tangents])

    def transpose(cotangent: Any, *arrays: Any, call: Any) -> list[Array | None]:
        unknown = {i: a.aval for i, a in enumerate(arrays) if ad.is_undefined_primal(a)}

        def linear(operands: dict[int, Array]) -> Array:
            return plain(call, *(operands.get(i, array) for i, array in enumerate(arrays)))

        (gradients,) = jax.linear_transpose(linear, unknown)(ad.instantiate_zeros(cotangent))
        return [gradients.get(i) for i in range(len(arrays))]

    ad.primitive_jvps[primitive] = forward
    ad.primitive_transposes[primitive] = transpose
