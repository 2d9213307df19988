"""The choice of a plan for a problem on a target."""

from dataclasses import replace

from jconv._src.core.plan import Plan
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target
from jconv._src.errors import BadValueError
from jconv._src.options import Options
from jconv._src.planning import xla_rules
from jconv._src.planning.algorithms import ALGORITHMS


def choose(p: Problem, target: Target, demanded: str | None, options: Options) -> Plan:
    """The plan of the algorithm that the call demands, that the options prefer, or the best."""
    if demanded is not None:
        plan = ALGORITHMS[demanded].plan(p, target)
        if isinstance(plan, str):
            raise BadValueError(
                f"algorithm={demanded!r} cannot run this case: {plan}. Leave algorithm=None to "
                "choose."
            )
        return replace(plan, reason="named in the call")
    if options.algorithm is None:
        return _automatic(p, target)
    plan = ALGORITHMS[options.algorithm].plan(p, target)
    if isinstance(plan, Plan):
        return replace(plan, reason="named in jconv.options")
    other = _automatic(p, target)
    return replace(other, reason=f"{other.reason}; {options.algorithm!r} declines: {plan}")


def _automatic(p: Problem, target: Target) -> Plan:
    name, reason = xla_rules.preferred(p, target)
    plan = ALGORITHMS[name].plan(p, target)
    assert isinstance(plan, Plan), plan
    return replace(plan, reason=reason)
