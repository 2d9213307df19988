"""The door of every public op: arguments become hashable, and the body runs under `jax.jit`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jconv._src import compat
from jconv._src.arguments.activations import AwaitingActivation, activate_later, is_callers_function
from jconv._src.arguments.narrowing import check_sums, unharmed
from jconv._src.compat import traces
from jconv._src.compat.shards import with_auto_axes
from jconv._src.core import rates
from jconv._src.errors import BadTypeError, BadValueError, TooLargeError, check_size, names_errors
from jconv._src.options import current

P = ParamSpec("P")
R = TypeVar("R")


def public_op(
    *arrays: str,
    sums: int = 0,
    replicated: bool = False,
    check: Callable[[dict[str, Any]], None] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function whose parameters named in `arrays` are traced, and the others static.

    Its checks then run once per signature, not once per call. Only `check` sees the values of
    concrete arrays, and may convert them. On a mesh with explicit axes, the results are sharded
    like the first array, or else `replicated`. The op `sums` the first so many arrays, or products
    of them, which could overflow.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(body)
        positional = [p.name for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]

        known = set(signature.parameters)

        def traced(options: tuple[tuple[str, Any, Any], ...], operands: dict[str, Any]) -> Any:
            bound: Any = functools.partial(body, **{name: value for name, value, _ in options})
            operands = jax.tree.map(jax.numpy.asarray, operands)  # For jax.disable_jit.
            lead = None if replicated else operands.get(arrays[0])
            try:
                results = _on_any_mesh(lambda operands: bound(**operands), operands, lead)
                for result in jax.tree.leaves(results):
                    check_size(result.shape)
            except TooLargeError as error:
                name, value, _ = max(
                    options, key=lambda option: _magnitude(option[1]), default=[0] * 3
                )
                advice = f" Check {name}={value}." if _magnitude(value) > 1 else ""
                raise BadValueError(error.reason + advice) from None
            return results

        traced.__name__ = body.__name__
        compiled = jax.jit(traced, static_argnums=0)

        def looped(*args: Any) -> Any:
            """In a loop, the price of calling a kernel is paid again and again."""
            with current(current.value._replace(calls=inf)):
                return compiled(*args)

        def run_bare(given: dict[str, Any], operands: dict[str, Any], terms: dict[str, Any]) -> Any:
            kept = {n: value for n, value in given.items() if n not in ("activation", "out_dtype")}
            return compiled(static_options(kept), dict.fromkeys(operands) | terms)

        @functools.wraps(body)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) < len(args) + len(kwargs) or not known.issuperset(kwargs):
                _check_keywords(signature, kwargs)
                signature.bind(*args, **kwargs)  # Raises Python's own error.
            given |= {name: _array_like(name, given[name]) for name in arrays if name in given}
            if check is not None:
                check(given)
            operands = {name: unharmed(name, given.pop(name)) for name in arrays if name in given}
            if sums and getattr(operands.get(arrays[0]), "dtype", None) != np.float32:  # Quickly.
                terms = {n: operands[n] for n in arrays[:sums] if operands.get(n) is not None}
                bare = functools.partial(run_bare, given, operands)
                check_sums(terms, given.get("out_dtype"), bare)
            own: Any = given.get("activation")
            if is_callers_function(own):
                given["activation"] = activate_later
            run: Any = looped if traces.is_in_loop() else compiled
            weight = operands.get("weight")
            if run is compiled and is_worth_packing(getattr(weight, "values", weight)):
                run = _preparing(compiled)
            result = run(static_options(given), operands)
            if not is_callers_function(own):
                return result
            return jax.tree.map(
                lambda leaf: leaf.finish(own) if isinstance(leaf, AwaitingActivation) else leaf,
                result,
                is_leaf=lambda node: isinstance(node, AwaitingActivation),
            )

        return names_errors(call)

    return decorate


def is_worth_packing(leaf: Any) -> bool:
    return type(leaf) in (compat.ARRAY, np.ndarray) and leaf.nbytes >= rates.LEAST_PACKED_BYTES


@functools.cache
def _preparing(jitted: Any) -> Callable[..., Any]:
    from jconv._src.graph.preparing.calls import PreparingJit  # The compiler imports the ops.

    return PreparingJit(jitted, statics=1)


def _check_keywords(signature: inspect.Signature, keywords: Iterable[str]) -> None:
    for name in (name for name in keywords if name not in signature.parameters):
        names = list(signature.parameters)
        meant = names[:1] if name == "input" else difflib.get_close_matches(name, names, 1)
        advice = f"Write {meant[0]}= instead." if meant else f"It takes {', '.join(names)}."
        raise BadTypeError(f"it has no argument {name!r}. {advice}")


def as_operand(name: str, value: Any) -> Any:
    """Something that `jax.jit` takes without changing its integers."""
    return unharmed(name, _array_like(name, value))


def _array_like(name: str, value: Any) -> Any:
    if isinstance(value, Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            raise BadTypeError(f"{name} must hold numbers, not {value.dtype}.")
        return value
    if value is None or isinstance(value, int | float | complex):
        return value
    if not isinstance(value, list | tuple | dict) and not jax.tree_util.all_leaves([value]):
        return value  # A pytree, such as a QArray.
    if hasattr(value, "_fields"):  # Such as a FixedPoint.
        return value
    try:
        is_traced = hasattr(value, "__jax_array__") or any(
            map(compat.is_traced, jax.tree.leaves(value))
        )
        array = jax.numpy.asarray(value) if is_traced else np.asarray(value)
        if jax.numpy.issubdtype(array.dtype, np.number) or array.dtype == bool:
            # `jax.jit` refuses the other byte order, or on a later call misreads it.
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    except (TypeError, ValueError, RuntimeError):
        pass
    kind = f"one of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise BadTypeError(f"{name} must be an array, not {kind}.")


def static_options(given: dict[str, Any]) -> tuple[tuple[str, Any, Any], ...]:
    """Each name and value with its types. True equals 1, so a cache would hide it from a check."""
    values = [(name, frozen(name, value)) for name, value in given.items()]
    return tuple([(name, value, _types(value)) for name, value in values])


def _types(value: Any) -> Any:
    return tuple(map(_types, value)) if type(value) is tuple else type(value)


def _magnitude(value: Any) -> int:
    if isinstance(value, tuple):
        return max(map(_magnitude, value), default=0)
    return abs(value) if isinstance(value, int) else 0


def concrete(name: str, value: Any) -> np.ndarray | None:
    """An argument's values, unless it is absent or traced."""
    if value is None or compat.is_traced(value := _array_like(name, value)):
        return None
    if not isinstance(value, Array | np.ndarray | int | float | complex):
        raise BadTypeError(f"{name} must be an array, not {type(value).__name__}.")
    return np.asarray(value, float if isinstance(value, int) and abs(value) >> 63 else None)


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    return getattr(_array_like(name, value), "shape", ())


