"""The parameters of lax's window reductions as a pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import Array, lax

from jconv._src import options
from jconv._src.compat import is_symbolic
from jconv._src.compat.shards import like_result
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import Ints
from jconv._src.core.pooling import Pooling, PoolOp, Reduction, Span
from jconv._src.primitives.pooling import PoolCall, pool

_OPS: dict[str, tuple[Reduction, PoolOp]] = {
    "reduce_window_sum": ("sum", "pool"),
    "reduce_window_max": ("lax_max", "pool"),
    "select_and_scatter_add": ("lax_max", "spread"),
}
WINDOW_PRIMITIVES = (*_OPS, "reduce_window_min", "reduce_window")


def translate_pooling(
    name: str, params: dict[str, Any], operands: list[Any], result: Any
) -> Callable[..., Array] | str:
    """For arrays of these types: a function of the operands, or the reason why there is none."""
    if name not in _OPS or params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return "it is neither a sum nor a maximum"
    reduction, op = _OPS[name]
    image, windows = (result, operands[0]) if op == "spread" else (operands[0], result)
    ones = (1,) * image.ndim
    if image.dtype.name not in FLOATS:
        return f"it is in {image.dtype}"
    if params.get("base_dilation", ones) != ones:
        return "it has a base dilation"
    if not all(isinstance(n, int) and n > 0 for n in (*image.shape, *windows.shape)):
        return "a size is symbolic or 0"
    axes = zip(
        image.shape,
        windows.shape,
        params["window_dimensions"],
        params["window_strides"],
        params.get("window_dilation", ones),
        [before for before, _ in params["padding"]],
        strict=True,
    )
    spans = [Span.regular(size, *map(int, rest), counted=(0, size)) for size, *rest in axes]
    return _pooling(reduction, op, spans, result)


def translate_spreading(
    params: dict[str, Any], pads: Sequence[Ints], windows: Any, result: Any
) -> Callable[..., Array] | str:
    """JAX writes the gradient of sums over windows as such sums of the padded cotangent.

    `pads` are the amounts of zeros, as lax.pad has them, and `windows` is the cotangent's type.
    """
    ones = (1,) * result.ndim
    steps = params["window_strides"], params["base_dilation"]
    if steps != (ones, ones) or any(map(any, params["padding"])) or result.dtype.name not in FLOATS:
        return "it is no gradient"
    if is_symbolic(*result.shape, *windows.shape) or not (result.size and windows.size):
        return "a size is symbolic or 0"
    spans = []
    for size, count, kernel, dilation, (low, high, gap) in zip(
        result.shape,
        windows.shape,
        params["window_dimensions"],
        params["window_dilation"],
        pads,
        strict=True,
    ):
        if min(low, high, before := (kernel - 1) * dilation - low) < 0:
            return "it is no gradient"
        numbers = map(int, (kernel, gap + 1, dilation, before))
        spans.append(Span.regular(size, count, *numbers, counted=(0, size)))
    return _pooling("sum", "spread", spans, result)


def _pooling(
    reduction: Reduction, op: PoolOp, spans: list[Span], result: Any
) -> Callable[..., Array] | str:
    pooled = [
        axis for axis, span in enumerate(spans) if span != Span(span.size, span.size, span.counted)
    ]
    if not pooled or pooled[-1] - pooled[0] >= 3:
        return "its windows span no axis, or over three"
    pooling = Pooling(reduction, pooled[0], tuple(spans[pooled[0] : pooled[-1] + 1]))
    label = "max_pool" if pooling.is_max else "sum_pool"
    call = PoolCall(
        dtype=result.dtype, name=label, pooling=pooling, options=options.current.value, op=op
    )
    return like_result(partial(pool, call), result)
