"""Hand code that was written for lax to the compiler: a function, a model, or the whole process."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from jconv._src.adapters.accelerating.functions import as_function
from jconv._src.adapters.accelerating.models import as_model
from jconv._src.errors import BadTypeError, names_errors
from jconv._src.graph import compiler

F = TypeVar("F", bound=Callable[..., Any])


@overload
def accelerate(fn_or_model: F, **jit_options: Any) -> F: ...
@overload
def accelerate(**jit_options: Any) -> Callable[[F], F]: ...
@names_errors
def accelerate(fn_or_model: Any = ..., **jit_options: Any) -> Any:
    """Compile a function like `jax.jit`, or a model, with jconv running its convolutions.

    >>> import jax, jax.numpy as jnp, jconv
    >>> @jconv.accelerate
    ... def model(x, w):
    ...     return jax.nn.relu(jax.lax.conv(x, w, (1,), "VALID") - 25)
    >>> model(jnp.array([[[1.0, 2.0, 3.0]]]), jnp.array([[[1.0, 10.0]]])).tolist()
    [[[0.0, 7.0]]]

    Results, gradients and changes of state are those of the program without it, up to rounding. It
    works inside and outside JAX's transformations, and `explain` shows what it did.

    Args:
        fn_or_model: A function that JAX can trace, or a model of Equinox, Flax or Keras. Without
            it, the result is a decorator.
        **jit_options: The keywords of `jax.jit`, such as `donate_argnums`.

    Returns:
        For a function, one with the same signature and results, and with `jax.jit`'s `lower`.
            Arguments and results that are not arrays pass through. For a model, one of the same
            kind with the same parameters, which may be the model itself.
    """
    if fn_or_model is ...:
        return partial(accelerate, **jit_options)
    if isinstance(fn_or_model, type):
        raise BadTypeError(f"{fn_or_model.__name__} is a class. Pass an instance of it.")
    if (model := as_model(fn_or_model, jit_options)) is not None:
        return model
    if not callable(fn_or_model):
        raise BadTypeError(f"fn must be a function or a model, not {type(fn_or_model).__name__}.")
    return as_function(fn_or_model, jit_options)


def enable() -> None:
    """Have jconv run the convolutions of every program for a CPU, and the layers around them.

    It holds for the whole process. Jaxprs do not change, nor does a program for a GPU or a TPU, or
    an export. It clears JAX's caches, so that it takes effect on functions compiled before.
    """
    compiler.take_everything(True)


def disable() -> None:
    """Undo `enable`."""
    compiler.take_everything(False)
