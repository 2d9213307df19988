"""What is known of the machine and the program when an op is planned."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    registers: int  # Vector registers.
    cache_bytes: int  # One core's second-level cache.
    threads: int
    sums_bytes: bool = False  # One instruction adds four 8-bit products: VNNI, or ARM's sdot.


@dataclass(frozen=True)
class Target:
    platform: str = "other"  # Or "cpu" or "gpu".
    one_device: bool = False
    exporting: bool = False
    # Or why native kernels cannot run. None until it is known that the options allow them.
    native: Cpu | str | None = "the platform is not known yet"
    partitioned: bool = False  # XLA has yet to share the arrays out among several devices.
    cost_to_beat: float = inf  # An algorithm that surely cannot may decline, to save planning.

    @property
    def is_one_cpu(self) -> bool:
        """Only then is the batch a known number and unsharded, and may layouts be pinned."""
        return self.platform == "cpu" and self.one_device and not self.exporting


UNKNOWN_TARGET = Target()  # For code that is traced before the platform is known.
