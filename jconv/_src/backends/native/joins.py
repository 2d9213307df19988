"""Concatenate arrays on all threads. XLA does it on one."""

from dataclasses import dataclass
from itertools import accumulate
from math import prod

import jax
import numpy as np
from jax import Array

from jconv._src.backends.native.codegen.ir import Value
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, Array2D, Body, Routine
from jconv._src.backends.native.pipeline.search import useful_workers
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.core import rates
from jconv._src.core.geometry import ceil_div
from jconv._src.core.target import Cpu

TASK_BYTES = 1 << 16


@dataclass(frozen=True)
class Join(Routine):
    """A task writes one range of the result's bytes. Each row has a piece of each array."""

    size: int
    row_size: int
    pieces: Array2D  # Each one's buffer, its start in a row, and its length.

    def emit(self, f: Body, task: Value) -> None:
        first, result = task * TASK_BYTES, f.buffer(RESULT)
        end = f.minimum(first + TASK_BYTES, self.size)
        for row in f.loop(first // self.row_size, ceil_div(end, self.row_size)):
            for buffer, offset, length in self.pieces.rows():
                start = row * self.row_size + offset
                low, high = f.maximum(start, first), f.minimum(start + length, end)
                with f.when(low < high):
                    source = f.buffer(buffer) + (row * length + low - start)
                    f.invoke("memcpy", result + low, source, high - low)


def join(cpu: Cpu, axis: int, result: jax.ShapeDtypeStruct, *arrays: Array) -> Array:
    lengths = [prod(array.shape[axis:]) * array.dtype.itemsize for array in arrays]
    *starts, row_size = accumulate(lengths, initial=0)
    size = prod(result.shape[:axis]) * row_size
    pieces = np.array([range(FIRST, FIRST + len(arrays)), starts, lengths]).T
    routine, tasks = Join(size, row_size, pieces), ceil_div(size, TASK_BYTES)
    workers = useful_workers(3 * size / rates.STREAMED_BYTES_PER_CYCLE, tasks, cpu.threads)
    return Program([Stage(tasks, routine)], 0, 0, workers)(result, *arrays)
