"""This machine, as the native back end sees it."""

import os
import platform
from functools import cache
from importlib.util import find_spec

from jconv._src.backends.native.runtime import xla_ffi
from jconv._src.core.target import Cpu

_SC_LEVEL2_CACHE_SIZE = 191  # Of sysconf, in glibc.
USUAL_CACHE_BYTES = 512 << 10


@cache
def describe() -> Cpu | str:
    """The CPU, or why native kernels cannot run on it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "native kernels are tested only on Linux on x86-64"
    if not find_spec("llvmlite"):
        return "llvmlite is not installed"
    oldest, newest = xla_ffi.KNOWN_VERSIONS
    if not oldest <= xla_ffi.version() <= newest:
        return f"this jconv does not know version {xla_ffi.version()} of XLA's C interface"
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    if not all(map(features.get, ("avx2", "fma", "f16c"))):
        return "this CPU lacks AVX2"
    wide = all(map(features.get, ("avx512f", "avx512bw", "avx512dq", "avx512vl")))
    return Cpu(
        vector_bytes=64 if wide else 32,
        registers=32 if wide else 16,
        cache_bytes=_cache_bytes(),
        threads=len(os.sched_getaffinity(0)),
    )


def _cache_bytes() -> int:
    known = os.sysconf(_SC_LEVEL2_CACHE_SIZE) if platform.libc_ver()[0] == "glibc" else 0
    return known if known > 0 else USUAL_CACHE_BYTES
