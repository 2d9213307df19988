"""The native plan of a pooling: the cheaper of its two schedules."""

from dataclasses import dataclass
from functools import lru_cache

import jax
from jax import Array

from jconv._src.backends.native.pipeline.pooling import PoolSchedule
from jconv._src.backends.native.pipeline.row_pooling import RowPoolSchedule
from jconv._src.backends.native.pipeline.search import Schedule
from jconv._src.compat import is_symbolic
from jconv._src.core import rates
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.plan import Plan
from jconv._src.core.pooling import PoolProblem
from jconv._src.core.target import Cpu, Target


@dataclass(frozen=True)
class NativePool:
    schedule: Schedule

    def __call__(self, p: PoolProblem, target: Target, *arrays: Array) -> Array:
        program = self.schedule.for_this_machine().program()
        return program(jax.ShapeDtypeStruct(p.result_shape, p.result_dtype), *arrays)


def plan(p: PoolProblem, target: Target) -> Plan | str:
    if isinstance(target.native, str):
        return target.native
    if is_symbolic(*p.image_shape):
        return "a size is symbolic"
    if p.dtype.name not in FLOATS:
        return f"there is no native kernel for {p.dtype}"
    if p.op == "find" and p.dtype == "float64":
        return "its indices do not fill the lanes of float64"
    if p.op == "pick" or len(p.pooling.spans) > 3 or 0 in (*p.image_shape, *p.windows_shape):
        return "there is no native kernel for an empty array, over three axes, or forward mode"
    is_local = all(span.is_regular and span.count > (span.size > 1) for span in p.pooling.spans)
    if target.partitioned and (p.op == "find" or not is_local):
        return "on sharded space, a halo could not give its indices, or its long or uneven windows"
    return _cheapest(p, target.native)


@lru_cache(256)
def _cheapest(p: PoolProblem, cpu: Cpu) -> Plan | str:
    wholes: list[tuple[str, Schedule]] = [("windows", PoolSchedule(p, cpu))]
    wholes += [("rows", whole) for whole in RowPoolSchedule.wholes(p, cpu)]
    plans = []
    for name, whole in wholes:
        schedule = whole.refined(rates.USUAL_WORKERS, range(len(whole.tile)))
        if schedule.private_bytes <= rates.MAX_PRIVATE_BYTES:
            cost = schedule.time(rates.USUAL_WORKERS)
            plans.append(Plan(name, "native", NativePool(schedule), "cheapest", cost))
    too_large = "a window is larger than a kernel's scratch"
    return min(plans, key=lambda plan: plan.cost) if plans else too_large
