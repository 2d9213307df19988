"""The machine that code is written for, as LLVM names it."""

from functools import cache
from typing import NamedTuple

from jconv._src.backends.native import system


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: tuple[str, ...]  # Each begins with + or -.

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, *features: str) -> bool:
        return all(f"+{name}" in self.features for name in features)

    @property
    def vector_bytes(self) -> int:
        """Of its widest vectors, or 0 if they will not do."""
        if self.is_arm:
            return 16
        if self.has("avx512f", "avx512bw", "avx512dq", "avx512vl"):
            return 64
        return 32 if self.has("avx2", "fma", "f16c") else 0

    def sums_bytes(self, width: int) -> bool:
        """Whether one instruction adds four 8-bit products to each lane of such a vector."""
        if width > self.vector_bytes:
            return False
        is_wide = self.has("avx512vnni") and self.vector_bytes == 64
        return is_wide or self.has("dotprod") or (self.has("avxvnni") and width <= 32)


@cache
def current() -> Machine:
    import llvmlite.binding as llvm  # Not every platform has it.

    features = dict(llvm.get_host_cpu_features()) | (system.arm_features() if system.IS_ARM else {})
    signed = tuple("-+"[is_present] + name for name, is_present in features.items())
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), signed)
