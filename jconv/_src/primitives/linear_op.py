"""Tell JAX that a `jax.custom_vjp` function is linear in each of its arrays.

`custom_vjp` states an op's adjoint, but alone it forbids `jax.jvp` and `jax.linear_transpose`, and
under `vmap` it builds one weight gradient per example. As a primitive, the op is its own
derivative, its `custom_vjp` rule is its transpose, and its body runs once the platform is known.

This is the only module that uses `jax.extend` and `jax.interpreters`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jconv._src.backends.xla.arrays import on_one_cpu
from jconv._src.core.geometry import Geometry, Ints

# The lowering platforms that have rules of their own, and the names that jconv knows them by.
_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", None: "other"}

MappedAxes = Sequence[int | None]


@dataclass(frozen=True, kw_only=True)
class Call:
    """The static arguments of a multilinear op."""

    geometry: Geometry
    dtype: np.dtype  # Of the result.
    name: str | None  # The public op, for `explain`; None for a mere step of one.
    platform: str = "other"


class LinearOp:
    """Wraps `rule(call, *arrays)`, a `custom_vjp` function whose `call` is not differentiated."""

    def __init__(
        self,
        rule: jax.custom_vjp,
        result_shape: Callable[..., Ints],
        vmapped: Callable[[Any, Sequence[Array], MappedAxes], tuple[Array, int]],
        *,
        arity: int,
    ) -> None:
        self.defvjp = rule.defvjp
        self._rule, self._result_shape, self._vmapped = rule, result_shape, vmapped
        primitive = self._primitive = core.Primitive(f"jconv_{rule.fun.__name__}")
        self._compiled = jax.jit(primitive.bind, static_argnames="call")
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._result_type)
        for platform, name in _PLATFORMS.items():
            mlir.register_lowering(primitive, partial(self._lower, name), platform=platform)
        ad.defjvp(primitive, *(partial(self._tangent, index) for index in range(arity)))
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch

    def __call__(self, call: Call, *arrays: Array) -> Array:
        # Inside shard_map, all operands must vary over the same mesh axes.
        varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
        union = frozenset().union(*varying)
        operands = [
            lax.pcast(array, tuple(union - axes), to="varying") if union - axes else array
            for array, axes in zip(arrays, varying, strict=True)
        ]
        return self._primitive.bind(*operands, call=call)

    def _run_eagerly(self, *arrays: Array, call: Call) -> Array:
        with jax.disable_jit(False):  # The body exists only as a lowering.
            return self._compiled(*arrays, call=call)

    def _result_type(self, *types: Any, call: Call) -> Any:
        shape = self._result_shape(call, *(operand.shape for operand in types))
        # Public ops hand explicit mesh axes to the compiler, so no sharding is left to infer.
        sharding = types[0].sharding.update(spec=jax.P(*[None] * len(shape)))
        return types[0].update(shape=shape, dtype=call.dtype, weak_type=False, sharding=sharding)

    def _lower(self, platform: str, context: Any, *operands: Any, call: Call) -> Any:
        body = partial(self._rule.fun, replace(call, platform=platform))
        # The body's loops start from zeros, which vary over no mesh axis: forget those types.
        invariant = jax.sharding.ManualAxisType()
        context = context.replace(
            avals_in=[aval.update(manual_axis_type=invariant) for aval in context.avals_in]
        )
        module = context.module_context
        alone = getattr(module.axis_context, "num_devices", None) == 1
        token = on_one_cpu.set(
            platform == "cpu" and alone and not module.lowering_parameters.for_export
        )
        try:
            return mlir.lower_fun(body, multiple_results=False)(context, *operands)
        finally:
            on_one_cpu.reset(token)

    def _tangent(self, index: int, tangent: Array, *arrays: Array, call: Call) -> Array:
        return self(call, *arrays[:index], tangent, *arrays[index + 1 :])

    def _transpose(self, cotangent: Any, *arrays: Any, call: Call) -> list[Array | None]:
        (index,) = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]

        def linear(operand: Array) -> Array:
            return self._rule(call, *arrays[:index], operand, *arrays[index + 1 :])

        # The forward result is unused, and the jit around every public op drops it.
        _, pullback = jax.vjp(linear, ad.instantiate_zeros(ad.Zero(arrays[index].aval)))
        (gradient,) = pullback(ad.instantiate_zeros(cotangent))
        return [gradient if i == index else None for i in range(len(arrays))]

    def _batch(self, arrays: Sequence[Array], axes: MappedAxes, *, call: Call) -> tuple[Array, int]:
        pairs = list(zip(arrays, axes, strict=True))
        if any(axis is not None and array.shape[axis] == 0 for array, axis in pairs):
            shapes = [tuple(n for i, n in enumerate(a.shape) if i != axis) for a, axis in pairs]
            return jnp.zeros((0, *self._result_shape(call, *shapes)), call.dtype), 0
        return self._vmapped(call, arrays, axes)


def traced_calls(function: Callable[..., Any], *args: Any) -> Iterator[tuple[str, Call, list[Any]]]:
    """Each multilinear op that the result needs: its name, call, and operand and result types."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return _calls_in(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _calls_in(jaxpr: Any) -> Iterator[tuple[str, Call, list[Any]]]:
    for equation in jaxpr.eqns:
        if isinstance(call := equation.params.get("call"), Call):
            types = [var.aval for var in (*equation.invars, *equation.outvars)]
            yield equation.primitive.name.removeprefix("jconv_"), call, types
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls_in(inner)
