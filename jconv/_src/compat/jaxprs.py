"""Read, trace and rebuild jaxprs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax._src import linear_util as lu
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from jconv._src.compat.primitives import wide_enough
from jconv._src.compat.trees import split

Jaxpr = Any  # Closed or open. From JAX 0.12 on they are one class.
Equation = Any
Atom = Any  # A variable or a literal.
Rewrite = Callable[[Jaxpr], Jaxpr]


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def live_equations(function: Callable[..., Any], *args: Any) -> Iterator[Equation]:
    """Those that the result needs, at any depth."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return all_equations(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def scope_of(equation: Equation) -> str:
    """The names of the `jax.named_scope`s around it."""
    return str(equation.source_info.name_stack)


def in_scope(equation: Equation, name: str) -> Equation:
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(name)))


def evaluate(equations: Sequence[Equation], known: dict[Atom, Any]) -> Any:
    """The first result of the last equation."""
    unnamed = lu.DebugInfo("jconv", "jconv", None, None)
    jaxpr = core.Jaxpr([], list(known), equations[-1].outvars[:1], equations, debug_info=unnamed)
    return next(iter(core.eval_jaxpr(jaxpr, [], *known.values())))


def rewritten(function: Callable[..., Any], rewrite: Rewrite, *args: Any) -> Any:
    """Call a function through its rewritten jaxpr. Whatever is not an array passes by it."""
    rest, arrays = split(args)
    traced, (results, places) = jax.make_jaxpr(
        lambda arrays: split(function(*rest.around(arrays))), return_shape=True
    )(arrays)
    values = core.jaxpr_as_fun(rewrite(traced))(*arrays.values())
    return results.around(dict(zip(places, values, strict=True)))


def plain_body(equation: Equation) -> Jaxpr | None:
    """The body of a `jit` that does nothing but call it."""
    if equation.primitive.name != "jit" or equation.effects:
        return None
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings)
    has_more = params["jaxpr"].consts or any((*params["in_layouts"], *params["out_layouts"]))
    return None if is_placed or has_more else params["jaxpr"]


def primal_body(equation: Equation) -> Jaxpr | None:
    """The same, or that of a function with a derivative of its own."""
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return plain_body(equation)
    body = equation.params["call_jaxpr"]
    return None if equation.effects or body.consts else body


class Builder:
    """Collects equations, and knows what makes each variable."""

    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.producers: dict[Atom, Equation] = {}

    def producer(self, atom: Atom) -> Equation | None:
        return None if is_literal(atom) else self.producers.get(atom)

    def keep(self, equation: Equation) -> list[Atom]:
        self.equations.append(equation)
        self.producers.update(dict.fromkeys(equation.outvars, equation))
        return equation.outvars

    def add(self, equation: Equation) -> list[Atom]:
        """Returns what stands for its results. Subclasses replace equations here."""
        return self.keep(equation)

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[Atom], caller: Equation | None) -> list[Atom]:
        """Add a jaxpr's equations. Those of a `caller`'s body get variables of their own."""
        jaxpr = opened(jaxpr)
        names = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if is_literal(atom) else names.get(atom, atom) for atom in atoms]

        for equation in jaxpr.eqns:
            copy = equation.replace(invars=read(equation.invars))
            if caller is not None:
                scope = caller.source_info.name_stack + equation.source_info.name_stack
                copy = copy.replace(
                    outvars=[core.Var(var.aval) for var in equation.outvars],
                    source_info=equation.source_info.replace(name_stack=scope),
                )
            names.update(zip(equation.outvars, self.add(copy), strict=True))
        return read(jaxpr.outvars)

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Atom], caller: Equation
    ) -> list[Atom]:
        """Add what a function does, as if it had been called in the place of an equation."""
        types = [atom.aval for atom in inputs]
        with _context_of(caller):
            traced = jax.make_jaxpr(function)(*types)
            if traced.consts:  # These stay in a jit of their own.
                traced = jax.make_jaxpr(jax.jit(function))(*types)
        return self.inline(traced, inputs, caller)

    def rebuilt(self, jaxpr: Jaxpr) -> Jaxpr:
        """With what `add` makes of its equations, and without those that are not needed."""
        body = opened(jaxpr)
        results = self.inline(body, body.invars, None)
        needed, kept = {atom for atom in results if not is_literal(atom)}, []
        for equation in reversed(self.equations):
            if equation.effects or needed.intersection(equation.outvars):
                kept.append(equation)
                needed.update(atom for atom in equation.invars if not is_literal(atom))
        return with_equations(jaxpr, kept[::-1], outvars=results)


class Flattener(Builder):
    """Inlines each `jit`, so that neighbouring operations meet."""

    def add(self, equation: Equation) -> list[Atom]:
        body = plain_body(equation)
        return self.keep(equation) if body is None else self.inline(body, equation.invars, equation)


def with_equations(jaxpr: Jaxpr, equations: list[Equation], **changes: Any) -> Jaxpr:
    body = opened(jaxpr)
    changed = body.replace(eqns=equations, debug_info=body.debug_info, **changes)
    return changed if body is jaxpr else jaxpr.replace(jaxpr=changed)


@contextlib.contextmanager
def _context_of(equation: Equation) -> Iterator[None]:
    """Its mesh; and in a shard_map, the axes over which values may vary."""
    types = [atom.aval for atom in equation.invars]
    with equation.ctx.manager, wide_enough(*types, *equation.outvars):
        mesh = jax.sharding.get_abstract_mesh()
        with (
            core.extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes]),
            config._check_vma(any(aval.manual_axis_type.varying for aval in types)),
        ):
            yield


def with_inner_jaxprs(equation: Equation, rewrite: Rewrite) -> Equation:
    """Rewrite its bodies now, and its custom derivatives when they are used."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | ClosedJaxpr):
            return rewrite(value)
        if isinstance(value, tuple) and any(core.jaxprs_in_params({name: value})):
            return getattr(value, "_make", tuple)([changed(name, item) for item in value])
        if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk"):
            return _rewriting_its_jaxpr(value, rewrite)
        return _rewriting_itself(value, rewrite) if name == "bwd" else value

    params = {name: changed(name, value) for name, value in equation.params.items()}
    return equation.replace(params=params)


@lu.transformation2
def _rewriting_its_jaxpr(thunk: Callable[..., Any], rewrite: Rewrite, *args: Any) -> Any:
    jaxpr, *rest = thunk(*args)
    return rewrite(jaxpr), *rest


@lu.transformation2
def _rewriting_itself(function: Callable[..., Any], rewrite: Rewrite, *args: Any) -> Any:
    return rewritten(function, rewrite, *args)
