"""Accelerate a function, a bound method or a callable object."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jconv._src.adapters.accelerating import frameworks
from jconv._src.adapters.accelerating.calls import Compiled
from jconv._src.adapters.accelerating.leaves import is_array, is_constant
from jconv._src.graph import compiler


def _owned(fn: Callable[..., Any]) -> tuple[Callable[..., Any], Any]:
    """A function that takes an owner first, and the owner: what may change between calls."""
    if inspect.ismethod(fn) and not is_constant(fn.__self__):
        return fn.__func__, fn.__self__
    if type(fn) is functools.partial:
        function, owner = _owned(fn.func)
        if owner is not None or frameworks.has_models((fn.args, fn.keywords)):

            def completed(parts: Any, /, *args: Any, **kwargs: Any) -> Any:
                return function(parts[0], *parts[1], *args, **parts[2] | kwargs)

            return completed, (owner, fn.args, fn.keywords)
    elif not jax.tree_util.all_leaves([fn]) or not (inspect.isroutine(fn) or is_constant(fn)):
        return operator.call, fn
    return lambda _, /, *args, **kwargs: fn(*args, **kwargs), None


def as_function(fn: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    function, owner = _owned(fn)
    compiled = Compiled(function, fn, options)
    plain = jax.jit(compiler.marked(fn), **options)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return compiled(owner, args, kwargs)

    def lower(*args: Any, **kwargs: Any) -> Any:
        dynamic = compiled.options.split(args, kwargs)[:2]
        takes_arrays = all(map(is_array, jax.tree.leaves(dynamic)))
        if takes_arrays and owner is None and not frameworks.has_models(dynamic):
            return plain.lower(*args, **kwargs)
        return compiled.lower(owner, args, kwargs)

    vars(accelerated).update(lower=lower, trace=plain.trace, eval_shape=plain.eval_shape)
    return accelerated
