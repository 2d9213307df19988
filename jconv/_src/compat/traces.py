"""What the code that runs now is being traced for, and what it sees of a tracer."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from jconv._src.compat.private import OPTIONAL

_TRACING_PACKAGES = ("jax", "jaxlib", "jconv")
_LOOPS = {"scan", "fori_loop", "while_body", "while_cond"}


def _purposes() -> list[str]:
    """Of each jaxpr that is being built, such as "jit" or "scan"."""
    trace, found = getattr(OPTIONAL.get("trace_ctx", None), "trace", None), []
    while trace is not None:
        if hasattr(trace, "frame"):
            found.append(trace.frame.debug_info.traced_for)
        trace = getattr(trace, "parent_trace", None)
    return found


def staging_depth() -> int:
    """The jaxprs that are being built, as under `jit`, and not under an eager `grad`."""
    return len(_purposes())


def is_top_level() -> bool:
    """Whether no transformation is under way."""
    return getattr(OPTIONAL.get("trace_ctx", None), "is_top_level", bool)()


def is_in_loop() -> bool:
    return not _LOOPS.isdisjoint(_purposes())


@contextlib.contextmanager
def posing_as(tracer: Any, kind: type) -> Iterator[None]:
    """Have `isinstance(tracer, kind)` hold for all code but JAX's own and jconv's."""
    own: Any = type(tracer)

    def seen_class(_: Any) -> type:
        caller: Any = sys._getframe(1)
        while (module := caller.f_globals.get("__name__", "")) in ("abc", "functools"):
            caller = caller.f_back
        return own if module.partition(".")[0] in _TRACING_PACKAGES else kind

    set_class = vars(object)["__class__"].__set__
    members = {"__slots__": (), "__class__": property(seen_class)}
    set_class(tracer, type(own)(own.__name__, (own,), members))
    try:
        yield
    finally:
        set_class(tracer, own)
