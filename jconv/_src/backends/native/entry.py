"""The way into the native back end: from an algorithm's forms to a plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from math import inf
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jconv._src.backends.native.codegen.spelling import spelled
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.backends.native.integer_operands import (
    channels_per_lane,
    integer_operands,
    lanes_of_weight,
)
from jconv._src.backends.native.limits import why_not_native
from jconv._src.backends.native.pipeline.forward import ForwardSchedule
from jconv._src.backends.native.pipeline.gradient import GradientSchedule
from jconv._src.backends.native.pipeline.products import ProductSchedule
from jconv._src.backends.native.runtime.program import Program
from jconv._src.backends.native.steps.product import SUMMED, Form
from jconv._src.backends.native.steps.view import View
from jconv._src.backends.splitting import in_shorter_parts, with_one_axis_fewer
from jconv._src.core import rates
from jconv._src.core.formula import Formula
from jconv._src.core.geometry import Ints, with_item
from jconv._src.core.plan import Plan, Zeros
from jconv._src.core.problem import Problem
from jconv._src.core.target import Cpu, Target

Forms = Callable[[View, Simd, Cpu], Iterable[Form]]
MAX_TAPS = 1 << 13  # A program holds tables of them, which take time to make.
MAX_LONE_STRIDE = 16  # A program lists each phase.
_A_BIAS = Formula.of(bias_axis=1)


@dataclass(frozen=True)
class Native:
    schedule: ProductSchedule
    problem: Problem  # With its own epilogue, which the schedule's lacks.

    @cached_property
    def _final(self) -> tuple[Any, Ints]:
        """The schedule with the epilogue and for this machine's threads, and the numbers."""
        p, form = self.problem, self.schedule.form
        numbers: Ints = ()
        if isinstance(p.epilogue, Formula):
            epilogue, numbers = spelled(p.epilogue, p.sum_dtype)
            p = replace(p, epilogue=epilogue)
        if form.view.problem != p:
            form = replace(form, view=replace(form.view, problem=p))
        return type(self.schedule)(form, self.schedule.tile).for_this_machine(), numbers

    def program(self) -> Program:
        schedule, numbers = self._final
        return replace(schedule.program(), numbers=numbers)

    @property
    def packed_bytes(self) -> int:
        """If not 0, the program takes what `pack` makes, in the place of the weight."""
        return self._final[0].prepared_bytes

    def pack(self, size: int, weight: Array, *zero_point: Array) -> Array:
        """Into the start of an array of this size."""
        weight = lanes_of_weight(self.schedule.view, weight, *zero_point) if zero_point else weight
        packed = jax.ShapeDtypeStruct((self.packed_bytes,), "uint8")
        return jnp.pad(self._final[0].packing_program()(packed, weight), (0, size - packed.size))

    @property
    def needs_symmetric_weights(self) -> bool:
        return self.schedule.simd.pack == 4

    def operands(self, a: Any, b: Any, *extras: Any) -> tuple[Any, ...]:
        """A program's first operand is its view's source."""
        if self.schedule.view.problem.is_integer:
            return integer_operands(self.schedule.view, a, b, *extras)
        is_swapped = self.schedule.form.is_gradient and self.schedule.view.transposed
        return (b, a, *extras) if is_swapped else (a, b, *extras)

    def __call__(self, p: Problem, target: Target, *arrays: Array) -> Array:
        return self.program()(
            jax.ShapeDtypeStruct(p.shapes[2], p.out_dtype), *self.operands(*arrays)
        )


