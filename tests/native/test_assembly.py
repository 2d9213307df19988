"""What LLVM makes of the hot loops on this machine."""

import re

import pytest
from harness import cpu_with, needs_native

from jconv._src.backends.native.codegen.features import widest_vectors
from jconv._src.backends.native.codegen.long_sums import SumBlocks
from jconv._src.backends.native.codegen.routine import write
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.product import MAX_VECTORS, Block, Product
from jconv._src.backends.native.runtime.jit import Compiler
from jconv._src.core.formula import IDENTITY

pytestmark = needs_native
INNERMOST_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t[^j].*\n)*)\tj\w+\t\1\n", re.M)


@pytest.mark.parametrize("vectors", range(1, MAX_VECTORS + 1))
@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(("terms", "step"), [(9, None), (999, None), (999, "word"), (99_999, None)])
def test_a_products_sums_stay_in_their_registers(terms, step, lanes, vectors):
    cpu, simd = cpu_with(lanes), Simd(4 * lanes, "float32")
    if simd.width > widest_vectors():
        pytest.skip("this CPU has no such x86 vectors")
    block = Block.best(cpu, simd, vectors * lanes)
    text = write(
        Product(simd, block, Finish(IDENTITY, simd.dtype), SumBlocks.of(terms, simd), step),
        "product",
    )
    bodies = [body for _, body in INNERMOST_LOOP.findall(Compiler().assembly(text))]
    loops = [body for body in bodies if "vfmadd" in body]
    assert len(loops) == 4  # Two heights, each with and without prefetching.
    assert not re.findall(r"vmov[au]ps\t%[yz]mm.*", "".join(loops))
