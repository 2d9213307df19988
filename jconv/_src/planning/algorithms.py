"""The list of algorithms."""

from jconv._src.backends.native import blocked, depthwise, planar, winograd
from jconv._src.backends.xla import direct, lax_conv, matmul
from jconv._src.core.plan import Algorithm

NATIVE: list[Algorithm] = [blocked, planar, depthwise, winograd]
XLA: list[Algorithm] = [lax_conv, matmul, direct]
ALGORITHMS = {algorithm.NAME: algorithm for algorithm in XLA + NATIVE}
NAMES = tuple(ALGORITHMS)
