"""Run code that was written for lax through jconv: one function, or the whole process."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jconv._src import options
from jconv._src.adapters.rewriting import rewrite
from jconv._src.adapters.translation import translate
from jconv._src.compat import jaxprs
from jconv._src.compat.rerouting import reroute_convolutions
from jconv._src.compat.trees import Rest, split
from jconv._src.errors import BadTypeError, names_errors

P = ParamSpec("P")
R = TypeVar("R")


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

    def traced(rest: Rest, arrays: dict[int, Any]) -> tuple[Rest, dict[int, Any]]:
        def run(args: Any, kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        rewriter = functools.partial(rewrite, options.current.value)
        return split(jaxprs.rewritten(run, rewriter, *rest.around(arrays)))

    traced.__name__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(traced)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        rest, arrays = compiled(*split((args, kwargs)))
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
