"""Whether anything but JAX can write to an array's memory."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jconv._src.compat import ARRAY

_JAX = os.path.dirname(jax.__file__) + os.sep
# These parts of JAX make arrays only by running programs.
_COMPUTING = tuple(
    os.path.join(_JAX, "_src", name) for name in ("numpy", "nn", "lax", "random", "stages")
)
_RUNNING = ("ExecuteReplicated.__call__", "apply_primitive")

# By address. A borrower keeps the array alive.
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
on_lending: list[Callable[[int], None]] = []  # Each gets the address.


def owns_its_memory(array: Any) -> bool:
    """A program's result does, until it is lent. What `device_put` makes may be a view.

    Only the traceback of its making tells them apart. Outside JAX, that ends in a jitted call.
    """
    traceback = getattr(array, "traceback", None) if type(array) is ARRAY else None
    if not (frames := getattr(traceback, "frames", None)):
        return False
    if _lent and array.unsafe_buffer_pointer() in _lent:
        return False
    file, function = frames[0].file_name, frames[0].function_name
    return not file.startswith(_JAX) or file.startswith(_COMPUTING) or function in _RUNNING


def _noting_loans(export: Callable[..., Any]) -> Callable[..., Any]:
    """DLPack cannot mark memory as read-only, and JAX does not tell who holds it."""

    @functools.wraps(export)
    def lend(array: Any, *args: Any, **kwargs: Any) -> Any:
        capsule = export(array, *args, **kwargs)
        if array.device.platform == "cpu":
            _lent[address := array.unsafe_buffer_pointer()] = array
            for listener in on_lending:
                listener(address)
        return capsule

    return lend


if ARRAY is not None:
    ARRAY.__dlpack__ = _noting_loans(ARRAY.__dlpack__)
