"""Small array helpers that the formulations share."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jconv._geometry import Pair

T = TypeVar("T")

VECTOR_LANES = 8  # float32 values in a 256-bit register.

# Before JAX 0.11, XLA's CPU back end fuses across optimization barriers.
BARRIERS_STOP_FUSION = jax.__version_info__ >= (0, 11)


def axes_of(layout: str, ndim: int) -> dict[str, range]:
    """Map each letter of a layout to its axes. K (kernel) and S (spatial) stand for one per rank.

    >>> axes_of("NSC", 4)
    {'N': range(0, 1), 'S': range(1, 3), 'C': range(3, 4)}
    """
    wide = sum(letter in "KS" for letter in layout)
    rank = (ndim - len(layout) + wide) // max(wide, 1)
    axes, start = {}, 0
    for letter in layout:
        axes[letter] = range(start, start + (rank if letter in "KS" else 1))
        start = axes[letter].stop
    return axes


def permute(array: Array, source: str, target: str) -> Array:
    axes = axes_of(source, array.ndim)
    return lax.transpose(array, [axis for letter in target for axis in axes[letter]])


def split_axis(array: Array, axis: int, count: int) -> Array:
    """Split an axis in two, of which the first has length `count`."""
    shape = array.shape
    return array.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])


def zero_pad(array: Array, first_axis: int, padding: Iterable[Pair]) -> Array:
    """Pad consecutive axes with zeros. Negative amounts crop, however large they are."""
    config = [(0, 0, 0)] * array.ndim
    for axis, (before, after) in enumerate(padding, first_axis):
        size = array.shape[axis]
        if min(before, after) <= -size:  # Nothing of the array is left.
            before, after = -size, size + before + after
        config[axis] = (before, after, 0)
    if not any(before or after for before, after, _ in config):
        return array
    return lax.pad(array, np.zeros((), array.dtype), config)


def total(terms: Iterable[Array]) -> Array:
    return reduce(add, terms)


def accumulation_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values are summed: at least 32 bits wide."""
    dtype = np.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def common_dtype(first: DTypeLike, second: DTypeLike) -> np.dtype:
    """Promote as `jax.numpy` does by default, even if the caller asked for strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(first, second))


def nominal(batch: Any) -> int:
    """A batch size to plan with. Under `jax.export` the real one may be symbolic."""
    return batch if isinstance(batch, int) else 4


def materialized(compute: Callable[[Array], Array], operand: Array) -> Array:
    """Write `compute(operand)` to memory, so that it is not recomputed inside each reader."""

    def behind_barrier(operand: Array) -> Array:
        return lax.optimization_barrier(compute(operand))

    def behind_branch(operand: Array) -> Array:
        result = jax.eval_shape(compute, operand)
        always = lax.optimization_barrier(np.True_)
        return lax.cond(always, compute, lambda _: jnp.zeros(result.shape, result.dtype), operand)

    if BARRIERS_STOP_FUSION:
        return behind_barrier(operand)
    return lax.platform_dependent(operand, cpu=behind_branch, default=behind_barrier)


def reordered(array: Array, source: str, target: str) -> Array:
    """Permute in memory. Unless the result is flattened, XLA only relabels the axes."""
    flat = materialized(lambda a: lax.collapse(permute(a, source, target), 1), array)
    axes = axes_of(source, array.ndim)
    return flat.reshape([array.shape[axis] for letter in target for axis in axes[letter]])


def for_each_block(count: int, limit: int, step: Callable[[Any, int, T], T], carry: T) -> T:
    """Run `step(start, length, carry)` over `range(count)` in blocks of at most `limit`."""
    # A length that divides the count saves compiling the step a second time.
    lengths = range(min(limit, count), limit // 2, -1)
    length = next((n for n in lengths if count % n == 0), min(limit, count))
    whole, rest = divmod(count, length)
    carry = lax.fori_loop(0, whole, lambda i, carry: step(i * length, length, carry), carry)
    return step(count - rest, rest, carry) if rest else carry


def slice_at(array: Array, start: Any, length: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def write_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def add_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return write_at(array, slice_at(array, start, part.shape[axis], axis) + part, start, axis)
