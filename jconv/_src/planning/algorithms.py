"""The list of algorithms."""

from functools import cache

from jconv._src.backends.native.runtime import startup
from jconv._src.backends.xla import direct, fft, lax_conv, matmul
from jconv._src.core.plan import Algorithm
from jconv._src.options import current

XLA: list[Algorithm] = [lax_conv, matmul, direct, fft]


@cache
def native() -> list[Algorithm]:
    """Imported on first use, which keeps `import jconv` quick."""
    from jconv._src.backends.native import blocked, depthwise, planar, winograd

    return [winograd, depthwise, blocked, planar]  # The likely winners first.


def by_name() -> dict[str, Algorithm]:
    return {algorithm.NAME: algorithm for algorithm in XLA + native()}


# An executable from another process must find its handler.
if current.value.native:
    startup.start()
