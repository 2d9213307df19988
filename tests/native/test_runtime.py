"""The native back end inside JAX: its interface to XLA, other processes, and its limits."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from cases import assert_close, layer
from harness import (
    NATIVE,
    Pool,
    Task,
    call_handler,
    cpu_with,
    guarded,
    needs_linux,
    needs_native,
    run_python,
)

import jconv
from jconv._src.backends.native import system
from jconv._src.backends.native.runtime import handler, host, library, xla_ffi
from jconv._src.core.geometry import Geometry
from jconv._src.core.target import Target
from jconv._src.options import Options
from jconv._src.planning.choice import choose

pytestmark = needs_native
X, W = np.ones((2, 4, 9), np.float32), np.ones((4, 4, 3), np.float32)


class Header:
    """The layout of the structs in jaxlib's header."""

    def __init__(self):
        text = re.sub(r"//.*", "", xla_ffi.header().read_text())
        self.text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", text)

    def body(self, name):
        found = re.search(rf"struct {name} {{(.*?)}}", self.text, re.S)
        return found and found[1]

    def layout(self, name):
        """The offset of each field, and the end of the last."""
        offsets, end = {}, 0
        for kind, field in re.findall(r"([\w *]+?) *(\w+);", self.body(name)):
            kind = kind.strip()
            if "*" in kind or kind in ("size_t", "int64_t"):
                size = alignment = 8
            elif self.body(kind):
                size, alignment = -(-self.layout(kind)[1] // 8) * 8, 8
            else:
                size = alignment = 4
            offsets[field] = -(-end // alignment) * alignment
            end = offsets[field] + size
        return offsets, end

    def word(self, *path):
        """Of the pairs of a struct and one of its fields, each inside the one before."""
        return sum(self.layout(f"XLA_FFI_{name}")[0][field] for name, field in path) / 8

    def constant(self, name):
        return int(re.search(rf"XLA_FFI_{name} = (\d+)", self.text)[1])


def test_the_view_of_xlas_structs_matches_its_header():
    header, frame = Header(), xla_ffi.Frame
    fields = header.layout("XLA_FFI_CallFrame")[0]
    assert [list(fields.values())[1] / 8, fields["api"] / 8, fields["ctx"] / 8] == list(frame)[:3]
    for name, struct, count, items in [
        ("args", "Args", frame.OPERAND_COUNT, frame.OPERANDS),
        ("rets", "Rets", None, frame.RESULTS),
        ("attrs", "Attrs", None, frame.ATTRIBUTES),
    ]:
        assert header.word(("CallFrame", name), (struct, name)) == items
        assert count in (None, header.word(("CallFrame", name), (struct, "size")))
        place = header.word(("CallFrame", name))
        assert xla_ffi.INNER_BYTES[place] == header.layout(f"XLA_FFI_{struct}")[1]
    for service in xla_ffi.Api:
        assert header.word(("Api", service.name)) == service
        assert (
            header.layout(f"XLA_FFI_{service.name}_Args")[1] == xla_ffi.REQUEST_BYTES[service.name]
        )
    assert list(header.layout("XLA_FFI_ThreadPool_Schedule_Args")[0])[2:] == ["ctx", "task", "data"]
    assert list(header.layout("XLA_FFI_ThreadPool_NumThreads_Args")[0])[2:] == [
        "ctx",
        "num_threads",
    ]
    assert list(header.layout("XLA_FFI_Error_Create_Args")[0])[2:] == ["message", "errc"]
    base = "Extension_Base" if header.body("XLA_FFI_Extension_Base") else "InternalExtension"
    for expected, *path in [
        (xla_ffi.API_VERSION, ("Api", "api_version"), ("Api_Version", "major_version")),
        (xla_ffi.BUFFER_DATA, ("Buffer", "data")),
        (xla_ffi.ARRAY_SIZE, ("Array", "size")),
        (xla_ffi.ARRAY_DATA, ("Array", "data")),
        (xla_ffi.STRING_DATA, ("ByteSpan", "ptr")),
        (xla_ffi.STRING_SIZE, ("ByteSpan", "len")),
        (xla_ffi.EXTENSION_TYPE, (base, "type")),
        (xla_ffi.EXTENSION_METADATA, ("Metadata_Extension", "metadata")),
        (xla_ffi.METADATA_VERSION, ("Metadata", "api_version"), ("Api_Version", "major_version")),
    ]:
        assert header.word(*path) == expected, path
    assert header.constant("Extension_Metadata") == xla_ffi.METADATA_EXTENSION
    assert header.constant("Error_Code_FAILED_PRECONDITION") == xla_ffi.FAILED_PRECONDITION


@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (xla_ffi, "version", lambda: (1, 0), "does not know version (1, 0) of XLA's C interface"),
        (system, "NAME", "FreeBSD", "no native kernels for FreeBSD"),
        (handler._is_strange, "value", 1, "the structs of XLA's C interface have other sizes"),
        (host, "find_spec", lambda _: None, "llvmlite is not installed"),
    ],
)
def test_elsewhere_xla_runs_and_explain_says_why(monkeypatch, module, name, value, reason):
    assert jconv.explain(jconv.conv, X, W)[0].backend == "native"
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(host, "describe", host.describe.__wrapped__)
    with pytest.warns(UserWarning, match=re.escape(reason)) as said:
        records = [jconv.explain(jconv.conv, X, W, algorithm=n)[0] for n in (None, "winograd")]
    assert len(said) == 1
    assert all(record.backend == "xla" and reason in record.reason for record in records)
    with pytest.raises(ValueError, match=re.escape(reason)):
        jconv.explain(jconv.conv, X, W, algorithm="blocked")


