"""The door of every public op: arguments become hashable, and the body runs under `jax.jit`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, auto_axes

from jconv._src import compat
from jconv._src.arguments.activations import AwaitingActivation, activate_later, is_callers_function
from jconv._src.errors import BadTypeError, names_errors

P = ParamSpec("P")
R = TypeVar("R")


def public_op(
    *arrays: str, replicated: bool = False, check: Callable[[dict[str, Any]], None] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function whose parameters named in `arrays` are traced, and the others static.

    Its checks then run once per signature, not once per call. Only `check` sees the values of
    concrete arrays, and may convert them. On a mesh with explicit axes, the results are sharded
    like the first array, or else `replicated`.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(body)
        positional = [p.name for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]

        def traced(options: tuple[tuple[str, Any], ...], operands: dict[str, Any]) -> Any:
            bound: Any = functools.partial(body, **dict(options))
            operands = jax.tree.map(jax.numpy.asarray, operands)  # For jax.disable_jit.
            lead = None if replicated else operands.get(arrays[0])
            return _on_any_mesh(lambda operands: bound(**operands), operands, lead)

        traced.__name__ = body.__name__
        compiled = jax.jit(traced, static_argnums=0)

        @functools.wraps(body)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) < len(args) + len(kwargs):
                signature.bind(*args, **kwargs)  # Raises Python's own error.
            given |= {name: as_operand(name, given[name]) for name in arrays if name in given}
            if check is not None:
                check(given)
            operands = {name: given.pop(name) for name in arrays if name in given}
            own: Any = given.get("activation")
            if is_callers_function(own):
                given["activation"] = activate_later
            options = tuple([(name, frozen(name, value)) for name, value in given.items()])
            result = compiled(options, operands)
            if not is_callers_function(own):
                return result
            return jax.tree.map(
                lambda leaf: leaf.finish(own) if isinstance(leaf, AwaitingActivation) else leaf,
                result,
                is_leaf=lambda node: isinstance(node, AwaitingActivation),
            )

        return names_errors(call)

    return decorate


def as_operand(name: str, value: Any) -> Any:
    if value is None or isinstance(value, Array | np.ndarray | np.generic | int | float | complex):
        return value
    if type(value) not in (list, tuple) and not jax.tree_util.all_leaves([value]):
        return value  # A pytree, such as a QArray.
    try:
        return jax.numpy.asarray(value)
    except (TypeError, ValueError):
        raise BadTypeError(f"{name} must be an array, not {type(value).__name__}.") from None


def concrete(value: Any) -> np.ndarray | None:
    """An argument's values, unless it is absent or traced."""
    return None if value is None or compat.is_traced(value) else np.asarray(value)


def frozen(name: str, value: Any) -> Any:
    """A hashable form of a static argument, in which lists, tuples and arrays are alike."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, list | tuple | range):
        return tuple([frozen(name, item) for item in value])
    if compat.is_traced(value):
        raise BadTypeError(
            f"{name} is traced, but it must be known when tracing. Close over it, or list it in "
            "jax.jit's static_argnames."
        )
    if isinstance(value, np.ndarray | np.generic | Array):
        return frozen(name, value.tolist())
    # 2.0 equals 2, so jit's cache would hide a float from the checks in the body.
    if isinstance(value, float) or value.__hash__ is None:
        raise BadTypeError(
            f"{name} cannot take the {type(value).__name__} {value!r}; use integers."
        )
    return value


def _on_any_mesh(function: Callable[[Any], Any], operands: Any, lead: Any) -> Any:
    """Explicitly sharded axes refuse most reshapes and slices, so let the compiler place them."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    mesh = next((m for m in [jax.sharding.get_abstract_mesh(), *meshes] if m.explicit_axes), None)
    if mesh is None:
        return function(operands)
    model = jax.tree.leaves(lead)[:1]
    spec = tuple(jax.typeof(model[0]).sharding.spec) if model else ()

    def sharding_of(result: Any) -> NamedSharding:
        kept = [
            names if names and size % _device_count(mesh, names) == 0 else None
            for size, names in zip(result.shape, spec, strict=False)
        ]
        # A result of another rank shares only its leading axis with the operand.
        return NamedSharding(mesh, jax.P(*(kept if result.ndim == len(spec) else kept[:1])))

    with jax.sharding.use_abstract_mesh(mesh):
        anywhere = functools.partial(auto_axes, function, axes=mesh.explicit_axes)
        results = jax.eval_shape(anywhere(out_sharding=NamedSharding(mesh, jax.P())), operands)
        return anywhere(out_sharding=jax.tree.map(sharding_of, results))(operands)


def _device_count(mesh: Any, names: str | tuple[str, ...]) -> int:
    return int(np.prod([mesh.shape[name] for name in np.atleast_1d(names)]))
