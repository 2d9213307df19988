"""The choice of a plan for a problem on a target."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from math import inf, prod

from jax import Array

from jconv._src.backends.native.limits import why_not_native
from jconv._src.backends.native.runtime.startup import native_cpu
from jconv._src.backends.splitting import in_shorter_parts
from jconv._src.backends.xla import costs, fft
from jconv._src.backends.xla import pooling as xla_pooling
from jconv._src.backends.xla import resampling as xla_resampling
from jconv._src.core import rates
from jconv._src.core.maps import MapProblem
from jconv._src.core.plan import Algorithm, Plan
from jconv._src.core.pooling import PoolProblem
from jconv._src.core.problem import PRODUCTS_PER_BLOCK, Problem, nominal
from jconv._src.core.resampling import ResampleProblem
from jconv._src.core.target import Cpu, Target
from jconv._src.core.warping import IndexedProblem, SlopeProblem, WarpProblem
from jconv._src.errors import BadValueError
from jconv._src.options import Options
from jconv._src.planning.algorithms import XLA, by_name, native

FAR_FASTER = 4
XLA_IS_CHEAPER = "XLA's own is estimated to be cheaper"
_GATHERS: dict[type, tuple[str, Callable[..., Array]]] = {
    ResampleProblem: ("gather", xla_resampling.resample),
    WarpProblem: ("gather", xla_resampling.warp),
    SlopeProblem: ("gather", xla_resampling.slopes),
    IndexedProblem: ("scatter", xla_resampling.unpool),
}


def choose(p: Problem, target: Target, demanded: str | None, options: Options) -> Plan:
    """The plan of the algorithm that the call demands, that the options prefer, or the best."""
    target, name = _permitted(target, options), demanded or options.algorithm
    plan = None if name is None else by_name()[name].plan(p, target)
    if isinstance(plan, Plan):
        return replace(plan, reason=f"named in {'the call' if demanded else 'jconv.options'}")
    if plan is not None and demanded:
        raise BadValueError(
            f"algorithm={name!r} cannot run this case: {plan}. Leave algorithm=None to choose."
        )
    best = _automatic(p, target, options)
    notes = [best.reason, plan and f"{name!r} declines: {plan}", _fft_advice(p)]
    return replace(best, reason="; ".join(filter(None, notes)))


def is_surely_native(p: Problem, target: Target, demanded: str | None, options: Options) -> bool:
    """Where that is plain without a search for tiles, which can then overlap with LLVM's work."""
    return not (
        demanded
        or options.algorithm
        or p.is_empty
        or why_not_native(p, _permitted(target, options))
        or _why_fused_is_better(p)
        or _may_loop(options)
    )


def _fft_advice(p: Problem) -> str | None:
    if p.is_integer or p.is_empty or p.geometry.is_symbolic:
        return None
    gain = fft.speedup(p.geometry, nominal(p.batch), p.x_channels, p.y_channels)
    return f"algorithm='fft' would be about {gain:.0f}x as fast" if gain >= FAR_FASTER else None


def choose_pooling(p: PoolProblem, target: Target, options: Options) -> Plan:
    from jconv._src.backends.native import pooling  # On first use, as in `native`.

    plan = pooling.plan(p, _permitted(target, options))
    if isinstance(plan, str):
        return Plan("lax", "xla", xla_pooling.pool, plan)
    if not _xla_wins(costs.pooling_cycles(p), plan, options):
        return plan
    if p.op == "spread" and p.pooling.tiles_the_image and not p.pooling.is_max:
        return Plan("repeat", "xla", xla_pooling.repeat, XLA_IS_CHEAPER)
    return Plan("lax", "xla", xla_pooling.pool, XLA_IS_CHEAPER)


def cpu_for(target: Target, options: Options) -> Cpu | None:
    """For maps and dense layers. Where XLA shares the arrays out, it keeps that work."""
    native = None if target.partitioned else _permitted(target, options).native
    return native if isinstance(native, Cpu) else None


def plan_map(p: MapProblem, target: Target, options: Options) -> Plan | None:
    from jconv._src.backends.native import maps

    return maps.plan(p, cpu) if (cpu := cpu_for(target, options)) else None


def choose_map(p: MapProblem, target: Target, options: Options) -> Plan | None:
    """For one that stands alone. None if XLA is to run it."""
    plan, cpu = plan_map(p, target, options), cpu_for(target, options)
    if plan is None or cpu is None or _xla_wins(costs.map_cycles(p, cpu), plan, options):
        return None
    return plan


def choose_sampling(p: ResampleProblem | IndexedProblem, target: Target, options: Options) -> Plan:
    from jconv._src.backends.native import sampling

    plan = sampling.plan(p, _permitted(target, options))
    if isinstance(plan, Plan) and not _xla_wins(costs.gathering_cycles(p), plan, options):
        return plan
    name, recipe = _GATHERS[type(p)]
    return Plan(name, "xla", recipe, plan if isinstance(plan, str) else XLA_IS_CHEAPER)


