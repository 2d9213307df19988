"""Run native programs without XLA: on guarded memory, for any CPU, and with any thread pool."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import oracle
import pytest
from cases import reorder_weight, to_layout

from jconv._src.backends.native import maps
from jconv._src.backends.native.runtime import handler, host
from jconv._src.backends.native.runtime.program import Program
from jconv._src.backends.native.runtime.xla_ffi import INNER_BYTES, Api, Frame
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Geometry
from jconv._src.core.plan import Plan
from jconv._src.core.problem import ARRAYS, Problem
from jconv._src.core.target import Cpu, Target
from jconv._src.planning.algorithms import by_name

HAS_NATIVE = not isinstance(host.describe(), str)
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason=str(host.describe()))
NATIVE = ("blocked", "planar", "depthwise", "winograd")
ON_WINDOWS = sys.platform == "win32"
LIBC = ctypes.CDLL("kernel32" if ON_WINDOWS else None)
NO_RESERVE, NO_ACCESS = 0x4000 if sys.platform == "linux" else 0, 1
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux and glibc")
ONLY_LANES = int(os.environ.get("JCONV_LANES", 0))  # Spends all seeds on one width.
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def cpu_with(lanes, cache_bytes=1 << 20, threads=2, sums_bytes=False):
    """NEON, AVX2 or AVX-512. No test depends on the CPU that it runs on."""
    lanes = ONLY_LANES or lanes
    return Cpu(4 * lanes, 16 if lanes == 8 else 32, cache_bytes, threads, sums_bytes)


def guarded(shape, dtype, at_end):
    """An array of zeros that touches an unreadable page, with its last byte or its first."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    lazily = {} if ON_WINDOWS else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE}
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * mmap.PAGESIZE, **lazily), np.uint8)
    for offset in (0, mmap.PAGESIZE + span):
        page = ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE)
        if ON_WINDOWS:
            assert LIBC.VirtualProtect(*page, NO_ACCESS, ctypes.byref(ctypes.c_uint32()))
        else:
            assert LIBC.mprotect(*page, 0) == 0
    start = mmap.PAGESIZE + (span - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


class Pool:
    """Stands in for XLA's: it starts a thread for each request, holds them back, or refuses."""

    def __init__(self, behaviour="threads", size=64):
        self.size = size
        self.behaviour, self.threads, self.open_errors, self.message = behaviour, [], 0, None
        self.functions = {
            Api.ThreadPool_Schedule: FUNCTION(self.schedule),
            Api.ThreadPool_NumThreads: FUNCTION(self.count),
            Api.Error_Create: FUNCTION(self.create_error),
            Api.Error_Destroy: FUNCTION(self.destroy_error),
        }

    def count(self, request):
        if self.behaviour == "absent":
            self.open_errors += 1
            return 1
        ctypes.c_int64.from_address((ctypes.c_int64 * 4).from_address(request)[3]).value = self.size
        return 0

    def schedule(self, request):
        if self.behaviour == "refusing":
            self.open_errors += 1
            return 1
        task, data = (ctypes.c_int64 * 5).from_address(request)[3:]
        self.threads.append(threading.Thread(target=FUNCTION(task), args=(data,)))
        if self.behaviour == "threads":
            self.threads[-1].start()
        return 0

    def create_error(self, request):
        self.message = ctypes.string_at((ctypes.c_int64 * 3).from_address(request)[2]).decode()
        return 1

    def destroy_error(self, request):
        self.open_errors -= 1
        return 0

    def drain(self):
        for thread in self.threads:
            if self.behaviour == "busy":
                thread.start()
            thread.join()


def call_handler(attributes, results, operands, pool, sizes=INNER_BYTES):
    """Build XLA's call frame by hand, and return the error's message if there is one."""
    alive = []

    def words(values):
        if isinstance(values, dict):
            values = [values.get(index, 0) for index in range(max(values) + 1)]
        alive.append(np.array(values, np.int64))
        return alive[-1].ctypes.data

    def buffers(arrays):
        return words([words([48, 0, 0, array.ctypes.data]) for array in arrays])

    text = np.frombuffer(attributes["routines"].encode(), np.uint8)
    keys, program = (
        words([0, a.size, a.ctypes.data]) for a in map(attributes.get, ("keys", "words"))
    )
    api = {key: ctypes.cast(value, ctypes.c_void_p).value for key, value in pool.functions.items()}
    frame = {
        **sizes,
        Frame.API: words({0: 192, **api}),
        Frame.OPERAND_COUNT: len(operands),
        Frame.OPERANDS: buffers(operands),
        Frame.RESULT_COUNT: len(results),
        Frame.RESULTS: buffers(results),
        Frame.ATTRIBUTES: words([keys, words([text.ctypes.data, text.size]), program]),
    }
    return pool.message if FUNCTION(handler.address())(words(frame)) else None


def run_program(program, shape, dtype, operands, at_end=True, pool=None):
    return run_for_results(program, [(shape, dtype)], operands, at_end, pool)[0]


def run_for_results(program, kinds, operands, at_end=True, pool=None):
    """Every buffer is guarded. The results and the scratch start as NaN."""

    def copy(array):
        placed = guarded(array.shape, array.dtype, at_end)
        placed[...] = array
        return placed

    kinds = [kinds[0], ((program.scratch_bytes,), np.uint8), *kinds[1:]]
    results = [guarded(*kind, at_end) for kind in kinds]
    for array in results:
        array.reshape(-1).view(np.uint8)[:] = 0xFF
    attributes, pool = program.link(), pool or Pool()
    attributes["words"] = copy(attributes["words"])
    assert call_handler(attributes, results, [copy(array) for array in operands], pool) is None
    copies = [array.copy() for array in (results[0], *results[2:])]
    del attributes, results  # A helper that starts now must touch none of the call's memory.
    pool.drain()
    return copies


def run_map(problem, cpu, arrays, **options):
    def run(program, kinds, operands):
        kinds = [(kind.shape, kind.dtype) for kind in kinds]
        return run_for_results(program, kinds, list(map(np.asarray, operands)), **options)

    kinds = [
        jax.ShapeDtypeStruct([problem.shape[axis] for axis in problem.kept(result)], result.dtype)
        for result in problem.formula.results
    ]
    with jax.enable_x64(), mock.patch.object(Program, "run", run):
        return maps.plan(problem, cpu).recipe(kinds, *arrays)


@dataclass
class Task:
    """One op of a case, as the native back end sees it."""

    case: object
    op: str
    dtype: object = np.float32
    epilogue: object = IDENTITY
    bias: object = None

    def stored(self, name, array):
        if name == "w":
            return np.ascontiguousarray(reorder_weight(array, "OIK", self.case.weight_layout))
        return np.ascontiguousarray(to_layout(array, self.case.channels_last))

    @property
    def problem(self):
        case, dtype = self.case, np.dtype(self.dtype)
        window = [case.options[name] for name in ("stride", "dilation", "padding", "groups")]
        g = Geometry(case.size, case.y.shape[2:], case.kernel, *window, case.channels_last)
        channels = case.w.shape[1], len(case.w) // g.groups
        options = None, False, case.weight_layout, self.epilogue
        return Problem(self.op, g, len(case.x), *channels, (dtype, dtype), dtype, dtype, *options)

    def plan(self, algorithm, cpu):
        plan = by_name()[algorithm].plan(self.problem, Target("cpu", True, native=cpu))
        return plan if isinstance(plan, Plan) else None

    def array(self, name):
        return getattr(self.case, name).astype(self.dtype)

    def run(self, recipe, at_end=True, pool=None, program=None, extras=()):
        arrays = [self.stored(name, self.array(name)) for name in ARRAYS[self.op][:2]]
        operands = recipe.operands(*arrays, *[self.bias] * (self.bias is not None), *extras)
        program = program or recipe.program()
        return run_program(program, self.problem.shapes[2], self.dtype, operands, at_end, pool)

    def expected(self):
        """Without the activation."""
        case, (first, second, result) = self.case, ARRAYS[self.op]
        size = {"conv": [], "data_grad": [case.size], "weight_grad": [case.kernel]}[self.op]
        operands = (self.array(name).astype(float) for name in (first, second))
        sums = getattr(oracle, self.op)(*operands, *size, **case.options)
        if self.bias is not None:
            sums += self.bias.reshape(-1, *[1] * len(case.size))
        return self.stored(result, sums)


def run_python(code, *arguments, **environment):
    """In a new process. Returns what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def native_recipes(problem, cpu):
    plans = [by_name()[name].plan(problem, Target("cpu", True, native=cpu)) for name in NATIVE]
    assert [plan.backend for plan in plans[:2]] == ["native"] * 2
    return [plan.recipe for plan in plans if isinstance(plan, Plan)]
