"""Any number of threads, and any state of the pool, give the same bits."""

import ctypes
from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import assert_close, layer
from harness import LIBC, Pool, Task, call_handler, cpu_with, needs_linux, needs_native, run_python

import jconv
from jconv._src.backends.native import system
from jconv._src.backends.native.runtime import host, library
from jconv._src.core.target import Target
from jconv._src.options import Options
from jconv._src.planning.choice import choose

pytestmark = needs_native
OPS = ("conv", "data_grad", "weight_grad")
LAYERS = {
    "blocked": {"x": (3, 70, 19, 17), "w": (80, 70, 3, 2), "stride": 2, "padding": 1},
    "planar": {"x": (3, 12, 40, 90), "w": (9, 4, 3, 5), "padding": 2, "groups": 3},
    "depthwise": {
        "x": (3, 80, 33, 30),
        "w": (80, 1, 3, 3),
        "padding": 1,
        "groups": 80,
        "last": True,
    },
    "winograd": {"x": (3, 48, 23, 26), "w": (80, 48, 3, 3), "padding": 1, "last": True},
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", LAYERS)
def test_same_bits_with_any_number_of_workers(rng, name, op):
    task, results, tasks = Task(layer(rng, **LAYERS[name]), op), [], []
    task.case.x[1, :, 7] = task.case.y[1, :, 3] = 0  # So Winograd's guard has a part to play.
    for threads in (1, 2, 3, 64):
        recipe = task.plan(name, cpu_with(8, cache_bytes=256 << 10, threads=threads)).recipe
        program = replace(recipe.program(), workers=threads)
        results.append(task.run(recipe, program=program))
        tasks.append(max(stage.tasks for stage in program.stages))
    assert min(tasks) > 1
    assert_close(results[0], task.expected())
    assert all(result.tobytes() == results[0].tobytes() for result in results)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(
    "shapes",
    [
        {"x": (32, 64, 56, 56), "w": (64, 64, 3, 3), "padding": 1},
        {"x": (1, 256, 20000), "w": (256, 256, 5), "stride": 2},
        {"x": (16, 192, 56, 56), "w": (192, 1, 7, 7), "padding": 3, "groups": 192, "last": True},
    ],
)
def test_large_layers_keep_64_workers_busy_with_the_same_algorithm(rng, shapes, lanes, op):
    problem = Task(layer(rng, **shapes), op).problem
    few, many = (
        choose(
            problem,
            Target("cpu", True, native=cpu_with(lanes, threads=n)),
            None,
            Options(None, True),
        )
        for n in (2, 64)
    )
    assert (few.algorithm, few.cost) == (many.algorithm, many.cost)
    assert many.recipe.program().workers == 64


@pytest.mark.parametrize("size", [1, 3])
def test_a_call_takes_no_more_workers_than_the_pool_has(rng, size):
    task, pool = Task(layer(rng, **LAYERS["winograd"]), "conv"), Pool(size=size)
    recipe = task.plan("winograd", cpu_with(8, threads=128)).recipe
    result = task.run(recipe, pool=pool, program=replace(recipe.program(), workers=128))
    assert_close(result, task.expected())
    assert len(pool.threads) == size - 1


@needs_linux
@pytest.mark.parametrize(("quota", "threads"), [("max 100000", 128), ("150000 100000", 2)])
def test_a_containers_quota_limits_the_threads(monkeypatch, tmp_path, quota, threads):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr(system, "CPU_QUOTA", tmp_path / "cpu.max")
    system.CPU_QUOTA.write_text(quota)
    assert host.describe.__wrapped__().threads == threads


@pytest.mark.parametrize("size", ["1", "5"])
def test_work_is_cut_for_xlas_pool(size):
    code = """
        import jax, jconv, numpy as np
        from jconv._src.backends.native.runtime import host, startup
        host.describe = lambda: host.Cpu(32, 16, 1 << 19, 128)
        x = np.ones((8, 64, 56, 56), "f")
        with jax.transfer_guard("disallow"):
            workers = startup.native_cpu(is_lowering=True).threads
        print(workers, jconv.conv(x, x[..., :3, :3]).min())
    """
    assert run_python(code, PJRT_NPROC=size) == f"{size} 576.0"


def test_a_small_layer_wakes_no_thread(rng):
    task, pool = Task(layer(rng, (1, 4, 8, 8), (4, 4, 3, 3)), "conv"), Pool()
    assert_close(
        task.run(task.plan("blocked", cpu_with(8, threads=64)).recipe, pool=pool), task.expected()
    )
    assert not pool.threads


@pytest.mark.parametrize("op", ["conv", "weight_grad"])
@pytest.mark.parametrize("behaviour", ["busy", "refusing", "absent"])
def test_a_busy_or_absent_pool_cannot_hang_a_call(rng, behaviour, op):
    task, pool = Task(layer(rng, **LAYERS["winograd"]), op), Pool(behaviour)
    recipe = task.plan("winograd", cpu_with(8)).recipe
    result = task.run(recipe, pool=pool, program=replace(recipe.program(), workers=4))
    assert_close(result, task.expected())
    assert (len(pool.threads), pool.open_errors) == (3 if behaviour == "busy" else 0, 0)


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="it needs glibc 2.33")
@pytest.mark.parametrize("behaviour", ["busy", "refusing", "absent"])
def test_calls_leak_no_memory(rng, behaviour):
    class Heap(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c d e f g used free h".split()]  # noqa: SIM905

    LIBC.mallinfo2.restype = Heap
    task = Task(layer(rng, (1, 2, 9), (2, 2, 3)), "conv")
    program = replace(task.plan("planar", cpu_with(8)).recipe.program(), workers=8)
    results = np.empty_like(task.case.y), np.empty(program.scratch_bytes, np.uint8)
    attributes, pool, used = program.link(), Pool(behaviour), []
    library.finish()  # LLVM's thread takes memory too.
    for _ in range(2):
        for _ in range(300):
            call_handler(attributes, results, (task.case.x, task.case.w), pool)
            pool.drain()
            pool.threads.clear()
        used.append(LIBC.mallinfo2().used)
    assert used[1] - used[0] < 300 * 400  # A job has over 1,000 bytes.


def test_eight_threads_make_their_first_calls_at_once():
    code = """
        import threading, numpy as np, jconv
        from concurrent.futures import ThreadPoolExecutor
        together = threading.Barrier(8)

        def first_call(taps):
            x, w = np.ones((2, 20, 30, 30), "f"), np.ones((20, 20 if taps % 2 else 1, taps, 2), "f")
            call = lambda x, w: jconv.conv(x, w, groups=20 // w.shape[1], activation="relu")
            together.wait()
            right = (np.asarray(call(x, w)) == w[0].size).all()
            return right and jconv.explain(call, x, w)[0].backend == "native"

        with ThreadPoolExecutor(8) as pool:
            print(all([*pool.map(first_call, [3] * 8), *pool.map(first_call, range(4, 12))]))
    """
    assert run_python(code) == "True"


def test_one_worker_and_xlas_own_pool_treat_denormals_alike(rng, monkeypatch):
    """Its threads flush denormals to zero, and so must the caller's."""
    case = layer(rng, **LAYERS["blocked"])
    case.x[:, :, ::2] *= 1e-39
    results, cpu = [], host.describe()
    for threads in (1, 64):
        monkeypatch.setattr(host, "describe", lambda n=threads: replace(cpu, threads=n))
        jax.clear_caches()
        results.append(jconv.conv(case.x, case.w[..., :1, :], algorithm="blocked"))
    jax.clear_caches()
    assert np.asarray(results[0]).tobytes() == np.asarray(results[1]).tobytes()
