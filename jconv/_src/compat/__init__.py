"""Every JAX version test, and every use of a JAX name that has no promise of stability."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jconv._src.compat.private import LAYOUTS, OPTIONAL, PRIMITIVES

# Before, XLA's CPU back end fuses across optimization barriers.
BARRIERS_STOP_FUSION = jax.__version_info__ >= (0, 11)
# Before, it vectorizes a short convolution inside a loop at any rank, and not only in 1-D.
VECTORIZES_ANY_STENCIL = jax.__version_info__ < (0, 11)

ARRAY = OPTIONAL.get("ArrayImpl", None)  # The class of a concrete array.
_TRACER = OPTIONAL.get("Tracer", ())
_INCONCLUSIVE = OPTIONAL.get("InconclusiveDimensionOperation", Exception)
is_jax_type = OPTIONAL.get("valid_jaxtype", lambda array: array.dtype.kind in "biufcV")
# Of sizes that may be symbolic.
larger, smaller = OPTIONAL.get("max_dim", max), OPTIONAL.get("min_dim", min)


def why_no_primitives() -> str | None:
    return PRIMITIVES.lack


def is_traced(value: Any) -> bool:
    return isinstance(value, _TRACER)


def surely(condition: Callable[[], Any]) -> bool:
    """False too if it depends on a size that `jax.export` leaves open."""
    try:
        return bool(condition())
    except _INCONCLUSIVE:
        return False


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def default_matmul_precision() -> Any:
    return jax.config.values["jax_default_matmul_precision"]


def after_each_compilation(function: Callable[[], None]) -> None:
    """It is called on the thread that compiled, after a hit in the persistent cache too."""

    def listener(event: str, duration_secs: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            function()

    jax.monitoring.register_event_duration_secs_listener(listener)


def run_on_the_cpu(
    function: Callable[..., Any], has_64_bits: bool = False, arrays: Sequence[Any] = ()
) -> Any:
    """Compile and run it now, outside the caller's traces, meshes and guards."""

    def run() -> Any:
        with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.enable_x64(has_64_bits):
            return jax.device_get(jax.jit(function).lower(*arrays).compile()(*arrays))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def pin_row_major(array: Array) -> Array:
    if LAYOUTS.missing:
        return array
    return LAYOUTS.with_layout_constraint(array, LAYOUTS.Layout(tuple(range(array.ndim))))


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside shard_map, the operands of a primitive must vary over the same mesh axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(union - axes), to="varying") if union - axes else array
        for array, axes in zip(arrays, varying, strict=True)
    ]


def unsharded_type(like: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """The abstract value of a result that lives on the same mesh as the operand `like`."""
    sharding = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