def test_a_later_minor_version_of_xlas_interface_will_do():
    code = """
        import pathlib, jax, numpy as np
        read = pathlib.Path.read_text
        pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace("API_MINOR ", "API_MINOR 9")
        import jconv
        arrays = np.ones((1, 2, 3), "f"), np.ones((1, 2, 3), "f")
        version = jconv._src.backends.native.runtime.xla_ffi.version()
        print(version[1] > 90, jconv.explain(jconv.conv, *arrays)[0].backend, jconv.conv(*arrays))
    """
    assert run_python(code) == "True native [[[6.]]]"


def test_a_frame_with_structs_of_other_sizes_is_refused(rng):
    task = Task(layer(rng, (1, 2, 9), (2, 2, 3)), "conv")
    program = task.plan("planar", cpu_with(8)).recipe.program()
    results = np.empty_like(task.case.y), np.empty(program.scratch_bytes, np.uint8)
    sizes = xla_ffi.INNER_BYTES | {5: 48}
    error = call_handler(program.link(), results, (task.case.x, task.case.w), Pool(), sizes)
    assert "other sizes than this jconv knows" in error


def test_native_false_keeps_to_xla():
    def text():
        return jax.jit(jax.grad(lambda x, w: jconv.conv(x, w).sum())).lower(X, W).as_text()

    assert "jconv_native" in text()
    with jconv.options(native=False):
        assert "custom_call @jconv" not in text()


PROGRAM = """
        import pickle, sys, jax, numpy as np
        x, w = np.ones((2, 20, 30), "f"), np.ones((20, 20, 3), "f")
        step = lambda x, w: jax.value_and_grad(lambda w: jconv.conv(x, w, w[0, :, 0]).sum())(w)
        report = lambda loss, gradient: print(float(loss), float(gradient.sum()))
"""
RIGHT = f"{2 * 20 * 28 * 61.0} {20 * 56 * 61.0}"


