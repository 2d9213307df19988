"""Report what jconv would run, without running it."""

import re
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Equation
from jconv._src.core.epilogue import Epilogue
from jconv._src.core.geometry import Ints
from jconv._src.ops.epilogue_names import part_names
from jconv._src.planning.targets import default_target
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.fusion import FusedCall
from jconv._src.primitives.linear_op import PREFIX, Call
from jconv._src.primitives.pooling import PoolCall

LEFT_TO_LAX = "left to lax, as {}"  # The scope that `accelerate` gives such an equation.


class _Fields(NamedTuple):
    op: str
    shapes: tuple[Ints, ...]  # The operands, then the result.
    flops: int
    algorithm: str


class Record(_Fields):
    """One op. It unpacks into the four fields, and has two more attributes."""

    __module__ = "jconv._explain"  # An alias that every release keeps, for pickles.

    backend: str = "xla"
    reason: str = ""

    def because(self, reason: str, backend: str = "xla") -> Self:
        self.reason, self.backend = reason, backend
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
    PyTorch's weight layout, and an op in a loop is listed once.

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

    records = map(_record, jaxprs.live_equations(run, abstract))
    return Explanation(record for record in records if record is not None)


def _is_data(leaf: Any) -> bool:
    """Whether to trace an argument. Integer arrays may be options, such as a stride."""
    is_float = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return is_float or isinstance(leaf, jax.ShapeDtypeStruct)


def _record(equation: Equation) -> Record | None:
    op, call = equation.primitive.name.removeprefix(PREFIX), equation.params.get("call")
    types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    shapes = tuple(getattr(array, "shape", ()) for array in types)
    if not isinstance(call, Call):
        return _left_to_lax(equation, shapes)
    if not call.name:
        return None
    call = replace(call, target=default_target())
    if isinstance(call, ConvCall):
        return _convolution(op, call, types)
    if isinstance(call, PoolCall):
        plan = call.plan(problem := call.problem(shapes[0]))
        name = f"{call.name}{'_grad' * (call.op == 'spread')}"
        record = Record(
            name, shapes, prod(problem.windows_shape) * call.pooling.taps, plan.algorithm
        )
        return record.because(plan.reason, plan.backend)
    adds = op in ("fold", "pad_grad")
    record = Record(op, shapes, prod(shapes[0]) if adds else 0, "add" if adds else "copy")
    return record.because("it has one form")


def _left_to_lax(equation: Equation, shapes: tuple[Ints, ...]) -> Record | None:
    name, params = equation.primitive.name, equation.params
    found = re.search(LEFT_TO_LAX.format("([^/()]*)"), jaxprs.scope_of(equation))
    if found is None or "window_strides" not in params:
        return None
    if "dimension_numbers" in params:
        terms = 2 * prod(shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    else:
        terms = prod(params["window_dimensions"])
    return Record(name, shapes, prod(shapes[-1]) * terms, "lax").because(found[0])


def _convolution(op: Any, call: ConvCall, types: list[Any]) -> Record:
    op = call.forward_op if op in ("layer", "quantized") else op
    problem = call.problem(op, *types[:2])
    plan = call.plan(problem)
    is_forward = op == call.forward_op and not (isinstance(call, FusedCall) and call.is_gradient)
    suffix = "" if is_forward else "_grad_weight" if op == "weight_grad" else "_grad_input"
    flops = 2 * problem.batch * prod(call.geometry.grid) * problem.weight_size
    shapes = replace(problem, weight_order="OIK").shapes
    record = Record(f"{call.name}{suffix}", shapes, flops, plan.algorithm)
    fused = ", ".join(part_names(call.epilogue)) if isinstance(call.epilogue, Epilogue) else ""
    return record.because(f"fused {fused}; {plan.reason}" if fused else plan.reason, plan.backend)
