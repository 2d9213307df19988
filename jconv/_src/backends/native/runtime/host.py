"""This machine, as the planner sees it."""

from functools import cache
from importlib.util import find_spec

from jconv._src.backends.native import system
from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.runtime import xla_ffi
from jconv._src.core.target import Cpu

# A core's share of the second-level cache, by the start of LLVM's name for it. Where chips differ,
# it is that of the most common one.
_CACHE_KILOBYTES = {
    "apple-": 3072,
    "ampere1": 2048,
    "neoverse-v1": 1024,
    "neoverse-v": 2048,
    "neoverse-n": 1024,
    "cortex-x": 1024,
    "cortex-a5": 128,
    **dict.fromkeys(("cortex-a72", "cortex-a73"), 256),
    "": 512,
}


@cache
def describe() -> Cpu | str:
    """The CPU, or why native kernels cannot run on it."""
    if reason := system.why_unsupported():
        return reason
    if not find_spec("llvmlite"):
        return "llvmlite is not installed"
    if not xla_ffi.OLDEST_VERSION <= xla_ffi.version() < xla_ffi.NEXT_MAJOR_VERSION:
        return f"this jconv does not know version {xla_ffi.version()} of XLA's C interface"
    own = machine.current()
    if not own.vector_bytes:
        return "this CPU lacks AVX2"
    usual = next(size for name, size in _CACHE_KILOBYTES.items() if own.cpu.startswith(name))
    return Cpu(
        vector_bytes=own.vector_bytes,
        registers=16 if own.vector_bytes == 32 else 32,
        sums_bytes=own.sums_bytes(own.vector_bytes),
        cache_bytes=system.cache_bytes() or usual << 10,
        threads=system.usable_cores(),
    )