def test_an_exported_program_has_no_native_call():
    exported = jax.export.export(jax.jit(lambda x, w: jconv.conv(x, w, activation="relu")))(X, W)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(X, W), np.full((2, 4, 7), 12))


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    code = """
        import jconv
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        report(*jax.jit(step)(x, w))
        print(*(any(kind in event for event in hits) for kind in ("cache_hits", "cache_misses")))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(PROGRAM + code, **cache).splitlines() == [RIGHT, "False True"]
    assert run_python(PROGRAM + code, **cache).splitlines() == [RIGHT, "True False"]


def test_a_saved_executable_runs_in_another_process(tmp_path):
    save = """
        import jconv
        from jax.experimental.serialize_executable import serialize
        from jconv._src.backends.native.runtime import handler, host, library
        exec(sys.argv[2])
        pickle.dump(serialize(jax.jit(step).lower(x, w).compile()), open(sys.argv[1], "wb"))
    """
    load = """
        import jconv
        from jax.experimental.serialize_executable import deserialize_and_load
        for path in sys.argv[1:]:
            try:
                report(*deserialize_and_load(*pickle.load(open(path, "rb")))(x, w))
            except jax.errors.JaxRuntimeError as error:
                print(str(error).splitlines()[0])
    """
    origins = {
        "same": "",
        "other_cpu": "host.describe = lambda: host.Cpu(16, 32, 1 << 18, 5)",
        "other_version": "library.build_id = lambda: 'older'",
    }
    for name, change in origins.items():
        run_python(PROGRAM + save, tmp_path / name, change)
    *results, error = run_python(
        PROGRAM + load, *(tmp_path / name for name in origins)
    ).splitlines()
    assert results == [RIGHT, RIGHT]
    assert "compiled with another version of jconv. Compile the function again" in error


HELD_COMPILER = """
        import threading, jconv
        from jconv._src.backends.native.runtime import handler, jit, library
        handler.request([])
        go, compile_now = threading.Event(), jit.Compiler.compile
        jit.Compiler.compile = lambda *args: go.wait(60) and compile_now(*args)
        lowered = jax.jit(step).lower(x, w)
        assert library.requested and not library.compiled
