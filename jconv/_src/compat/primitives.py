"""Define a primitive, with its rules for all of JAX's transformations and tools."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from jconv._src.compat.private import CHECKIFY, JET, PRIMITIVES, partitioning

# The lowering platforms that have rules of their own, and the names that jconv knows them by.
_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", None: "other"}

Primitive = Any
_jet_rules: dict[Any, Any] = {} if JET.missing else JET.jet_rules


class Lowering(NamedTuple):
    """What JAX knows of a program once it lowers it."""

    platform: str
    one_device: bool = True
    exporting: bool = False
    partitioned: bool = False  # The compiler shares the arrays out among several devices.
    knows_shards: bool = True  # Whether `on_shards` or shard_map gives a device its share.

    def at(self, equation: Any) -> "Lowering":
        """For an equation of the program, which may lie in a shard_map."""
        with equation.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
        if not mesh.manual_axes:
            return self
        is_whole = set(mesh.axis_names) <= set(mesh.manual_axes)
        return self._replace(one_device=False, partitioned=False, knows_shards=is_whole)


@dataclass
class _Inlined:
    """Stands in for a primitive where JAX lets none be defined. JAX transforms its body."""

    body: Callable[..., Any]
    jvp: Callable[..., Any] | None = None  # As in `define_as`.

    def bind(self, *arrays: Array, call: Any) -> Any:
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        run = partial(self.body, Lowering(_PLATFORMS.get(platform, "other"), False), call)
        if (jvp := self.jvp) is None:
            return run(*arrays)
        with_rule = jax.custom_jvp(lambda *arrays: run(*arrays))
        with_rule.defjvp(
            lambda primals, tangents: jvp(
                call, primals, [None if t.dtype == jax.dtypes.float0 else t for t in tangents]
            )
        )
        return with_rule(*arrays)


def define_lowered(
    name: str,
    result_type: Callable[..., Any],
    body: Callable[..., Any],
    multiple_results: bool = False,
) -> Primitive:
    """A primitive with one parameter, `call`, that lowers to `body(lowering, call, *arrays)`."""
    if PRIMITIVES.missing:
        return _Inlined(body)
    primitive = PRIMITIVES.Primitive(name)
    primitive.multiple_results = multiple_results

    def lower(platform: str | None, context: Any, *operands: Any, call: Any) -> Any:
        module = context.module_context
        lowering = lowering_in(platform, module.axis_context, module.lowering_parameters.for_export)
        # The body's loops start from zeros, which vary over no mesh axis: forget those types.
        invariant = jax.sharding.ManualAxisType()
        context = context.replace(
            avals_in=[aval.update(manual_axis_type=invariant) for aval in context.avals_in]
        )
        with wide_enough(*context.avals_in, *context.avals_out):
            rule = PRIMITIVES.lower_fun(partial(body, lowering, call), multiple_results)
            return rule(context, *operands)

    PRIMITIVES.prim_requires_devices_during_lowering.add(primitive)  # For custom_partitioning.
    primitive.def_impl(partial(PRIMITIVES.apply_primitive, primitive))
    primitive.def_abstract_eval(result_type)
    for platform in _PLATFORMS:
        PRIMITIVES.register_lowering(primitive, partial(lower, platform), platform=platform)
    return primitive


def define_primitive(
    name: str,
    result_type: Callable[..., Any],
    body: Callable[..., Array],
    batched: Callable[..., tuple[Array, int]],
) -> Primitive:
    """The same, for a primitive that JAX's transformations and tools get to see."""
    primitive = define_lowered(name, result_type, body)
    if PRIMITIVES.missing:
        return primitive
    PRIMITIVES.primitive_batchers[primitive] = _keeping_64_bits(batched)
    if not CHECKIFY.missing:
        CHECKIFY.error_checks[primitive] = partial(CHECKIFY.nan_error_check, primitive)
    return primitive


def wide_enough(*types: Any) -> contextlib.AbstractContextManager[Any]:
    """An op that was traced in `with jax.enable_x64()` is transformed and lowered outside it."""
    dtypes = [getattr(getattr(kind, "aval", kind), "dtype", None) for kind in types]
    is_wide = any(str(dtype) in ("float64", "complex128", "int64", "uint64") for dtype in dtypes)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def _keeping_64_bits(rule: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any, call: Any) -> Any:
        with wide_enough(
            call, *(a for arg in args for a in (arg if isinstance(arg, list | tuple) else [arg]))
        ):
            return rule(*args, call=call)

    return wrapped


