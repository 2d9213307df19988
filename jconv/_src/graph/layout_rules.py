"""How each kind of node runs on values whose channels have been moved to the last axis."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from jconv._src.compat.jaxprs import Equation
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Ints
from jconv._src.graph.nodes import operand_types, product_of
from jconv._src.graph.terms import keeps_order, spelling
from jconv._src.primitives.pooling import PoolCall
from jconv._src.primitives.sampling import ResampleCall

RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_ELEMENTWISE = ("convert_element_type", "copy", "pow", "integer_pow", "stop_gradient")
_WINDOW = ["window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"]
_PER_AXIS = {"pad": ["padding_config"], "slice": ["start_indices", "limit_indices", "strides"]}
_PER_AXIS |= {f"reduce_window_{kind}": _WINDOW for kind in ("sum", "max", "min")}
_ON_ONE_AXIS = {"concatenate": "dimension", "split": "axis"}


class Moved(NamedTuple):
    """The axes that are moved, as the program has them. None leaves a value as it is."""

    operands: Sequence[int | None]
    results: int | None
    changes: dict[str, Any]  # To the node's parameters.


def moved(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def place_after_move(old: int, axis: int, rank: int) -> int:
    return moved(range(rank), axis).index(old)


def of_a_layer(node: Equation) -> Moved | None:
    """For one of floats with its channels first, unless its algorithm or its bits are promised."""
    product = product_of(node)
    if not product or product.call.geometry.channels_last:
        return None
    (op, call), last = product, node.invars[0].aval.ndim - 1
    is_strict = call.problem(op, *operand_types(node)).is_strict
    if not isinstance(call.epilogue, Formula) or call.algorithm or call.causal or is_strict:
        return None
    biases = tuple(operand._replace(axes=(last,)) for operand in call.epilogue.operands)
    call = replace(
        call,
        geometry=replace(call.geometry, channels_last=True),
        epilogue=replace(call.epilogue, operands=biases),
    )
    return Moved([1, *[None] * len(node.invars[1:])], 1, {"call": call})


def of_another_node(node: Equation, shape: Ints, axis: int) -> Moved | None:
    """For one with an operand of this shape, whose channels lie on this axis."""
    name, params, rank = node.primitive.name, node.params, len(shape)
    alike = [axis if atom.aval.ndim == rank else None for atom in node.invars]
    if spelling(node) or name in _ELEMENTWISE:
        return Moved(alike, axis, {})
    if name in _PER_AXIS:
        return Moved(
            alike, axis, {n: params[n] and moved(params[n], axis) for n in _PER_AXIS[name]}
        )
    if key := _ON_ONE_AXIS.get(name):
        return Moved(alike, axis, {key: place_after_move(params[key], axis, rank)})
    if name in ("reduce_sum", "reduce_max"):
        axes = tuple(sorted(place_after_move(old, axis, rank) for old in params["axes"]))
        kept = axis - sum(int(old < axis) for old in params["axes"])
        return Moved(alike, None if axis in params["axes"] else kept, {"axes": axes})
    if name == "transpose":
        new = params["permutation"].index(axis)
        order = tuple(
            place_after_move(old, axis, rank) for old in moved(params["permutation"], new)
        )
        return Moved(alike, new, {"permutation": order})
    if name in RESHAPES:
        return _of_a_reshape(node, shape, axis)
    call = _moved_call(params.get("call"), axis)
    return call and Moved(alike, axis, {"call": call})


def _of_a_reshape(node: Equation, shape: Ints, axis: int) -> Moved | None:
    """It must keep the channels as an axis."""
    new = node.outvars[0].aval.shape
    if prod(new) != prod(shape) or not keeps_order(node):
        return None
    places = (
        n for n in range(len(new)) if (prod(new[:n]), new[n]) == (prod(shape[:axis]), shape[axis])
    )
    return next((Moved([axis], place, {}) for place in places), None)


def _moved_call(call: Any, axis: int) -> Any:
    if isinstance(call, PoolCall):
        field, count = "pooling", len(call.pooling.spans)
    elif isinstance(call, ResampleCall):
        field, count = "resampling", len(call.resampling.forward)
    else:
        return None
    first = (windows := getattr(call, field)).first_axis
    if first <= axis < first + count:
        return None
    changes: dict[str, Any] = {field: replace(windows, first_axis=first - (axis < first))}
    return replace(call, **changes)
