"""Compile for machines that are not at hand."""

from contextlib import contextmanager
from unittest import mock

from jconv._src.backends.native import system
from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.codegen.machine import Machine
from jconv._src.backends.native.codegen.routine import write
from jconv._src.backends.native.runtime.jit import Compiler

AVX2 = "+avx2", "+fma", "+f16c"
ZEN_2 = Machine("x86_64-unknown-linux-gnu", "znver2", AVX2)
AVX_512 = tuple(f"+avx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))
ICE_LAKE = ZEN_2._replace(cpu="icelake-server", features=AVX2 + AVX_512)
WINDOWS = ZEN_2._replace(triple="x86_64-pc-windows-msvc-elf")
GRAVITON_2 = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ("+dotprod",))
GRAVITON_3 = GRAVITON_2._replace(cpu="neoverse-v1", features=("+dotprod", "+i8mm"))
LINUX_M1 = GRAVITON_2._replace(cpu="apple-m1")
MAC = LINUX_M1._replace(triple="arm64-apple-darwin")


@contextmanager
def compiler_for(other, name="Linux"):
    """Until it ends, routines are written for that machine and the system of that name."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with mock.patch.object(machine, "current", lambda: other):
        compiler = Compiler()
        with mock.patch.object(system, "NAME", name):
            yield compiler


def assembly_for(other, routine):
    with compiler_for(other) as compiler:
        return compiler.assembly(write(routine, "routine"))
