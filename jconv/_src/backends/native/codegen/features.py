"""The instructions that this CPU has."""

from functools import cache


@cache
def features() -> frozenset[str]:
    import llvmlite.binding as llvm  # Not every platform has it.

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def widest_vectors() -> int:
    """In bytes, on x86-64; otherwise 0."""
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features():
        return 64
    return 32 if {"avx2", "fma", "f16c"} <= features() else 0


def has_vnni(vector_bytes: int) -> bool:
    wide = "avx512vnni" in features() and widest_vectors() == 64
    return wide or ("avxvnni" in features() and vector_bytes <= 32)
