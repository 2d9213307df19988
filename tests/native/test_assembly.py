"""What LLVM makes of the hot loops, for this machine and for others."""

import os
import re
import subprocess

import pytest
from harness import needs_native
from machines import GRAVITON_2, GRAVITON_3, ICE_LAKE, LINUX_M1, ZEN_2, assembly_for

from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.product import MAX_VECTORS, Block, Pattern, Product
from jconv._src.core.formula import IDENTITY
from jconv._src.core.target import Cpu

pytestmark = needs_native
MCA = os.environ.get("JCONV_MCA")
JUMP = r"j\w+\t|b\.\w+\t|b\t|[ct]bn?z.*"
INNERMOST_LOOP = re.compile(rf"^((\.LBB\w+):\n(?:\t(?!{JUMP}).*\n)*\t(?:{JUMP})\2\n)", re.M)
ARM = pytest.mark.parametrize("machine", [GRAVITON_2, GRAVITON_3, LINUX_M1], ids=lambda m: m.cpu)


def product_loops(machine, simd, opcode, vectors=4, terms=999, group=1, is_one_run=False):
    """Those of the taller block come first: with prefetching, and without."""
    cpu = Cpu(simd.width, 16 if simd.width == 32 else 32, 1 << 20, 2, simd.pack == 4)
    block = Block.best(cpu, simd, vectors * simd.lanes)
    finish, pattern = Finish(IDENTITY, simd.dtype), Pattern(group, is_one_run, "word")
    text = assembly_for(machine, Product(simd, block, finish, SumBlocks.of(terms, simd), pattern))
    return [body for body, _ in INNERMOST_LOOP.findall(text) if body.count(opcode) > MAX_VECTORS]


@pytest.mark.parametrize("vectors", range(1, MAX_VECTORS + 1))
@pytest.mark.parametrize("machine", [ZEN_2, ICE_LAKE], ids=lambda m: m.cpu)
@pytest.mark.parametrize(("terms", "is_one_run"), [(9, False), (999, True), (99_999, False)])
def test_a_products_sums_stay_in_their_registers(terms, is_one_run, machine, vectors):
    simd = Simd(machine.vector_bytes, "float32")
    loops = product_loops(machine, simd, "vfmadd", vectors, terms, 1, is_one_run)
    assert len(loops) == 4  # Two heights, each with and without prefetching.
    assert not re.findall(r"vmov[au]ps\t%[yz]mm.*", "".join(loops))


@ARM
@pytest.mark.parametrize("is_one_run", [False, True])
@pytest.mark.parametrize(("dtype", "pack"), [("float32", 1), ("int32", 4), ("int32", 2)])
def test_on_arm_nothing_spills_and_lanes_are_multiplied(machine, dtype, pack, is_one_run):
    simd = Simd(16, dtype, pack)
    opcode = {1: "fmla", 2: "smlal", 4: "smmla" if machine.has("i8mm") else "sdot"}[pack]
    loops = product_loops(machine, simd, opcode, 4, 999, Pattern.best_group(simd), is_one_run)
    assert len(loops) >= 4 and not re.findall(
        r"\t(?:st\w+\t.*|ld\w+\t[qdsv].*\[sp.*)", "".join(loops)
    )
    if opcode in ("fmla", "sdot"):
        assert len(re.findall(rf"{opcode}.*\]\n", loops[1])) == 96
        assert len(set(re.findall(r"\bv\d+", loops[1]))) == 32


def cycles(machine, loop):
    command = [MCA, "-mtriple=aarch64", f"-mcpu={machine.cpu}"]
    report = subprocess.run(command, input=loop, text=True, capture_output=True, check=True)
    return int(re.search(r"Total Cycles:\s*(\d+)", report.stdout)[1])


@ARM
@pytest.mark.skipif(not MCA, reason="JCONV_MCA names no llvm-mca, of version 17 or later")
@pytest.mark.parametrize("is_one_run", [False, True])
def test_on_arm_the_estimated_rate_is_near_the_peak(machine, is_one_run):
    for simd, opcode in [(Simd(16, "float32"), "fmla"), (Simd(16, "int32", 4), "sdot")]:
        operands = "v30.4s, v31.s[0]" if opcode == "fmla" else "v30.16b, v31.4b[0]"
        peak = cycles(machine, "".join(f"{opcode} v{n % 24}.4s, {operands}\n" for n in range(96)))
        has_matrices = opcode == "sdot" and machine.has("i8mm")
        opcode, least = ("smmla", 1.3) if has_matrices else (opcode, 0.9)
        loop = product_loops(machine, simd, opcode, 4, 999, 4, is_one_run)[1]
        assert peak / cycles(machine, loop) >= least
