"""From what JAX knows of a program to a Target."""

from jconv._src.compat.primitives import Lowering
from jconv._src.core.target import Target


def target_of(lowering: Lowering) -> Target:
    native = None
    if lowering.platform != "cpu":
        native = "native kernels are for CPUs"
    elif lowering.exporting:
        native = "an exported program must run without jconv"
    elif not lowering.knows_shards:
        native = "only the compiler knows how the arrays are sharded"
    return Target(
        lowering.platform, lowering.one_device, lowering.exporting, native, lowering.partitioned
    )


def unlowered_target() -> Target:
    """While an op is traced: a target that rules out only what this machine never could run."""
    return Target(native=None)
