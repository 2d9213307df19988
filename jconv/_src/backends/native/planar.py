"""The "planar" algorithm: a direct sum, with vectors along the last spatial axis.

It fills its vectors however few the channels are, and is at home in channels-first data.
"""

from collections.abc import Iterator

from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.entry import native_plan
from jconv._src.backends.native.kernels.tiles import HEIGHT, WIDTH
from jconv._src.backends.native.sliding import Sliding
from jconv._src.backends.native.steps.boxes import PLANES
from jconv._src.backends.native.steps.product import Form
from jconv._src.backends.native.steps.view import View
from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu, Target

NAME = "planar"


def plan(p: Problem, target: Target) -> Plan | str:
    return native_plan(NAME, p, target, _forms)


class Planar(Sliding):
    order = PLANES


def _forms(view: View, simd: Simd, cpu: Cpu) -> Iterator[Form]:
    return Planar.best(view, simd, cpu, (WIDTH, HEIGHT))
