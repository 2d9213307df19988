"""The native plans of resampling, warping and unpooling."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jconv._src.backends.native.codegen.spelling import spelled
from jconv._src.backends.native.pipeline.resampling import ResampleSchedule
from jconv._src.backends.native.pipeline.warping import SlopeSchedule, UnpoolSchedule, WarpSchedule
from jconv._src.backends.native.runtime.program import Program
from jconv._src.compat import is_symbolic
from jconv._src.core import rates
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.formula import IDENTITY
from jconv._src.core.plan import Plan
from jconv._src.core.resampling import ResampleProblem
from jconv._src.core.target import Cpu, Target
from jconv._src.core.warping import IndexedProblem, SlopeProblem, WarpProblem

SamplingProblem = ResampleProblem | IndexedProblem
_KINDS: dict[type, tuple[str, Any]] = {
    ResampleProblem: ("separable", ResampleSchedule),
    WarpProblem: ("points", WarpSchedule),
    SlopeProblem: ("points", SlopeSchedule),
    IndexedProblem: ("cells", UnpoolSchedule),
}
MAX_WARP_TAPS = 64


@dataclass(frozen=True)
class NativeSampling:
    schedule: ResampleSchedule | UnpoolSchedule  # Of the problem without its epilogue.

    def program(self, p: Any) -> Program:
        epilogue, numbers = spelled(p.epilogue, p.sum_dtype)
        whole = type(self.schedule)(
            replace(p, epilogue=epilogue), self.schedule.cpu, self.schedule.tile
        )
        return replace(whole.for_this_machine().program(), numbers=numbers)

    def operands(self, p: SamplingProblem, *arrays: Any) -> list[Any]:
        """The epilogue's come after two others, and a short one is repeated."""
        split, length = len(arrays) - len(p.epilogue.operands), self.schedule.channel_operand_length
        extras = [
            array if len(operand.axes) > 1 else jnp.tile(array, length // len(array))
            for operand, array in zip(p.epilogue.operands, arrays[split:], strict=True)
        ]
        return [*arrays[:split], *arrays[:1] * (split == 1), *extras]

    def __call__(self, p: SamplingProblem, target: Target, *arrays: Array) -> Array:
        result = jax.ShapeDtypeStruct(p.result_shape, p.dtype)
        return self.program(p)(result, *self.operands(p, *arrays))


def plan(p: SamplingProblem, target: Target) -> Plan | str:
    if isinstance(target.native, str):
        return target.native
    if is_symbolic(*p.source_shape, *p.result_shape):
        return "a size is symbolic"
    if p.dtype.name not in FLOATS or p.source_dtype.name not in (*FLOATS, "uint8", "int8"):
        return f"there is no native kernel for {p.source_dtype}"
    if 0 in (*p.source_shape, *p.result_shape):
        return "an array is empty"
    largest = max(prod(p.source_shape[1:]), prod(p.result_shape[1:]))
    if isinstance(p, WarpProblem) and (p.taps > MAX_WARP_TAPS or largest >= 2**31):
        return f"a point has over {MAX_WARP_TAPS} taps, or an example 2**31 values"
    return _cheapest(replace(p, epilogue=IDENTITY), target.native)


@lru_cache(256)
def _cheapest(p: SamplingProblem, cpu: Cpu) -> Plan | str:
    name, kind = _KINDS[type(p)]
    whole = kind(p, cpu)
    schedule = whole.refined(rates.USUAL_WORKERS, range(len(whole.tile)))
    if schedule.private_bytes > rates.MAX_PRIVATE_BYTES:
        return "what one result reads is larger than a kernel's scratch"
    cost = schedule.time(rates.USUAL_WORKERS)
    return Plan(name, "native", NativeSampling(schedule), "cheapest", cost)