def frozen(name: str, value: Any) -> Any:
    """A hashable form of a static argument, in which lists, tuples and arrays are alike."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, lax.ConvDimensionNumbers):
        return lax.ConvDimensionNumbers(*frozen(name, tuple(value)))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | lax.DotAlgorithm):
        return tuple([frozen(name, item) for item in value])
    if compat.is_traced(value):
        raise BadTypeError(
            f"{name} is traced, but it must be known when tracing. Close over it, or list it in "
            "jax.jit's static_argnames."
        )
    if hasattr(value, "tolist") and not isinstance(value, type):  # An array of any library.
        return frozen(
            name, _array_like(name, value).tolist() if isinstance(value, Array) else value.tolist()
        )
    if isinstance(value, float) or value.__hash__ is None:
        raise BadTypeError(
            f"{name} cannot take the {type(value).__name__} {value!r}; use integers."
        )
    return value


def _on_any_mesh(function: Callable[[Any], Any], operands: Any, lead: Any) -> Any:
    """On a mesh with explicit axes, the results are sharded like `lead`."""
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

    results = jax.eval_shape(
        functools.partial(with_auto_axes, function, mesh, NamedSharding(mesh, jax.P())), operands
    )
    return with_auto_axes(function, mesh, jax.tree.map(sharding_of, results), operands)


def _device_count(mesh: Any, names: str | tuple[str, ...]) -> int:
    return int(np.prod([mesh.shape[name] for name in np.atleast_1d(names)]))
