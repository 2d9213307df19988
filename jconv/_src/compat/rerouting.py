"""Replace the way in which JAX lowers lax's convolution for a CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax._src import dispatch
from jax._src.interpreters import mlir

from jconv._src.compat.primitives import is_lowering_an_op, lower_as, lowering_of

_PRIMITIVE = lax.conv_general_dilated_p
_ORIGINAL = mlir._platform_specific_lowerings["cpu"][_PRIMITIVE].rule

# From the parameters, and the types of the operands and the result, to a function of the operands.
Route = Callable[..., Callable[..., Array] | str]


def reroute_convolutions(route: Route | None) -> None:
    """The original rule serves jconv's own ops, exports, and what the route gives a string for."""

    def rule(context: Any, *operands: Any, **params: Any) -> Any:
        if route and not is_lowering_an_op.get() and not lowering_of("cpu", context).exporting:
            function = route(params, *context.avals_in, *context.avals_out)
            if callable(function):
                return lower_as(function, context, *operands)
        return _ORIGINAL(context, *operands, **params)

    mlir.register_lowering(_PRIMITIVE, _ORIGINAL if route is None else rule, platform="cpu")
    # A cache would mix up jconv's own convolutions with the others. Sharding needs the devices.
    for flagged in (mlir._uncacheable_primitives, dispatch.prim_requires_devices_during_lowering):
        (flagged.discard if route is None else flagged.add)(_PRIMITIVE)
    jax.clear_caches()