def native_plan(
    name: str, p: Problem, target: Target, forms: Forms, packs: bool = False
) -> Plan | str:
    """If the forms' kernel `packs`, integers have several summed channels in a lane."""
    if reason := why_not_native(p, target):
        return reason
    if p.is_empty:
        return Plan(name, "xla", Zeros(), cost=0)
    p = _without_idle_taps(p)
    plan_of = partial(native_plan, name, target=replace(target, cost_to_beat=inf), forms=forms)
    if p.geometry.rank > 3:
        return with_one_axis_fewer(p, plan_of)
    if p.geometry.taps > MAX_TAPS and not (p.is_integer or p.dequantizes):
        return in_shorter_parts(p, MAX_TAPS, plan_of)
    assert isinstance(target.native, Cpu)
    pack = channels_per_lane(p, target.native) if packs and p.is_integer else 1
    # Layers that differ only in what is fused into them share one search. So do those that differ
    # in when their weights are packed, which must change no bit.
    epilogue = p.epilogue if p.is_integer or p.op == "weight_grad" else _A_BIAS
    searched = replace(p, epilogue=epilogue, is_steady=False)
    wholes = _wholes(searched, target.native, forms, pack)
    if wholes and wholes[0].kernel_cycles / rates.USUAL_WORKERS >= target.cost_to_beat:
        return "its products alone cost more than another plan"
    schedule = _cheapest(searched, target.native, forms, pack)
    if schedule is None:
        return "it has no form for this layer that fits its scratch"
    cost = schedule.time(rates.USUAL_WORKERS)
    return Plan(
        name,
        "native",
        Native(_with_steady_weights(schedule) if p.is_steady else schedule, p),
        cost=cost,
    )


def _without_idle_taps(p: Problem) -> Problem:
    """A lone window may have any stride. With its own length, each cell sums only one tap."""
    g = p.geometry
    if p.op != "data_grad":
        return p
    axes = zip(g.grid, g.stride, g.kernel, g.dilation, strict=True)
    stride = tuple(
        n if count == gap == 1 and n <= MAX_LONE_STRIDE else s for count, s, n, gap in axes
    )
    return replace(p, geometry=replace(g, stride=stride))


@lru_cache(256)
def _with_steady_weights(schedule: ProductSchedule) -> ProductSchedule:
    """Other tiles may suit them, with the same shares of the summed channels."""
    view = replace(schedule.view, problem=replace(schedule.view.problem, is_steady=True))
    form = replace(schedule.form, view=view)
    whole = type(schedule)(form, with_item(form.largest_tile, SUMMED, schedule.tile[SUMMED]))
    return whole.refined(rates.USUAL_WORKERS, range(SUMMED))


@lru_cache(256)
def _views(p: Problem, pack: int) -> tuple[View, ...]:
    if p.op == "weight_grad" and p.geometry.unit_stride:
        return View(p, False), View(p, True)
    return (View(p, p.op == "data_grad", pack),)


@lru_cache(256)
def _wholes(p: Problem, cpu: Cpu, forms: Forms, pack: int) -> list[ProductSchedule]:
    """Each form with its largest tile, by the cycles of its kernel."""
    simd = Simd(cpu.vector_bytes, p.sum_dtype.name, pack)
    kind = GradientSchedule if p.op == "weight_grad" else ForwardSchedule
    wholes = [
        kind(form, form.largest_tile) for view in _views(p, pack) for form in forms(view, simd, cpu)
    ]
    return sorted(wholes, key=lambda whole: whole.kernel_cycles)


@lru_cache(256)
def _cheapest(p: Problem, cpu: Cpu, forms: Forms, pack: int) -> ProductSchedule | None:
    # Under "highest", the batch must not decide how the summed channels are shared out.
    axes = range(SUMMED if p.is_strict and p.op != "weight_grad" else SUMMED + 1)
    best = None
    for whole in _wholes(p, cpu, forms, pack):
        if best and whole.kernel_cycles / rates.USUAL_WORKERS >= best.time(rates.USUAL_WORKERS):
            break
        schedule = whole.refined(rates.USUAL_WORKERS, axes)
        if schedule.private_bytes <= 2 * rates.MAX_PRIVATE_BYTES:
            best = min(
                best or schedule, schedule, key=lambda other: other.time(rates.USUAL_WORKERS)
            )
    return best
