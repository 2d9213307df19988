"""Whether anything but JAX can write to an array's memory."""

import os
from typing import Any

import jax

from jconv._src.compat import ARRAY

_JAX = os.path.dirname(jax.__file__) + os.sep
# These parts of JAX make arrays only by running programs.
_COMPUTING = tuple(
    os.path.join(_JAX, "_src", name) for name in ("numpy", "nn", "lax", "random", "stages")
)
_RUNNING = ("ExecuteReplicated.__call__", "apply_primitive")


def owns_its_memory(array: Any) -> bool:
    """A program's result does. What `device_put` or `from_dlpack` makes may be a view.

    Only the traceback of its making tells them apart. Outside JAX, that ends in a jitted call.
    """
    traceback = getattr(array, "traceback", None) if type(array) is ARRAY else None
    if not (frames := getattr(traceback, "frames", None)):
        return False
    file, function = frames[0].file_name, frames[0].function_name
    return not file.startswith(_JAX) or file.startswith(_COMPUTING) or function in _RUNNING
