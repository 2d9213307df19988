"""What the code that runs now is being traced for."""

from jax._src import core

_LOOPS = {"scan", "fori_loop", "while_body", "while_cond"}


def _purposes() -> list[str]:
    """Of each jaxpr that is being built, such as "jit" or "scan"."""
    trace, found = getattr(getattr(core, "trace_ctx", None), "trace", None), []
    while trace is not None:
        if hasattr(trace, "frame"):
            found.append(trace.frame.debug_info.traced_for)
        trace = getattr(trace, "parent_trace", None)
    return found


def staging_depth() -> int:
    """The jaxprs that are being built, as under `jit`, and not under an eager `grad`."""
    return len(_purposes())


def is_in_loop() -> bool:
    return not _LOOPS.isdisjoint(_purposes())
