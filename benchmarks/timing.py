"""Contestants take turns for three rounds, and the best round's median counts."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)

HEAP_BYTES = 1 << 30
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_ARENA_MAX": "1",  # The arenas of other threads map every block over 64 MB afresh.
}


def keep_freed_memory() -> None:
    """Restart with glibc told to reuse large blocks. Otherwise page faults swamp large rows."""
    if not _KEEP_FREED_MEMORY.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, {**_KEEP_FREED_MEMORY, **os.environ})
    bytearray(HEAP_BYTES)  # Touched and freed, so that no contestant pays for growing the heap.


def in_a_plain_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call it in a new process, with glibc's allocator as users have it."""
    for name in _KEEP_FREED_MEMORY:
        os.environ.pop(name, None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _median_seconds(run: Callable[[], object], turn_seconds: float) -> float:
    times: list[float] = []
    while sum(times) < turn_seconds or (len(times) < 4 and sum(times) < 3 * turn_seconds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)  # The first call refills the caches.


def race(
    runs: Mapping[K, Callable[[], object]], turn_seconds: float = 0.1, rounds: int = 3
) -> dict[K, float]:
    """Milliseconds per call. Each function must wait for its own result."""
    medians = [[_median_seconds(run, turn_seconds) for run in runs.values()] for _ in range(rounds)]
    return {
        key: 1e3 * min(times) for key, times in zip(runs, zip(*medians, strict=True), strict=True)
    }
