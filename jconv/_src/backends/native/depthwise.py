"""The "depthwise" algorithm: a direct sum, with vectors along groups of one channel each."""

from collections.abc import Iterator

from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.entry import native_plan
from jconv._src.backends.native.kernels.tiles import HEIGHT, WIDTH
from jconv._src.backends.native.sliding import Sliding
from jconv._src.backends.native.steps.boxes import GROUPS_LAST
from jconv._src.backends.native.steps.product import Form
from jconv._src.backends.native.steps.view import View
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu, Target

NAME = "depthwise"


def plan(p: Problem, target: Target) -> Plan | str:
    if p.x_channels > 1 or p.y_channels > 1:
        return "a group has more than one channel"
    return native_plan(NAME, p, target, _forms)


class Depthwise(Sliding):
    order = GROUPS_LAST


def _forms(view: View, simd: Simd, cpu: Cpu) -> Iterator[Form]:
    return Depthwise.best(view, simd, cpu, (WIDTH, HEIGHT))
