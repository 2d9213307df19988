"""Replace the way in which JAX lowers lax's convolution for a CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax._src import dispatch
from jax._src.interpreters import mlir

from jconv._src.compat import lower_as, lowering_of

_PRIMITIVE = lax.conv_general_dilated_p
_ORIGINAL = mlir._platform_specific_lowerings["cpu"][_PRIMITIVE].rule

# From the parameters, and the types of the operands and the result, to a function of the operands.
Route = Callable[..., Callable[..., Array] | str]


class NeverRerouted(lax.ConvDimensionNumbers):
    """Marks jconv's own convolutions. It equals no plain tuple, so JAX's caches keep them apart."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return ~tuple.__hash__(self)


def reroute_convolutions(route: Route | None) -> None:
    """Where the route gives a string, and with None, the original rule applies."""

    def rule(context: Any, *operands: Any, **params: Any) -> Any:
        is_own = isinstance(params["dimension_numbers"], NeverRerouted)
        if route is not None and not is_own and not lowering_of("cpu", context).exporting:
            function = route(params, *context.avals_in, *context.avals_out)
            if callable(function):
                return lower_as(function, context, *operands)
        return _ORIGINAL(context, *operands, **params)

    mlir.register_lowering(_PRIMITIVE, _ORIGINAL if route is None else rule, platform="cpu")
    with_devices = dispatch.prim_requires_devices_during_lowering  # For custom_partitioning.
    (with_devices.discard if route is None else with_devices.add)(_PRIMITIVE)
    jax.clear_caches()
