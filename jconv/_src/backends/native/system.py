"""All that the native back end asks of the operating system."""

import ctypes
import os
import platform
import struct
from contextlib import suppress
from math import ceil
from pathlib import Path

NAME = platform.system()
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_MACHINES = {"Linux": ("x86_64", "aarch64"), "Windows": ("AMD64",), "Darwin": ("arm64",)}

# By library, what generated code may call. LLVM adds such calls to clear and to copy memory, and on
# Windows to touch each page of a large frame.
_MEMORY, _MATH = "calloc free memcpy memmove memset", "sin sinf cos cosf"
SYMBOLS: dict[str, dict[str | None, str]] = {
    "Linux": {None: f"{_MEMORY} sched_yield getpid madvise process_vm_readv", "libm.so.6": _MATH},
    "Darwin": {None: f"{_MEMORY} {_MATH} sched_yield bzero"},
    "Windows": {
        "ucrtbase": f"{_MEMORY} {_MATH}",
        "kernel32": "SwitchToThread",
        "ntdll": "__chkstk",
    },
}

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # A container's time, and the period that it is for.
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_SC_LEVEL2_CACHE_SIZE = 191  # Of sysconf, in glibc.
_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}  # Linux's auxiliary vector, and a bit.


def why_unsupported() -> str | None:
    if platform.machine() not in _MACHINES.get(NAME, ()):
        return f"there are no native kernels for {NAME} on {platform.machine()}"
    return None


def needs_a_self_check() -> bool:
    """The tests have never run on such a system."""
    return NAME == "Darwin"


def cache_folder() -> Path:
    return Path.home() / ("Library/Caches" if NAME == "Darwin" else ".cache") / "jconv"


def yield_function() -> str:
    return "SwitchToThread" if NAME == "Windows" else "sched_yield"


def symbol_addresses() -> dict[str, int]:
    """A missing one raises here. In LLVM, it would end the process."""
    return {
        name: ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        for library, names in SYMBOLS[NAME].items()
        for name in names.split()
    }


def usable_cores() -> int:
    if NAME != "Linux":
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # There is no quota.
        time, period = map(int, CPU_QUOTA.read_text().split())
        count = min(count, ceil(time / period))
    return count


def cache_bytes() -> int:
    """One fast core's share of the second-level cache, or 0 if the system does not tell."""
    if NAME == "Darwin":
        return _sysctl("hw.perflevel0.l2cachesize") // max(1, _sysctl("hw.perflevel0.cpusperl2"))
    if NAME == "Windows":
        return _windows_cache_bytes()
    return max(0, os.sysconf(_SC_LEVEL2_CACHE_SIZE)) if platform.libc_ver()[0] == "glibc" else 0


def _sysctl(name: str) -> int:
    """0 if there is no such entry."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    read = ctypes.CDLL(None).sysctlbyname
    read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value


def _windows_cache_bytes() -> int:
    describe, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32()
    describe(None, ctypes.byref(size))
    describe(entries := ctypes.create_string_buffer(size.value), ctypes.byref(size))
    # Of each entry: its kind, which is 2 for a cache, and then that cache's level and size.
    caches = struct.iter_unpack("8xI4xB3xI8x", entries.raw)
    return next((size for kind, level, size in caches if kind == level == 2), 0)


def arm_features() -> dict[str, bool]:
    """LLVM does not look for these."""
    if NAME == "Darwin":
        return {"dotprod": True, "i8mm": False}  # LLVM's model is too coarse to judge smmla here.
    read = ctypes.CDLL(None).getauxval
    read.restype, read.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return {name: bool(read(word) >> bit & 1) for name, (word, bit) in _ARM_CAPABILITIES.items()}


def huge_pages_need_advice() -> bool:
    """They may also be always on, or off."""
    return NAME == "Linux" and HUGE_PAGES.is_file() and "[madvise]" in HUGE_PAGES.read_text()
