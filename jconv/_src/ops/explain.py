"""Report what jconv would run, without running it."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.core.geometry import Ints
from jconv._src.planning.targets import default_target
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.linear_op import Call, traced_calls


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

    calls = traced_calls(run, abstract)
    return Explanation(_record(op, call, types) for op, call, types in calls if call.name)


def _is_data(leaf: Any) -> bool:
    """Whether to trace an argument. Integer arrays may be options, such as a stride."""
    is_float = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return is_float or isinstance(leaf, jax.ShapeDtypeStruct)


def _record(op: Any, call: Call, types: list[Any]) -> Record:
    shapes = tuple(array.shape for array in types)
    if not isinstance(call, ConvCall):
        adds = op in ("fold", "pad_grad")
        record = Record(op, shapes, prod(shapes[0]) if adds else 0, "add" if adds else "copy")
        return record.because("it has one form")
    here = replace(call, target=default_target())
    op = call.forward_op if op in ("layer", "quantized") else op
    problem = here.problem(op, *types[:2])
    plan = here.plan(problem)
    suffix = {call.forward_op: "", "weight_grad": "_grad_weight"}.get(op, "_grad_input")
    flops = 2 * problem.batch * prod(call.geometry.grid) * problem.weight_size
    shapes = replace(problem, weight_order="OIK").shapes
    record = Record(f"{call.name}{suffix}", shapes, flops, plan.algorithm)
    return record.because(plan.reason, plan.backend)
