"""The list of algorithms."""

from jconv._src.backends.xla import direct, lax_conv, matmul, winograd
from jconv._src.core.plan import Algorithm

_ALL: list[Algorithm] = [
    lax_conv,
    matmul,
    direct,
    winograd,
]
ALGORITHMS = {algorithm.NAME: algorithm for algorithm in _ALL}
NAMES = tuple(ALGORITHMS)
