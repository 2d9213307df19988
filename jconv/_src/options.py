"""The defaults that `jconv.options` sets."""

import os
from typing import NamedTuple

import jax


class Options(NamedTuple):
    algorithm: str | None  # Preferred wherever it does not decline.
    native: bool
    # Not the user's, but what is known of the program around an op. A kernel's price depends on it.
    calls: float = 1  # Of kernels, in one run of the program. Endless for an op traced in a loop.
    in_loop: bool = False  # In the finished program, which only the compiler sees.


def _native_by_default() -> bool:
    value = os.environ.get("JCONV_NATIVE") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"jconv: the variable JCONV_NATIVE must be 0 or 1, not {value!r}.")
    return value == "1"


# Each thread has its own value, which is part of the key of jit's cache.
current = jax.make_user_context(Options(algorithm=None, native=_native_by_default()))
