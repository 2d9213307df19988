"""Read, trace and rebuild jaxprs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jconv._src.compat import run_on_the_cpu
from jconv._src.compat.primitives import wide_enough
from jconv._src.compat.private import COMPILER

Jaxpr = Any  # Closed or open. From JAX 0.12 on they are one class.
Equation = Any
Atom = Any  # A variable or a literal.

_CALLS = ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr")
_PLACINGS = ("pvary", "reshard", "sharding_constraint", "mesh_cast")
# Primitives that lower their jaxprs as ordinary code, unlike a Pallas kernel or a reducer.
CONTROL_FLOW = {
    *_CALLS,
    *("jit", "remat2", "remat_opt", "cond", "scan", "while", "shard_map"),
    *("custom_linear_solve", "custom_vmap_call", "linear_call"),
}


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, COMPILER.Literal)


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, COMPILER.Literal)]


def have_one_type(first: Atom, second: Atom) -> bool:
    return COMPILER.typecompat(first.aval, second.aval)


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    return COMPILER.jaxprs_in_params(equation.params)


def live_jaxpr(function: Callable[..., Any], *args: Any) -> Jaxpr:
    """With only the equations that the result needs."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return COMPILER.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def parameter_values(jaxpr: Jaxpr) -> Iterator[Any]:
    """Of all its equations, with each tuple spread out."""
    for equation in all_equations(jaxpr):
        for value in equation.params.values():
            yield from value if isinstance(value, tuple) else [value]


def names_a_mesh(jaxpr: Jaxpr) -> bool:
    """Whether the program may run on several devices."""
    values = [getattr(atom.aval, "sharding", None) for atom in opened(jaxpr).invars]
    values += parameter_values(jaxpr)
    meshes = (v.mesh if isinstance(v, jax.sharding.NamedSharding) else v for v in values)
    kinds = jax.sharding.Mesh | jax.sharding.AbstractMesh
    every = [jax.sharding.get_abstract_mesh(), *meshes]
    return any(isinstance(mesh, kinds) and not mesh.empty for mesh in every)


def evaluate(
    equations: Sequence[Equation], known: dict[Atom, Any], results: Sequence[Atom]
) -> list[Any]:
    unnamed = COMPILER.DebugInfo("jconv", "jconv", None, None)
    jaxpr = COMPILER.Jaxpr([], list(known), list(results), list(equations), debug_info=unnamed)
    return COMPILER.eval_jaxpr(jaxpr, [], *known.values())


def compute_now(equations: Sequence[Equation], results: Sequence[Atom]) -> list[Any]:
    """Of equations that read no input, by XLA as in their program, but on one device."""

    def run() -> list[Any]:
        values: dict[Atom, Any] = {}
        for e in equations:
            arrays = [
                jax.numpy.asarray(a.val, a.aval.dtype) if is_literal(a) else values[a]
                for a in e.invars
            ]
            params = {name: None if "sharding" in name else v for name, v in e.params.items()}
            made = arrays if e.primitive.name in _PLACINGS else e.primitive.bind(*arrays, **params)
            values.update(zip(e.outvars, jax.tree.leaves(made), strict=True))
        return [values[atom] for atom in results]

    atoms = [atom for e in equations for atom in (*e.invars, *e.outvars)]
    return run_on_the_cpu(run, any(atom.aval.dtype.itemsize == 8 for atom in atoms))


def compute_from(
    equations: Sequence[Equation], known: dict[Atom, Any], results: Sequence[Atom]
) -> list[Any]:
    """Now, by a program of their own. The known values are its arguments."""

    def run(*values: Any) -> list[Any]:
        return evaluate(equations, dict(zip(known, values, strict=True)), results)

    atoms = [atom for e in equations for atom in (*e.invars, *e.outvars)]
    return run_on_the_cpu(run, any(a.aval.dtype.itemsize == 8 for a in atoms), [*known.values()])


def constants_of(jaxpr: Jaxpr) -> dict[Atom, Any] | None:
    """None if it does not hold their values."""
    names, values = opened(jaxpr).constvars, getattr(jaxpr, "consts", ())
    if len(names) != len(values):
        return None
    return dict(zip(names, values, strict=True))


