"""Start the native back end, or find out why it cannot run."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np

from jconv._src.backends.native.runtime import handler, host, self_check
from jconv._src.backends.native.runtime.program import Program
from jconv._src.compat import run_on_the_cpu, why_no_primitives
from jconv._src.core import rates
from jconv._src.core.target import Cpu


@cache
def start() -> str | None:
    """Compiling the handler takes every name that jconv needs of llvmlite."""
    try:
        obstacle = why_no_primitives() or host.describe()
        if isinstance(obstacle, str):
            return obstacle
        if failure := self_check.why_it_failed():
            return failure
        handler.register()
    except Exception as error:  # Whatever a new version breaks, the ops must still run.
        return f"starting it raised {error!r}"
    return None


def native_cpu(is_lowering: bool) -> Cpu | str:
    """Work that is cut for more threads than XLA has takes up to four times the time."""
    cpu = start() or handler.why_xla_is_strange() or host.describe()
    if isinstance(cpu, str) or not is_lowering or cpu.threads <= rates.USUAL_WORKERS:
        return cpu
    return replace(cpu, threads=min(cpu.threads, _pool_size()))


@cache
def _pool_size() -> int:
    """Only a running call can ask. This one has no tasks."""
    run_on_the_cpu(lambda: Program([], 1, 0, 2)(jax.ShapeDtypeStruct((), np.int32)))
    return handler.pool_size.value
