"""The list of algorithms."""

from functools import cache

from jconv._src.backends.native.runtime import handler
from jconv._src.backends.xla import direct, fft, lax_conv, matmul
from jconv._src.core.plan import Algorithm

XLA: list[Algorithm] = [lax_conv, matmul, direct, fft]


@cache
def native() -> list[Algorithm]:
    """Imported on first use, which keeps `import jconv` quick."""
    from jconv._src.backends.native import blocked, depthwise, planar, winograd

    return [winograd, depthwise, blocked, planar]  # The likely winners first.


def by_name() -> dict[str, Algorithm]:
    return {algorithm.NAME: algorithm for algorithm in XLA + native()}


handler.register()
