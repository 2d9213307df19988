"""Marks that each equation takes from the block in which it is traced.

They are XLA metadata, which JAX keeps through every transformation and in the key of jit's cache.
They are removed before a program is lowered, so XLA never sees one.
"""

import contextlib
from functools import cache
from typing import Any, NamedTuple

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Equation, Jaxpr
from jconv._src.compat.private import COMPILER

_OPTIONS, _ACCELERATED = "jconv_options", "jconv_accelerated"


class Marks(NamedTuple):
    options: Any
    is_accelerated: bool = False


def marked(marks: Marks) -> contextlib.AbstractContextManager[Any]:
    """Inside an accelerated block, every block is accelerated."""
    metadata = {_OPTIONS: marks.options} | ({_ACCELERATED: True} if marks.is_accelerated else {})
    return COMPILER.set_xla_metadata(**metadata)


def unmarked() -> contextlib.AbstractContextManager[Any]:
    if _OPTIONS not in (_current_context().xla_metadata or ()):
        return contextlib.nullcontext()
    return COMPILER.set_xla_metadata(**dict.fromkeys((_OPTIONS, _ACCELERATED)))


def marks_of(equation: Equation, outer: Marks) -> Marks:
    """`outer` are those of the equation that holds it, which may have been traced later."""
    own = equation.ctx.xla_metadata or {}
    return Marks(own.get(_OPTIONS, outer.options), outer.is_accelerated or _ACCELERATED in own)


def is_annotated(equation: Equation) -> bool:
    """Whether the program itself tells XLA something about it."""
    metadata = set(equation.ctx.xla_metadata or ()) - {_OPTIONS, _ACCELERATED}
    return bool(metadata or getattr(equation.ctx, "compute_type", None))


def _current_context() -> Any:
    return COMPILER.new_jaxpr_eqn([], [], None, {}, COMPILER.no_effects).ctx


def without_marks(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr itself, if it has none."""
    contexts: dict[Any, Any] = {}

    def of_equation(equation: Equation) -> Equation:
        equation, context = jaxprs.with_inner_jaxprs(equation, of_jaxpr), equation.ctx
        if _OPTIONS not in (context.xla_metadata or ()):
            return equation
        if context not in contexts:
            with context.manager, unmarked():
                contexts[context] = _current_context()
        return equation.replace(ctx=contexts[context])

    @cache  # JAX lowers a jaxpr once, however many equations call it.
    def of_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
        old = jaxprs.opened(jaxpr).eqns
        new = list(map(of_equation, old))
        is_same = all(a is b for a, b in zip(new, old, strict=True))
        return jaxpr if is_same else jaxprs.with_equations(jaxpr, new)

    return of_jaxpr(jaxpr)
