"""This machine, as the native back end sees it."""

import os
import platform
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from math import ceil
from pathlib import Path

from jconv._src.backends.native.codegen.features import has_vnni, widest_vectors
from jconv._src.backends.native.runtime import xla_ffi
from jconv._src.core.target import Cpu

_SC_LEVEL2_CACHE_SIZE = 191  # Of sysconf, in glibc.
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # A container's time, and the period that it is for.
USUAL_CACHE_BYTES = 512 << 10


@cache
def describe() -> Cpu | str:
    """The CPU, or why native kernels cannot run on it."""
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "native kernels are tested only on Linux, on x86-64 and ARM"
    if not find_spec("llvmlite"):
        return "llvmlite is not installed"
    if not xla_ffi.OLDEST_VERSION <= xla_ffi.version() < xla_ffi.NEXT_MAJOR_VERSION:
        return f"this jconv does not know version {xla_ffi.version()} of XLA's C interface"
    is_arm = platform.machine() == "aarch64"
    width = 16 if is_arm else widest_vectors()
    if not width:
        return "this CPU lacks AVX2"
    return Cpu(
        vector_bytes=width,
        registers=16 if width == 32 else 32,
        has_vnni=has_vnni(width),
        cache_bytes=_cache_bytes(),
        threads=_threads(),
    )


def _threads() -> int:
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # There is no quota.
        time, period = map(int, CPU_QUOTA.read_text().split())
        count = min(count, ceil(time / period))
    return count


def _cache_bytes() -> int:
    known = os.sysconf(_SC_LEVEL2_CACHE_SIZE) if platform.libc_ver()[0] == "glibc" else 0
    return known if known > 0 else USUAL_CACHE_BYTES
