"""A whole quantized convolution as one primitive, so that a kernel can requantize in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src import compat
from jconv._src.compat.primitives import Lowering, define_primitive
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import ConvCall, run
from jconv._src.primitives.layers import batch_layer, layer_type
from jconv._src.primitives.linear_op import PREFIX, MappedAxes


@dataclass(frozen=True, kw_only=True)
class QuantizedCall(ConvCall):
    definition: Callable[..., Array]  # The same in other operations, for the XLA back end.


def quantized(call: QuantizedCall, *arrays: Array) -> Array:
    """Takes the data, the weight and the operands of the call's Requantization."""
    return _primitive.bind(*compat.vary_alike(arrays), call=call)


def kernel_calls(call: QuantizedCall, x: Any, w: Any) -> list[QuantizedCall]:
    """The one for any weight, and then any that is quicker for a symmetric one."""
    recipe = call.plan(call.problem(call.forward_op, x, w)).recipe
    general = replace(call, epilogue=replace(call.epilogue, is_symmetric=False))
    return [general, *[call] * getattr(recipe, "needs_symmetric_weights", False)]


def by_symmetry(
    branches: Sequence[Callable[..., Array]], w: Any, w_zero: Array, *arrays: Array
) -> Array:
    """Of a function for each of the `kernel_calls`, run the one that suits this weight."""
    is_symmetric = jnp.all(w_zero == 128 * (w.dtype == np.uint8))
    return lax.switch(is_symmetric.astype(np.int32), branches, *arrays)


def _lower(lowering: Lowering, call: QuantizedCall, *arrays: Array) -> Array:
    call, (x, w, _, w_zero, *_) = replace(call, target=target_of(lowering)), arrays
    if call.plan(call.problem(call.forward_op, x, w)).backend != "native":
        return call.definition(*arrays)
    branches = [partial(run, call.forward_op, one) for one in kernel_calls(call, x, w)]
    return by_symmetry(branches, w, w_zero, *arrays)


def _batch(arrays: Sequence[Array], axes: MappedAxes, *, call: QuantizedCall) -> tuple[Array, int]:
    return batch_layer(partial(quantized, call), call.definition, arrays, axes)


_primitive = define_primitive(PREFIX + "quantized", layer_type, _lower, _batch)
