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
from jconv._src.compat.arrays import on_lending, owns_its_memory
from jconv._src.core import rates

_lock = threading.RLock()
_filled: weakref.WeakSet["Shelf"] = weakref.WeakSet()
_watches: weakref.WeakSet["_Watch"] = weakref.WeakSet()


class _Watch:
    """A hash of the arrays that share their memory, and a sample of all.

    The sample is for a library that writes to a read-only NumPy view.
    """

    def __init__(self, sources: Sequence[Array]) -> None:
        addresses = [source.unsafe_buffer_pointer() for source in sources]
        with _lock:
            self._shared = [n for n, source in enumerate(sources) if not owns_its_memory(source)]
            self.private = {*addresses} - {addresses[place] for place in self._shared}
            self.was_lent = False
            _watches.add(self)
        self._samples = list(map(_sample, addresses, sources))
        self._first = self._contents(sources)

    def _contents(self, sources: Sequence[Array]) -> bytes:
        return digest_of(*(sources[place] for place in self._shared)) + b"".join(self._samples)

    def sees_no_change(self, sources: Sequence[Array]) -> bool:
        """None of them may be deleted."""
        return not self.was_lent and self._contents(sources) == self._first


class Shelf:
    """For one list of arrays, which it does not keep alive."""

    def __init__(self, sources: Sequence[Array], forget: Callable[[Any], Any]) -> None:
        """`forget` is called when one of them goes, before another can have its identity."""
        self._references = [weakref.ref(source, forget) for source in sources]
        self._sizes = {id(source): source.nbytes for source in sources}
        self._watch: _Watch | None = None
        self.packed: Sequence[Array] = ()
        self.is_settled = False  # Whether it has all that it will get.

    def is_current(self, sources: Sequence[Array]) -> bool:
        """Whether they still hold what was packed."""
        return self._watch is None or self._watch.sees_no_change(sources)

    def fill(self, sources: Sequence[Array], pack: Callable[..., list[Array]]) -> None:
        """It shares equal copies with other shelves, and stays empty if the rest is over budget."""
        watch = _Watch(sources)
        packed = jax.block_until_ready(pack(*sources))
        with _lock:
            others = list(_filled)
            related = [other for other in others if not self._sizes.keys().isdisjoint(other._sizes)]
            copies = [array for other in related for array in other.packed]
            kept = [next((c for c in copies if _are_equal(c, new)), new) for new in packed]
            held = {id(a): a.nbytes for a in (*kept, *(a for o in others for a in o.packed))}
            weights = {key: n for shelf in (self, *others) for key, n in shelf._sizes.items()}
            if sum(held.values()) <= rates.packing_budget(sum(weights.values())):
                self._watch, self.packed = watch, kept
                _filled.add(self)
            self.is_settled = True


def _sample(address: int, array: Array) -> Any:
    quarter = array.size // 4  # It has twice as many bytes or more, whatever its dtype.
    return (ctypes.c_char * min(quarter, 128)).from_address(address + quarter)


def _note_loan(address: int) -> None:
    with _lock:
        for watch in _watches:
            watch.was_lent |= address in watch.private


on_lending.append(_note_loan)


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.array_equal(*jax.device_get((first, second)))
