"""Run code that was written for lax through jconv: one function, or the whole process."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jconv._src import options
from jconv._src.adapters.rewriting import rewrite
from jconv._src.adapters.translation import translate
from jconv._src.compat import jaxprs
from jconv._src.compat.rerouting import reroute_convolutions
from jconv._src.errors import BadTypeError, names_errors

P = ParamSpec("P")
R = TypeVar("R")


class _Rest:
    """A pytree without its arrays, as a key of jit's cache."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.arrays = jaxprs.arrays_among(leaves)
        self.leaves = [None if i in self.arrays else leaf for i, leaf in enumerate(leaves)]
        self.key = self.structure, tuple(self.arrays), tuple(map(_key, self.leaves))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rest) and self.key == other.key

    def around(self, arrays: dict[int, Any]) -> Any:
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return jax.tree.unflatten(self.structure, leaves)


jax.tree_util.register_static(_Rest)


def _split(tree: Any) -> tuple[_Rest, dict[int, Any]]:
    rest = _Rest(tree)
    return rest, vars(rest).pop("arrays")


def _key(leaf: Any) -> Any:
    """1, 1.0 and True differ. What has no hash may be changed, and so is known by its contents."""
    with contextlib.suppress(TypeError):
        return type(leaf), hash(leaf), leaf
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(leaf)
    return object()


@names_errors
def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """Compile a function like `jax.jit`, with its convolutions and poolings run by jconv.

    >>> import jax, jax.numpy as jnp, jconv
    >>> @jconv.accelerate
    ... def model(x, w):
    ...     return jax.nn.relu(jax.lax.conv(x, w, (1,), "VALID") - 25)
    >>> model(jnp.array([[[1.0, 2.0, 3.0]]]), jnp.array([[[1.0, 10.0]]])).tolist()
    [[[0.0, 7.0]]]

    The bias, scale, residual sum and activation that follow a convolution are fused into it. It
    works inside and outside JAX's transformations, and `explain` shows what it did.

    Args:
        fn: Any function that JAX can trace.

    Returns:
        A function with the same signature and results. Arguments that are not arrays pass through
            untraced, and each new value of one is compiled anew.
    """
    if not callable(fn):
        raise BadTypeError(f"fn must be a function or a callable model, not {type(fn).__name__}.")

    def traced(rest: _Rest, arrays: dict[int, Any]) -> tuple[_Rest, dict[int, Any]]:
        def run(args: Any, kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        rewriter = functools.partial(rewrite, options.current.value)
        return _split(jaxprs.rewritten(run, rewriter, *rest.around(arrays)))

    traced.__name__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(traced)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        rest, arrays = compiled(*_split((args, kwargs)))
        return rest.around(arrays)

    return accelerated


def enable() -> None:
    """Run every `lax` convolution that is compiled for a CPU through jconv, in the whole process.

    Jaxprs do not change, and nothing is fused. It clears JAX's caches, so that it takes effect on
    functions that were compiled before.
    """
    reroute_convolutions(translate)


def disable() -> None:
    """Undo `enable`."""
    reroute_convolutions(None)
