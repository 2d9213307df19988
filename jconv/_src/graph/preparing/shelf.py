"""Keep packed weights for as long as the arrays that they were made from."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jconv._src.backends.native.digests import digest_of
from jconv._src.compat.arrays import owns_its_memory
from jconv._src.core import rates

_lock = threading.RLock()
_filled: weakref.WeakSet["Shelf"] = weakref.WeakSet()


class Shelf:
    """For one list of arrays, which it does not keep alive."""

    def __init__(self, sources: Sequence[Array], forget: Callable[[Any], Any]) -> None:
        """`forget` is called when one of them goes, before another can have its identity."""
        self._references = [weakref.ref(source, forget) for source in sources]
        self._sizes = {id(source): source.nbytes for source in sources}
        self._seen: tuple[list[int], bytes] = [], b""
        self.packed: Sequence[Array] = ()
        self.is_settled = False  # Whether it has all that it will get.

    def is_current(self, sources: Sequence[Array]) -> bool:
        """Whether they still hold what was packed."""
        shared, contents = self._seen
        return not contents or _contents(sources, shared) == contents

    def fill(self, sources: Sequence[Array], pack: Callable[..., list[Array]]) -> None:
        """It shares equal copies with other shelves, and stays empty if the rest is over budget."""
        shared = [place for place, source in enumerate(sources) if not owns_its_memory(source)]
        contents = _contents(sources, shared)
        packed = jax.block_until_ready(pack(*sources))
        with _lock:
            others = list(_filled)
            related = [other for other in others if not self._sizes.keys().isdisjoint(other._sizes)]
            copies = [array for other in related for array in other.packed]
            kept = [next((c for c in copies if _are_equal(c, new)), new) for new in packed]
            held = {id(a): a.nbytes for a in (*kept, *(a for o in others for a in o.packed))}
            weights = {key: n for shelf in (self, *others) for key, n in shelf._sizes.items()}
            if sum(held.values()) <= rates.packing_budget(sum(weights.values())):
                self._seen, self.packed = (shared, contents), kept
                _filled.add(self)
            self.is_settled = True


def _contents(sources: Sequence[Array], shared: Sequence[int]) -> bytes:
    """A hash of those that may be views, and a sample of all.

    JAX forbids writing to its own arrays, but DLPack lets another library's optimizer do it.
    """
    return digest_of(*(sources[place] for place in shared)) + b"".join(map(_sample, sources))


def _sample(array: Array) -> bytes:
    quarter = array.size // 4  # It has twice as many bytes or more, whatever its dtype.
    return ctypes.string_at(array.unsafe_buffer_pointer() + quarter, min(quarter, 128))


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.array_equal(*jax.device_get((first, second)))
