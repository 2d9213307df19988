"""Hash arrays at the speed of memory, to see whether they have been written to."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.backends.native.codegen.ir import Type, Value, Variable
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, Body, Routine
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.backends.native.runtime.startup import native_cpu
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.geometry import ceil_div
from jconv._src.core.target import Cpu

LANES, TASK_BYTES = 64, 1 << 17
_ODD_FACTORS = 0x2F6B_93C5, 0x59D1_E73B


def _mixed(state: Value) -> Value:
    """Each step can be undone, so a change to one word of a lane always shows."""
    for factor in _ODD_FACTORS:
        state = state * factor
        state = state ^ ((state >> 16) & 0xFFFF)
    return state


@dataclass(frozen=True)
class Digest(Routine):
    """A task hashes a range of bytes, in lanes of 32 bits that do not meet."""

    size: int

    def emit(self, f: Body, task: Value) -> None:
        first, step = task * TASK_BYTES, 4 * LANES
        end, state = (
            f.minimum(first + TASK_BYTES, self.size),
            Variable(f.literal(Type("i32", LANES), 1)),
        )
        whole, source, tail = end - end % step, f.buffer(FIRST), f.array("int32", LANES)
        for at in f.loop(first, whole, step):
            state.set(_mixed(state.get() ^ (source + at).to("int32").load(LANES)))
        tail.clear(LANES)
        f.invoke("memcpy", tail, source + whole, end - whole)
        (f.buffer(RESULT, "int32") + task * LANES).store(state.get() ^ tail.load(LANES))


def _digest(cpu: Cpu, array: Array) -> Array:
    if array.dtype.kind == "V" and array.dtype.name not in FLOATS:  # Several may share a byte.
        array = array.astype(np.float32)
    routine, tasks = Digest(array.nbytes), ceil_div(array.nbytes, TASK_BYTES)
    program = Program([Stage(tasks, routine)], 0, 0, min(max(tasks, 1), cpu.threads))
    return program(jax.ShapeDtypeStruct((tasks * LANES,), np.int32), array)


@jax.jit
def _digests(*arrays: Array) -> Array:
    cpu = native_cpu(is_lowering=True)
    assert isinstance(cpu, Cpu)
    return jnp.concatenate([_digest(cpu, array) for array in arrays])


def digest_of(*arrays: Array) -> bytes:
    """Other changes go unseen with a chance of at most one in 2 ** 32."""
    return jax.device_get(_digests(*arrays)).tobytes() if arrays else b""
