"""Ask Linux to back a program's temporary memory with huge pages.

XLA takes that memory in one `malloc` for each run. Over 32 MB, glibc maps it anew every time, and
the faults of its small pages halve the speed of a training step. So the program starts with a call
whose scratch is so large that XLA puts it near the start of that memory. If glibc's header of a
mapped block lies there, the call advises Linux of the whole block. Otherwise it does nothing.
"""

import mmap
from dataclasses import dataclass

import jax
from jax import Array

from jconv._src.backends.native.codegen.ir import Value
from jconv._src.backends.native.codegen.routine import FIRST, RESULT, SCRATCH, Body, Routine
from jconv._src.backends.native.runtime.program import Program, Stage

MADV_HUGEPAGE = 14
MAPPED_BYTES = 32 << 20  # glibc maps every larger block, and reuses smaller ones.
# A header has the mapping's bytes before it, and the others plus a flag. XLA aligns to 64 bytes.
HEADER_PLACES, IS_MAPPED = (0, 16, 32, 48), 2
SEARCHED_PAGES = 64  # A few small arrays may lie before the scratch.


@dataclass(frozen=True)
class Advise(Routine):
    copied_bytes: int

    def emit(self, f: Body, task: Value) -> None:
        scratch, words = f.buffer(SCRATCH).as_word(), f.words([0] * 8)
        searches, process = f.flag(True), f.invoke("getpid")
        for back in f.loop(0, SEARCHED_PAGES, only_while=searches.get):
            page = (scratch // mmap.PAGESIZE - back) * mmap.PAGESIZE
            # Unlike a load, this is safe on a page that another block owns, or none.
            here, there = f.words([words, 64]), f.words([page, 64])
            searches.set(f.invoke("process_vm_readv", process, here, 1, there, 1, 0).equals(64))
            for place in HEADER_PLACES:
                length = place + words[place // 8 + 1] - IS_MAPPED
                is_header = words[place // 8].equals(place) & (length % mmap.PAGESIZE).equals(0)
                with f.when(searches.get() & is_header & (page + length > scratch)):
                    searches.set(False)
                    with f.when(length >= MAPPED_BYTES):
                        f.invoke("madvise", page, length, MADV_HUGEPAGE)
        f.invoke("memcpy", f.buffer(RESULT), f.buffer(FIRST), self.copied_bytes)


def after_advice(scratch_bytes: int, array: Array) -> Array:
    """A copy of the array, so that what reads it runs after the call."""
    routine = Advise(array.nbytes)
    program = Program([Stage(1, routine)], scratch_bytes, 0, workers=1)
    return program(jax.ShapeDtypeStruct(array.shape, array.dtype), array)
