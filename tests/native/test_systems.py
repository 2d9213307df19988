"""Windows, Macs and ARM servers, as far as any machine can test them."""

import base64
import ctypes
import pickle
import re
import textwrap
from importlib.resources import files
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from harness import NATIVE, cpu_with, needs_native, run_python
from machines import GRAVITON_2, MAC, WINDOWS, compiler_for

import jconv
from jconv import quant
from jconv._src.backends.native import digests, huge_pages, system
from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.codegen.ir import Function
from jconv._src.backends.native.codegen.routine import Routine, write
from jconv._src.backends.native.runtime import handler, host, library, program, self_check, threads
from jconv._src.planning import choice

pytestmark = needs_native


def every_kernel(x, w, half):
    def with_gradients(function, *arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, pullback(result)

    def layers(x, w):
        arrays = [(w, 1), (w, 1), (w[:, :1], 32), (w, 1)]
        ys = [
            jconv.conv(x, weight, padding=1, groups=groups, algorithm=name, channels_last=True)
            for name, (weight, groups) in zip(NATIVE, arrays, strict=True)
        ]
        functions = jnp.exp, jnp.log, jnp.sin, jax.scipy.special.erf, jnp.tanh
        ys.append(
            sum(function(jconv.conv(x, w, padding=1, channels_last=True)) for function in functions)
        )
        return (
            jnp.concatenate(ys, -1),
            jax.nn.standardize(x, (0, 1, 2)),
            *(jconv.max_pool(x, (3, 3), 2, channels_last=last) for last in (False, True)),
            jconv.avg_pool(x, 3, channels_last=True),
            jconv.interpolate(x, (40, 50), mode="bicubic", channels_last=True),
            jconv.interpolate(x, (40, 50), mode="bilinear"),
            jconv.grid_sample(x, x[..., :2], channels_last=True),
            jconv.max_unpool(*jconv.max_pool(x, 2, return_indices=True), 2),
        )

    q, weight = quant.quantize(x, 0.1, 1), quant.quantize(w, 0.1, 0)
    return (
        with_gradients(layers, x, w),
        jconv.conv(half, jnp.ones((8, 8, 3), half.dtype), algorithm="blocked"),  # A constant.
        jconv.conv(x, weight, channels_last=True),
        quant.conv(q, weight, channels_last=True, out_scale=0.2),
    )


def kinds_of(kind):
    """The routines that can be written."""
    found = {leaf for child in kind.__subclasses__() for leaf in kinds_of(child)}
    return found | ({kind} if "emit" in vars(kind) and kind.__module__[:5] == "jconv" else set())


@pytest.fixture(scope="module")
def templates():
    """Of every kind, as they are planned for a Mac."""
    found, cpu = {}, cpu_with(4, 3 << 20, 8, sums_bytes=True)
    shapes = [((2, 32, 32, 32), "float32"), ((32, 32, 3, 3), "float32"), ((1, 8, 9), "float16")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "native_cpu", lambda _: cpu)
        patch.setattr(program, "request", lambda texts: found.update(dict.fromkeys(texts)))
        patch.setattr(system, "huge_pages_need_advice", lambda: False)
        jax.clear_caches()
        jconv.accelerate(every_kernel).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
        jax.eval_shape(lambda: digests._digest(cpu, jnp.ones(9)))
        jax.clear_caches()
    return [pickle.loads(base64.b64decode(text.partition(":")[2])) for text in found]


def runtime_functions(monkeypatch):
    monkeypatch.setattr(handler, "_build", lambda f: f)
    functions = library.find_function(), threads.work_function(), threads.help_function()
    return [*map(str, (*functions, handler._runner_function(1), handler.address.__wrapped__()))]


def test_no_kind_of_routine_is_left_out(templates):
    assert kinds_of(Routine) - {type(one) for one in templates} == {huge_pages.Advise}


@pytest.fixture(scope="module")
def imported_on_a_mac(templates):
    with compiler_for(MAC, "Darwin") as compiler, pytest.MonkeyPatch.context() as patch:
        texts = [*(write(one, "jconv_routine") for one in templates), *runtime_functions(patch)]
        listing = "".join(map(compiler.assembly, texts))
    assert "sdot" in listing and not re.search(r"\b[xw]18\b", listing)  # Apple keeps that register.
    listing = re.sub(r"\t\.section.*", "", listing)
    return set(re.findall(r"(?<![\w.])_(?!jconv_)(\w+)", listing))


@pytest.mark.skipif(system.NAME == "Windows", reason="there llvmlite writes only ELF")
def test_on_a_mac_every_import_is_resolved_beforehand(imported_on_a_mac):
    assert (
        {"calloc", "sched_yield"} < imported_on_a_mac <= {*system.SYMBOLS["Darwin"][None].split()}
    )


def test_the_system_library_of_a_mac_exports_them():
    """Zig ships Apple's list of that library's symbols."""
    exports = files(pytest.importorskip("ziglang")) / "lib/libc/darwin/libSystem.tbd"
    assert {*system.SYMBOLS["Darwin"][None].split()} <= {
        *re.findall(r" _(\w+)", exports.read_text())
    }


def test_on_windows_registers_are_saved_and_large_frames_probed(templates, monkeypatch):
    with compiler_for(WINDOWS, "Windows") as compiler:
        f = Function("large", 0)
        f.invoke("free", f.array("int8", 1 << 16))
        product = next(one for one in templates if type(one).__name__ == "Product")
        texts = [str(f), write(product, "product"), *runtime_functions(monkeypatch)]
        large, kernel, *runtime = map(compiler.assembly, texts)
    assert "__chkstk" in large and "SwitchToThread" in "".join(runtime)
    assert all(f"pushq\t%{name}" in kernel for name in ("rsi", "rdi", "rbx", "r12", "r15"))
    assert all(re.search(rf"vmovaps\t%xmm{n}, .*\(%r[bs]p\)", kernel) for n in range(6, 16))


def test_a_large_frame_runs():
    """Windows grows a stack by one page at a time, so on a new thread this needs the probe."""
    code = """
        import ctypes, threading, jconv
        from jconv._src.backends.native.codegen.ir import Function
        from jconv._src.backends.native.runtime.jit import compiler
        f = Function("large", 1)
        array = f.array("int64", 1 << 15)
        array[f.arguments[0]] = 7
        f.leave(array[f.arguments[0] * f.arguments[0]])
        (address,) = compiler().compile({"large": str(f)})
        call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
        threading.Thread(target=lambda: print(call(1))).start()
    """
    assert run_python(code) == "7"


def test_this_system_tells_its_cores_and_symbols():
    assert system.usable_cores() >= 1 and all(system.symbol_addresses().values())
    assert 64 << 10 <= host.describe().cache_bytes <= 64 << 20


def test_a_macs_cache_is_a_fast_cores_share(monkeypatch):
    entries = {b"hw.perflevel0.l2cachesize": (12 << 20, 8), b"hw.perflevel0.cpusperl2": (4, 4)}

    def sysctlbyname(name, value, *_):
        number, size = entries[name]
        ctypes.memmove(value, number.to_bytes(size, "little"), size)

    monkeypatch.setattr(system, "NAME", "Darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert system.cache_bytes() == 3 << 20


@pytest.mark.parametrize(
    ("name", "kilobytes"), [("neoverse-n1", 1024), ("neoverse-v2", 2048), ("generic", 512)]
)
def test_an_unreported_cache_follows_from_the_name(monkeypatch, name, kilobytes):
    monkeypatch.setattr(system, "cache_bytes", lambda: 0)
    monkeypatch.setattr(machine, "current", lambda: GRAVITON_2._replace(cpu=name))
    cpu = host.describe.__wrapped__()
    assert (cpu.cache_bytes, cpu.vector_bytes, cpu.sums_bytes) == (kilobytes << 10, 16, True)


SABOTAGE = """
    import os
    if "{variable}" in os.environ:
        open(os.path.join(os.path.dirname(__file__), "runs"), "a").write("x")
        from jconv._src.backends.native.codegen.vectors import Vectors
        add = Vectors.add_product
        Vectors.add_product = lambda v, total, a, b: {statement}
"""
AS_ON_A_MAC = """
    import os, pathlib, sys, warnings, jax, numpy as np
    os.environ["JCONV_NATIVE"] = "0"  # So that the import does not start it.
    import jconv
    from jconv._src.backends.native import system
    system.needs_a_self_check = lambda: True
    system.cache_folder = lambda: pathlib.Path(sys.argv[1], "verdicts")
    sys.path.insert(0, sys.argv[1])
    x = np.ones((1, 2, 5), "f")
    with jconv.options(native=True), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (record,) = jconv.explain(jconv.conv, x, x)
        print(jconv.conv(x, x), jconv.conv(x, 2 * x[..., :4]), record.backend)
    print(*(warning.message for warning in said), sep="\\n")
"""


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("add(v, total, a, b)", None),
        ("add(v, total, a * 1.01, b)", "failed: wrong values from blocked, depthwise, gradient"),
        ("add(v, total, a, v.read(v.f.pointer(64, v.simd.dtype)))", "crashed with signal 11"),
    ],
    ids=["right", "wrong", "crashing"],
)
@pytest.mark.skipif(system.NAME == "Windows", reason="it has no signals")
def test_the_self_check_decides_once(tmp_path, statement, reason):
    code = SABOTAGE.format(variable=self_check.IN_THE_CHILD, statement=statement)
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(code))
    for _ in range(2):
        values, *said = run_python(AS_ON_A_MAC, tmp_path).splitlines()
        assert values == f"[[[10.]]] [[[16. 16.]]] {'xla' if reason else 'native'}"
        assert [reason in line for line in said] == [True] * bool(reason)
    assert (tmp_path / "runs").read_text() == "x"