def lowering_in(platform: str | None, axes: Any, exporting: bool) -> Lowering:
    """From JAX's name of the platform and its axis context."""
    devices, manual = getattr(axes, "num_devices", None), getattr(axes, "manual_axes", ())
    mesh_axes = axes.mesh.axis_names if hasattr(axes, "mesh") else ()
    partitioned = devices is not None and devices > 1
    has_mesh = partitioned and axes.device_assignment and axes.abstract_mesh is not None
    has_mesh = has_mesh and not partitioning().missing
    return Lowering(
        _PLATFORMS.get(platform, "other"),
        one_device=devices == 1,
        exporting=exporting,
        partitioned=partitioned,
        knows_shards=bool(has_mesh) if partitioned else set(mesh_axes) <= set(manual),
    )


class Curved(NamedTuple):
    """For an op whose result varies with an array in which it is not linear."""

    tangent: Callable[..., Array]  # Of that array's index, the call, its tangent and all arrays.
    plain: Callable[..., Array]  # The op in lax.


def define_linear(
    primitive: Primitive,
    linear: Sequence[bool],
    bind: Callable[..., Array],
    adjoint: Callable[..., Array],
    curved: Curved | None = None,
) -> None:
    """Declare `bind(call, *arrays)` linear in some arrays and flat or `curved` in the others.

    `adjoint` is the same function with a VJP.
    """
    if PRIMITIVES.missing:
        return

    def tangent(index: int, tangent: Array, *arrays: Array, call: Any) -> Array:
        return bind(call, *arrays[:index], tangent, *arrays[index + 1 :])

    def transpose(cotangent: Any, *arrays: Any, call: Any) -> list[Array | None]:
        (index,) = [i for i, array in enumerate(arrays) if PRIMITIVES.is_undefined_primal(array)]

        def of_one(operand: Array) -> Array:
            return adjoint(call, *arrays[:index], operand, *arrays[index + 1 :])

        # The forward result is unused, and the jit around every public op drops it.
        _, pullback = jax.vjp(
            of_one, PRIMITIVES.instantiate_zeros(PRIMITIVES.Zero(arrays[index].aval))
        )
        (gradient,) = pullback(PRIMITIVES.instantiate_zeros(cotangent))
        return [gradient if i == index else None for i in range(len(arrays))]

    def taylor(arrays: Any, series: Any, *, call: Any) -> Any:
        if curved:
            return JET.jet(partial(curved.plain, call), arrays, series, factorial_scaled=False)
        if sum(linear) == 2:
            return JET._bilinear_taylor_rule(primitive, arrays, series, call=call)
        return bind(call, *arrays), [bind(call, term, *arrays[1:]) for term in series[0]]

    _jet_rules[primitive] = taylor

    def bent(index: int, *arrays: Array, call: Any) -> Any:
        return curved and curved.tangent(index, call, *arrays)

    rules = [
        partial(tangent, index) if flag else curved and _keeping_64_bits(partial(bent, index))
        for index, flag in enumerate(linear)
    ]
    PRIMITIVES.defjvp(primitive, *rules)
    PRIMITIVES.primitive_transposes[primitive] = _keeping_64_bits(transpose)


def define_tangent(primitive: Primitive, tangent: Callable[..., Array]) -> None:
    """`tangent(call, the operand's tangent, the operand)`, for a primitive of one operand."""
    if PRIMITIVES.missing:
        primitive.jvp = lambda call, x, dx: (primitive.bind(*x, call=call), tangent(call, *dx, *x))
        return
    PRIMITIVES.defjvp(primitive, lambda *arrays, call: tangent(call, *arrays))
    _jet_rules[primitive] = lambda arrays, series, call: (
        primitive.bind(*arrays, call=call),
        [tangent(call, term, *arrays) for term in series[0]],
    )


def define_as(primitive: Primitive, jvp: Callable[..., Any], plain: Callable[..., Array]) -> None:
    """Give a primitive the transpose of `plain(call, *arrays)`, and a JVP.

    `jvp(call, arrays, tangents)` gets None for a tangent that is zero.
    """
    if PRIMITIVES.missing:
        primitive.jvp = jvp
        return

    def forward(arrays: Any, tangents: Any, *, call: Any) -> Any:
        return jvp(call, arrays, [None if type(t) is PRIMITIVES.Zero else t for t in tangents])

    def transpose(cotangent: Any, *arrays: Any, call: Any) -> list[Array | None]:
        unknown = {i: a.aval for i, a in enumerate(arrays) if PRIMITIVES.is_undefined_primal(a)}

        def linear(operands: dict[int, Array]) -> Array:
            return plain(call, *(operands.get(i, array) for i, array in enumerate(arrays)))

        (gradients,) = jax.linear_transpose(linear, unknown)(
            PRIMITIVES.instantiate_zeros(cotangent)
        )
        return [gradients.get(i) for i in range(len(arrays))]

    PRIMITIVES.primitive_jvps[primitive] = _keeping_64_bits(forward)
    _jet_rules[primitive] = lambda arrays, series, call: JET.jet(
        partial(plain, call), arrays, series, factorial_scaled=False
    )
    PRIMITIVES.primitive_transposes[primitive] = _keeping_64_bits(transpose)
