"""The automatic choice of algorithm: a rule on geometry, dtype and platform, argued from cost."""

from math import prod

from jconv._algorithms import direct, winograd
from jconv._algorithms.problem import Problem


def choose(p: Problem) -> str:
    if p.platform != "cpu" and not p.is_integer:
        return "lax"
    if p.x_channels * p.y_channels <= 4 and not direct.declines(p):
        return "direct"
    if _winograd_pays(p):
        return "winograd"
    return "matmul"


def _winograd_pays(p: Problem) -> bool:
    g = p.geometry
    if p.op == "correlate" or winograd.declines(p) or p.sum_dtype != "float32":
        return False
    if p.precision and "HIGHEST" in (level.name for level in p.precision):
        return False
    return (
        g.kernel[0] in (3, 4, 7, 8, 11)
        and min(p.x_channels, p.y_channels) * prod(g.kernel[1:]) >= 96
        and p.positions >= 512
        and g.grid[0] >= 8 * g.dilation[0]
    )