def _xla_wins(cycles: float, native_plan: Plan, options: Options) -> bool:
    """A kernel has the price of a call. What a program's launch hides of that does not count."""
    return cycles + rates.LAUNCH_CYCLES / options.calls < native_plan.cost + rates.CALL_CYCLES


def _permitted(target: Target, options: Options) -> Target:
    if not options.native:
        return replace(target, native="native=False is set, by jconv.options or JCONV_NATIVE")
    if target.native is not None:
        return target
    is_lowering = target.platform == "cpu"
    if isinstance(native := native_cpu(is_lowering), str) and is_lowering:
        _say_once(native)
    return replace(target, native=native)


@cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"jconv's native back end cannot run: {reason}. The ops use XLA's own operations, which "
        "are slower. JCONV_NATIVE=0 silences this.",
        stacklevel=1,
    )


def _automatic(p: Problem, target: Target, options: Options) -> Plan:
    """The cheapest native plan, unless XLA beats it; or else the cheapest of XLA's."""
    obstacle = why_not_native(p, target)
    # A tiny layer in a loop is best left as it is, which the costs below will show.
    is_tiny = options.in_loop and p.positions * p.weight_size < rates.CALL_CYCLES
    obstacle = obstacle or (None if is_tiny else _why_fused_is_better(p))
    if obstacle is None:
        # Under "highest", an example's bits must not depend on the rest of its batch.
        alone = replace(p, batch=1) if p.is_strict and p.op != "weight_grad" else p
        for best in _cheapest_first(native(), alone, target):
            if isinstance(plan := by_name()[best.algorithm].plan(p, target), Plan):
                return _cheaper_in_xla(p, target, plan, options) or replace(
                    plan, reason=best.reason
                )
        obstacle = "no native kernel's scratch is small enough"
    plan = _best_of_xla(p, target)
    if isinstance(plan, str):
        raise BadValueError(plan)
    return replace(plan, reason=f"{obstacle}; {plan.reason}")


def _best_of_xla(p: Problem, target: Target) -> Plan | str:
    g = p.geometry
    taps = g.taps // prod(g.stride) if p.op == "data_grad" else g.taps
    is_open = g.is_symbolic or p.is_empty
    # On a CPU, XLA may add up a long kernel's products one by one.
    is_long = target.platform == "cpu" and p.op != "weight_grad" and taps > PRODUCTS_PER_BLOCK
    if is_long and not (is_open or p.is_integer):
        most = g.taps * PRODUCTS_PER_BLOCK // taps
        return in_shorter_parts(p, most, partial(_best_of_xla, target=target))
    refusal = "a GPU runs an integer convolution only with known sizes. Export for a CPU."
    return next(_cheapest_first(XLA, p, target), refusal)


def _may_loop(options: Options) -> bool:
    return options.in_loop or options.calls == inf


def _cheaper_in_xla(p: Problem, target: Target, plan: Plan, options: Options) -> Plan | None:
    """Under "highest", jconv's own ops stay native, where no batch changes an example's bits."""
    if p.is_integer or (p.is_strict and not options.in_loop) or not _may_loop(options):
        return None
    if not _xla_wins(costs.looped_cycles(p, options.in_loop), plan, options):
        return None
    lies_as_a_matrix = p.geometry.channels_last or prod(p.geometry.grid) == 1
    name = "matmul" if costs.is_matrix_product(p) and lies_as_a_matrix else "lax"
    found = by_name()[name].plan(p, target)
    return replace(found, reason=XLA_IS_CHEAPER) if isinstance(found, Plan) else None


def _why_fused_is_better(p: Problem) -> str | None:
    g = p.geometry
    is_elementwise = p.x_channels == p.y_channels == 1 and (g.taps == 1 or prod(g.grid) == 1)
    if (
        is_elementwise
        and p.op != "weight_grad"
        and g.taps <= 16
        and not (p.is_integer or p.is_strict)
    ):
        return "XLA fuses so few products into its neighbours"
    return None


def _cheapest_first(algorithms: list[Algorithm], p: Problem, target: Target) -> Iterator[Plan]:
    ranked: list[Plan] = []
    for algorithm in algorithms:
        found = algorithm.plan(p, replace(target, cost_to_beat=ranked[0].cost if ranked else inf))
        if isinstance(found, Plan) and found.cost < inf:
            ranked = sorted([*ranked, found], key=lambda plan: plan.cost)
    for plan, rival in itertools.zip_longest(ranked, ranked[1:]):
        reason = "cheapest"
        if rival is not None and plan.cost:
            reason += f", {rival.algorithm!r} is estimated at {rival.cost / plan.cost:.1f}x"
        yield replace(plan, reason=reason)
