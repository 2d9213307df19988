"""What this CPU can do at best, to set beside each row's rate."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import race
from jconv._src.backends.native.codegen.ir import Value, Variable
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, Body, Routine, Static
from jconv._src.backends.native.codegen.vectors import Simd, Vectors
from jconv._src.backends.native.runtime import host
from jconv._src.backends.native.runtime.program import Program, Stage

STEPS, STREAMED_BYTES = 1 << 19, 8 << 20


class Rates(NamedTuple):
    gflops: float
    gigabytes: float  # Per second, read and written together.


@dataclass(frozen=True)
class _Multiply(Routine):
    simd: Static[Simd]
    sums: Static[int]

    def emit(self, f: Body, task: Value) -> None:
        v, values = Vectors(f, self.simd), f.buffer(FIRST, "float32")
        totals, factor = [Variable(v.read(values + n)) for n in range(self.sums)], v.read(values)
        for _ in f.loop(0, STEPS):
            for total in totals:
                v.add_product(total, factor, factor)
        v.write(
            f.buffer(RESULT, "float32") + task * v.lanes,
            reduce(operator.add, map(Variable.get, totals)),
        )


def measure() -> Rates | None:
    """Multiply-adds in registers on every thread, and XLA's own `x + 1`."""
    cpu = host.describe()
    if isinstance(cpu, str) or jax.default_backend() != "cpu":
        return None
    routine, tasks = (
        _Multiply(Simd(cpu.vector_bytes, "float32"), cpu.registers - 4),
        4 * cpu.threads,
    )
    program = Program([Stage(tasks, routine)], 1, 0, cpu.threads)
    result = jax.ShapeDtypeStruct((tasks * routine.simd.lanes,), np.float32)
    x = jnp.ones(STREAMED_BYTES // 4)
    functions = {"multiply": jax.jit(partial(program, result)), "stream": jax.jit(lambda x: x + 1)}
    ms = race(
        {name: partial(lambda f: f(x).block_until_ready(), f) for name, f in functions.items()},
        rounds=10,
    )
    flops = 2 * tasks * STEPS * routine.sums * routine.simd.lanes
    return Rates(flops / ms["multiply"] / 1e6, 2 * STREAMED_BYTES / ms["stream"] / 1e6)