"""


def test_kernels_compile_beside_jax_and_are_ready_with_the_executable():
    code = """
        threading.Timer(0.5, go.set).start()
        executable = lowered.compile()
        assert library.compiled == library.requested
        handler.request = None  # The call must not come back to Python.
        report(*executable(x, w))
    """
    assert run_python(PROGRAM + HELD_COMPILER + code) == RIGHT


def test_a_call_waits_for_its_kernels_if_the_compilation_did_not():
    code = """
        jax.monitoring.clear_event_listeners()
        executable = lowered.compile()
        assert not library.compiled
        threading.Timer(0.5, go.set).start()
        report(*executable(x, w))
    """
    assert run_python(PROGRAM + HELD_COMPILER + code) == RIGHT


def test_a_process_can_end_while_kernels_compile():
    code = """
        import atexit
        atexit.register(lambda: print(library.compiled == library.requested))
        go.set()
    """
    assert run_python(PROGRAM + HELD_COMPILER + code) == "True"


def test_a_failure_in_llvm_is_an_error_and_can_be_retried():
    code = """
        jax.monitoring.clear_event_listeners()
        executable, working, compile_now = lowered.compile(), compile_now, lambda *_: 1 / 0
        go.set()
        try:
            report(*executable(x, w))
        except jax.errors.JaxRuntimeError as error:
            print("jconv cannot run this executable" in str(error))
        compile_now = working
        report(*executable(x, w))
    """
    assert run_python(PROGRAM + HELD_COMPILER + code).splitlines() == ["True", RIGHT]


def test_import_starts_no_backend():
    assert (
        run_python("import jconv; from jax._src import xla_bridge as b; print(b._backends)") == "{}"
    )


def resized(problem, batch, size):
    g = problem.geometry
    grid = tuple(
        (n + sum(pair) - span) // s + 1
        for n, pair, span, s in zip(size, g.padding, g.window, g.stride, strict=True)
    )
    return replace(problem, batch=batch, geometry=replace(g, size=size, grid=grid))


def plan_on(cpu, problem, name=None):
    return choose(problem, Target("cpu", True, native=cpu), name, Options(None, True))


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("name", NATIVE)
def test_new_lengths_and_batches_reuse_the_kernels(rng, name, lanes):
    groups = 128 if name == "depthwise" else 1
    case = layer(rng, (1, 128, 30), (128, 128 // groups, 7), padding=9, dilation=3, groups=groups)
    problem = Task(case, "conv").problem

    def keys(count):
        sizes = zip(
            rng.integers(1, 9, count).tolist(),
            rng.integers(2000, 50000, count).tolist(),
            strict=True,
        )
        plans = [
            plan_on(cpu_with(lanes), resized(problem, n, (length,)), name) for n, length in sizes
        ]
        return {key for plan in plans for key in plan.recipe.program().link()["keys"]}

    first = keys(6)
    library.finish()
    assert keys(20) <= first <= library.compiled


@pytest.mark.parametrize("op", ["conv", "data_grad", "weight_grad"])
@pytest.mark.parametrize("cpu", [cpu_with(8, 512 << 10), cpu_with(16, 2 << 20)], ids=["8", "16"])
@pytest.mark.parametrize("last", [False, True])
def test_scratch_stays_small(rng, cpu, op, last):
    for weight, options, batch, size in [
        ((64, 64, 3, 3), {"padding": 1}, 1, (1080, 1920)),
        ((256, 256, 3, 3, 3), {"padding": 18, "dilation": 18}, 2, (8, 8, 8)),
        ((1024, 1024, 3, 3), {"padding": 1}, 64, (28, 28)),
        ((32, 32, 3), {"stride": 1000}, 1, (10**7,)),
    ]:
        case = layer(rng, (1, weight[1], *[3] * len(size)), weight, **options, last=last)
        plan = plan_on(cpu, resized(Task(case, op).problem, batch, size))
        assert plan.recipe.program().scratch_bytes < 48 << 20


def test_xla_adds_no_memory_to_the_scratch():
    def loss(x, w):
        return jconv.conv(x, w, padding=18, dilation=18)

    x, w = (
        jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 256, 8, 8, 8), (256, 256, 3, 3, 3)]
    )
    step = jax.jit(lambda x, w, dy: jax.vjp(loss, x, w)[1](dy)).lower(x, w, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < (32 << 20) * host.describe().threads


def test_a_tap_that_reads_only_padding_costs_nothing(rng):
    dilated = Task(layer(rng, (2, 32, 8, 8, 8), (32, 32, 3, 3, 3), padding=18, dilation=18), "conv")
    pointwise = Task(layer(rng, (2, 32, 8, 8, 8), (32, 32, 1, 1, 1)), "conv")
    schedules = [task.plan("blocked", cpu_with(8)).recipe.schedule for task in (dilated, pointwise)]
    assert [schedule.view.taps for schedule in schedules] == [1, 1]
    assert schedules[0].weights.size == schedules[1].weights.size


def run_in_place(plan, problem, *operands):
    program = plan.recipe.program()
    results = (
        guarded(problem.shapes[2], problem.out_dtype, True),
        guarded((program.scratch_bytes,), "u1", True),
    )
    pool = Pool()
    assert call_handler(program.link(), results, plan.recipe.operands(*operands), pool) is None
    pool.drain()
    return results[0]


@needs_linux
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", ["blocked", "planar", "depthwise"])
def test_reads_beyond_2_to_the_32_elements(rng, name, last):
    """The large array is untouched pages, but for the cells of its five windows."""
    hop = 2**28 + 5
    task = Task(layer(rng, (2, 3, 10), (3, 1, 2), stride=2, groups=3, last=last), "conv")
    g = Geometry((4 * hop + 2,), (5,), (2,), (hop,), (1,), ((0, 0),), 3, last)
    x = guarded(g.shape(2, 3, g.size), np.float32, True)
    cells = (np.arange(5)[:, None] * hop + (0, 1)).ravel()
    (np.moveaxis(x, 2, 1) if last else x)[..., cells] = task.case.x
    for op, other in [("conv", "w"), ("weight_grad", "y")]:
        task.op = op
        problem = replace(task.problem, geometry=g)
        result = run_in_place(
            plan_on(cpu_with(8), problem, name), problem, x, task.stored(other, task.array(other))
        )
        assert_close(result, task.expected())


def test_writes_beyond_2_to_the_31_elements(rng):
    task = Task(layer(rng, (1, 1, 4), (64, 1, 1), last=True), "conv", np.float16)
    g = replace(task.problem.geometry, grid=(2**25 + 4,), padding=((2**25, 0),))
    problem = replace(task.problem, geometry=g)
    y = run_in_place(
        plan_on(host.describe(), problem, "blocked"),
        problem,
        task.stored("x", task.array("x")),
        task.array("w"),
    )
    assert_close(y[:, -4:], task.expected(), 1e-3)
    assert not y[:, :1000].any() and not y[:, -1000:-4].any()