def with_constants(
    jaxpr: Jaxpr, equations: list[Equation], outputs: list[Atom], constants: dict[Atom, Any]
) -> Jaxpr:
    body, values = opened(jaxpr), list(constants.values())
    changes = {"eqns": equations, "outvars": outputs, "constvars": list(constants)}
    if body is jaxpr:
        return body.replace(debug_info=body.debug_info, consts=values, **changes)
    return jaxpr.replace(jaxpr=body.replace(debug_info=body.debug_info, **changes), consts=values)


def plain_body(equation: Equation) -> Jaxpr | None:
    """What an equation calls, if it does nothing else once the program has been differentiated."""
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        body = params["call_jaxpr"]
    elif name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_placed = any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings)
        is_laid_out = any((*params["in_layouts"], *params["out_layouts"]))
        body = None if is_placed or is_laid_out else params["jaxpr"]
    elif name == "remat2" and not (params["differentiated"] and params["prevent_cse"]):
        body = params["jaxpr"]
    else:
        return None
    if body is None or opened(body).constvars or any(e.effects for e in opened(body).eqns):
        return None
    return body


def copy_at(equation: Equation, inputs: list[Atom], caller: Equation) -> Equation:
    """An equation of a body, to stand in the place of its caller with variables of its own."""
    scope = caller.source_info.name_stack + equation.source_info.name_stack
    return equation.replace(
        invars=inputs,
        outvars=[COMPILER.Var(var.aval) for var in equation.outvars],
        source_info=equation.source_info.replace(name_stack=scope),
    )


def with_new_results(equation: Equation) -> Equation:
    return equation.replace(outvars=[COMPILER.Var(var.aval) for var in equation.outvars])


def with_shape(variable: Atom, shape: tuple[int, ...]) -> Atom:
    return COMPILER.Var(variable.aval.update(shape=shape))


def trace_at(function: Callable[..., Any], inputs: Sequence[Atom], place: Equation) -> Jaxpr:
    """What a function does, as if it had been called in the place of an equation."""
    types = [atom.aval for atom in inputs]
    with _context_of(place, [*place.invars, *place.outvars]):
        traced = jax.make_jaxpr(function)(*types)
        # Constants stay in a jit of their own.
        return jax.make_jaxpr(jax.jit(function))(*types) if traced.consts else traced


def check_types(jaxpr: Jaxpr) -> None:
    if equations := opened(jaxpr).eqns:
        with _context_of(equations[0], [a for e in equations for a in (*e.invars, *e.outvars)]):
            COMPILER.check_jaxpr(opened(jaxpr))


@contextlib.contextmanager
def _context_of(equation: Equation, atoms: Sequence[Atom]) -> Iterator[None]:
    """Its mesh; and in a shard_map, the axes over which values may vary."""
    types = [atom.aval for atom in atoms if hasattr(atom.aval, "manual_axis_type")]
    with equation.ctx.manager, wide_enough(*types):
        mesh = jax.sharding.get_abstract_mesh()
        with (
            COMPILER.extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes]),
            COMPILER._check_vma(any(aval.manual_axis_type.varying for aval in types)),
        ):
            yield


def with_equations(jaxpr: Jaxpr, equations: list[Equation], **changes: Any) -> Jaxpr:
    body = opened(jaxpr)
    changed = body.replace(eqns=equations, debug_info=body.debug_info, **changes)
    return changed if body is jaxpr else jaxpr.replace(jaxpr=changed)


def with_inner_jaxprs(equation: Equation, rewrite: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """The equation itself, if the rewrite returns each of its jaxprs as it is."""

    def changed(value: Any) -> Any:
        if isinstance(value, COMPILER.Jaxpr | COMPILER.ClosedJaxpr):
            return rewrite(value)
        if isinstance(value, tuple) and any(COMPILER.jaxprs_in_params({"": value})):
            items = list(map(changed, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", tuple)(items)
        return value

    params = {name: changed(value) for name, value in equation.params.items()}
    is_same = all(params[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=params)
