"""Report what jconv would run, without running it."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Ints
from jconv._src.core.plan import Plan
from jconv._src.graph.compiler import Compilation
from jconv._src.graph.nodes import operand_types, plan_of, product_of, sampling_of
from jconv._src.graph.show import part_names
from jconv._src.primitives.linear_op import PREFIX
from jconv._src.primitives.maps import MapCall
from jconv._src.primitives.pooling import PoolCall
from jconv._src.primitives.regions import Product
from jconv._src.primitives.sampling import SamplingCall


class _Fields(NamedTuple):
    op: str
    shapes: tuple[Ints, ...]  # The operands, then the result.
    flops: int
    algorithm: str


class Record(_Fields):
    """One op. It unpacks into the four fields, and has three more attributes."""

    __module__ = "jconv._explain"  # An alias that every release keeps, for pickles.

    backend: str = "xla"
    reason: str = ""
    plan: str = ""  # A few lines on its tiles and steps.

    def because(self, reason: str, plan: Plan | None = None) -> Self:
        self.reason = reason
        if plan is not None:
            self.backend, self.plan = plan.backend, str(plan)
        return self


class Explanation(tuple[Record, ...]):
    """A sequence of records that prints as a table."""

    __module__ = Record.__module__

    def __repr__(self) -> str:
        rows = [(*Record._fields, "backend", "reason")]
        for record in self:
            *operands, result = record.shapes
            shapes = f"{', '.join(map(str, operands))} -> {result}"
            flops = f"{record.flops:,}"
            rows.append((record.op, shapes, flops, record.algorithm, record.backend, record.reason))
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(format, row, map("{}{}".format, "<<><<<", widths))).rstrip()
            for row in rows
        )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """List the jconv ops that `fn(*args, **kwargs)` needs, with the algorithm chosen for each.

    >>> import jax, jconv
    >>> x, weight = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1, 8, 9), (8, 1, 3)])
    >>> jconv.explain(jconv.conv, x, weight, groups=8, algorithm="lax")
    op    shapes                             flops  algorithm  backend  reason
    conv  (1, 8, 9), (8, 1, 3) -> (1, 8, 7)    336  lax        xla      named in the call

    Nothing runs. The choice is the one for JAX's default device. Shapes have one batch axis and
    PyTorch's weight layout, and an op in a loop is listed once. Under `enable` or `accelerate`,
    lax's convolutions and poolings are listed too, also those that stay with lax; and so are norms
    and activations that run on their own, as "elementwise".

    Args:
        fn: Any function that JAX can trace.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        One record per op, in a tuple that prints as a table. A record unpacks into `op`, `shapes`,
            `flops` and `algorithm`, and also has `backend` ("native" or "xla") and `reason`.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    abstract = {i: leaf for i, leaf in enumerate(leaves) if _is_data(leaf)}

    def run(tracers: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            tree, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return fn(*args, **kwargs)

    compilation = Compilation([Lowering(jax.default_backend())], computes=False)
    program = compilation.run(jaxprs.live_jaxpr(run, abstract))
    records = (_record(node, compilation) for node in jaxprs.all_equations(program))
    return Explanation(record for record in records if record is not None)


def _is_data(leaf: Any) -> bool:
    """Whether to trace an argument. Integer arrays may be options, such as a stride."""
    is_float = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return is_float or isinstance(leaf, jax.ShapeDtypeStruct)


def _record(node: Equation, compilation: Compilation) -> Record | None:
    verdict = compilation.left.get(node.outvars[0], node) if node.outvars else node
    if isinstance(verdict, str):
        return _left_to_lax(node).because(f"left to lax, as {verdict}")
    node, product = verdict, product_of(verdict)
    if isinstance(node.params.get("call"), MapCall):
        return _map(node, compilation.lowerings[0])
    call = product.call if product else sampling_of(node) or node.params.get("call")
    if not node.primitive.name.startswith(PREFIX) or not getattr(call, "name", None):
        return None
    plan, shapes = plan_of(node, compilation.lowerings[0]), _shapes(node)
    if plan and product:
        return _convolution(node, product, plan)
    if plan and isinstance(call, PoolCall):
        name = f"{call.name}{'_grad' * (call.op == 'spread')}"
        flops = prod(call.problem(shapes[0]).windows_shape) * call.pooling.taps
        return Record(name, shapes, flops, plan.algorithm).because(plan.reason, plan)
    if plan and isinstance(call, SamplingCall):
        problem = call.problem(*(atom.aval for atom in node.invars[: call.arity]))
        shapes = *shapes[: call.arity], problem.result_shape
        record = Record(
            f"{call.name}{'_grad' * call.transposed}", shapes, 2 * problem.products, plan.algorithm
        )
        return record.because(_with_fused(call.epilogue, plan), plan)
    op = node.primitive.name.removeprefix(PREFIX)
    adds = op in ("fold", "pad_grad")
    record = Record(op, shapes, prod(shapes[0]) if adds else 0, "add" if adds else "copy")
    return record.because("it has one form")


def _shapes(node: Equation) -> tuple[Ints, ...]:
    return tuple(atom.aval.shape for atom in (*node.invars, *node.outvars))


def _left_to_lax(node: Equation) -> Record:
    params, shapes = node.params, _shapes(node)
    if "dimension_numbers" in params:
        terms = 2 * prod(shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    else:
        terms = prod(params["window_dimensions"])
    return Record(node.primitive.name, shapes, prod(shapes[-1]) * terms, "lax")


def _map(node: Equation, lowering: Lowering) -> Record:
    call: MapCall = node.params["call"]
    formula, plan = call.problem.formula, call.plan(lowering.at(node))
    ops = [str(term.op) for term in formula.terms if term.inputs]
    sums = sum(bool(result.summed) for result in formula.results)
    arrays = [
        shape for shape in _shapes(node)[: len(node.invars)] if prod(shape) == call.problem.size
    ]
    shapes = *arrays, node.outvars[0].aval.shape
    parts = [*dict.fromkeys(ops), *[f"{sums} sum{'s' * (sums > 1)}"] * bool(sums)]
    record = Record("elementwise", shapes, (len(ops) + sums) * call.problem.size, plan.algorithm)
    return record.because(f"fused {', '.join(parts)}", plan)


def _convolution(node: Equation, product: Product, plan: Plan) -> Record:
    op, call = product
    problem = call.problem(op, *operand_types(node))
    gradient = "_grad_weight" if op == "weight_grad" else "_grad_input"
    flops = 2 * problem.batch * prod(call.geometry.grid) * problem.weight_size
    shapes = replace(problem, weight_order="OIK").shapes
    record = Record(
        f"{call.name}{gradient * (op != call.forward_op)}", shapes, flops, plan.algorithm
    )
    return record.because(_with_fused(call.epilogue, plan), plan)


def _with_fused(epilogue: Any, plan: Plan) -> str:
    fused = ", ".join(part_names(epilogue)) if isinstance(epilogue, Formula) else ""
    return f"fused {fused}; {plan.reason}" if fused else plan.reason
