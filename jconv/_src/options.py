"""The defaults that `jconv.options` sets."""

import os
import re
from typing import NamedTuple

import jax


class Options(NamedTuple):
    algorithm: str | None  # Preferred wherever it does not decline.
    native: bool


def _native_by_default() -> bool:
    value = os.environ.get("JCONV_NATIVE") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"jconv: the variable JCONV_NATIVE must be 0 or 1, not {value!r}.")
    return value == "1"


# Each thread has its own value, which is part of the key of jit's cache.
current = jax.make_user_context(Options(algorithm=None, native=_native_by_default()))


def scope_name(options: Options) -> str:
    """Equations carry this, so that `accelerate` can tell under which options each was traced."""
    return f"jconv.options({options.algorithm},{options.native})"


def named_in(scope: str) -> Options | None:
    found = re.findall(r"jconv\.options\((\w+),(\w+)\)", scope)
    return (
        Options(None if found[-1][0] == "None" else found[-1][0], found[-1][1] == "True")
        if found
        else None
    )
