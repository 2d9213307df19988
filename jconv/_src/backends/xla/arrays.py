"""Small array helpers that the formulations share."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.fence import fenced
from jconv._src.compat import is_symbolic
from jconv._src.core.geometry import Pair
from jconv._src.core.target import Target

T = TypeVar("T")

VECTOR_LANES = 8  # float32 values in a 256-bit register.
LONG_ROW = 32  # XLA pads longer rows with masked loads, up to 4x slower than it concatenates.


def zero_pad(array: Array, first_axis: int, padding: Iterable[Pair]) -> Array:
    """Pad consecutive axes with zeros. Negative amounts crop, however large they are."""
    config = [(0, 0, 0)] * array.ndim
    for axis, (before, after) in enumerate(padding, first_axis):
        size = array.shape[axis]
        if not is_symbolic(size, before, after) and min(before, after) <= -size:
            before, after = -size, size + before + after  # Nothing of the array is left.
        config[axis] = (before, after, 0)
    if all(amounts == (0, 0, 0) for amounts in config):
        return array
    return lax.pad(array, np.zeros((), array.dtype), config)


def padded_copy(target: Target, array: Array, first_axis: int, padding: Iterable[Pair]) -> Array:
    """`zero_pad` into memory, once: a pad fused into its readers tests bounds at every tap."""
    pairs = list(padding)
    if max(map(max, pairs)) <= 0:
        return zero_pad(array, first_axis, pairs)
    if first_axis + len(pairs) < array.ndim or array.shape[-1] <= LONG_ROW or min(pairs[-1]) < 0:
        return fenced(target, lambda: zero_pad(array, first_axis, pairs))

    def concatenated() -> Array:
        before, after = (jnp.zeros((*array.shape[:-1], n), array.dtype) for n in pairs[-1])
        return zero_pad(jnp.concatenate([before, array, after], -1), first_axis, pairs[:-1])

    return fenced(target, concatenated)


def total(terms: Iterable[Array]) -> Array:
    return reduce(add, terms)


def for_each_block(count: int, limit: int, step: Callable[[Any, int, T], T], carry: T) -> T:
    """Run `step(start, length, carry)` over `range(count)` in blocks of at most `limit`."""
    # A length that divides the count saves compiling a shorter last block.
    length = next(
        (n for n in range(min(limit, count), limit // 2, -1) if count % n == 0), min(limit, count)
    )
    whole, rest = divmod(count, length)
    carry = lax.fori_loop(0, whole, lambda i, carry: step(i * length, length, carry), carry)
    return step(count - rest, rest, carry) if rest else carry


def slice_at(array: Array, start: Any, length: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def write_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)


def add_at(array: Array, part: Array, start: Any, axis: int) -> Array:
    return write_at(array, slice_at(array, start, part.shape[axis], axis) + part, start, axis)
