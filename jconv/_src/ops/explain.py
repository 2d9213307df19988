"""Report what jconv would run, without running it."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.core.geometry import Ints
from jconv._src.planning import choice
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.linear_op import Call, traced_calls


class Record(NamedTuple):
    op: str
    shapes: tuple[Ints, ...]  # The operands, then the result.
    flops: int
    algorithm: str


class Explanation(tuple[Record, ...]):
    """A sequence of records that prints as a table."""

    def __repr__(self) -> str:
        rows = [Record._fields]
        for op, (*operands, result), flops, algorithm in self:
            shapes = f"{', '.join(map(str, operands))} -> {result}"
            rows.append((op, shapes, f"{flops:,}", algorithm))
        ops, shapes_width, flops_width, _ = (
            max(map(len, cells)) for cells in zip(*rows, strict=True)
        )
        return "\n".join(
            f"{a:{ops}}  {b:{shapes_width}}  {c:>{flops_width}}  {d}" for a, b, c, d in rows
        )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """List the jconv ops that `fn(*args, **kwargs)` needs, with the algorithm chosen for each.

    >>> import jconv
    >>> x = jax.ShapeDtypeStruct((1, 32, 100), "float32")
    >>> explain(jconv.conv, x, np.ones((32, 1, 3), "float32"), groups=32, algorithm="lax")
    op    shapes                                    flops  algorithm
    conv  (1, 32, 100), (32, 1, 3) -> (1, 32, 98)  18,816  lax

    Nothing runs, so a `jax.ShapeDtypeStruct` can stand for an array. The choice is the one for
    JAX's default device. Shapes have one batch axis and PyTorch's weight layout, and an op in a
    loop is listed once.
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
        return Record(op, shapes, prod(shapes[0]) if adds else 0, "add" if adds else "copy")
    here = replace(call, platform=jax.default_backend())
    dtype = here.product_dtype(types[0].dtype, types[1].dtype)
    problem = here.problem(op, shapes[0], shapes[1], dtype)
    forward = "data_grad" if call.transposed else "conv"
    suffix = {forward: "", "weight_grad": "_grad_weight"}.get(op, "_grad_input")
    flops = 2 * problem.batch * prod(call.geometry.grid) * prod(problem.w_shape)
    return Record(f"{call.name}{suffix}", shapes, flops, choice.select(problem, call.algorithm))
