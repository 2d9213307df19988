"""The parameters of lax's window reductions as a pooling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax

from jconv._src import options
from jconv._src.compat.shards import like_result
from jconv._src.core.dtypes import FLOATS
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
    pooled = [
        axis for axis, span in enumerate(spans) if span != Span(span.size, span.size, span.counted)
    ]
    if not pooled or pooled[-1] - pooled[0] >= 3:
        return "its windows span no axis, or over three"
    pooling = Pooling(reduction, pooled[0], tuple(spans[pooled[0] : pooled[-1] + 1]))
    label = "max_pool" if pooling.is_max else "sum_pool"
    call = PoolCall(
        dtype=image.dtype, name=label, pooling=pooling, options=options.current.value, op=op
    )
    return like_result(partial(pool, call), result)
