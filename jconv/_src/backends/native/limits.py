"""What no native algorithm can run."""

from math import prod

from jconv._src.compat import is_symbolic
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.problem import Problem
from jconv._src.core.requantization import Requantization
from jconv._src.core.target import Target

MAX_PHASES, MAX_8_BIT_TAPS = 1 << 12, 1 << 17  # A program holds tables of them.


def why_not_native(p: Problem, target: Target) -> str | None:
    g = p.geometry
    if isinstance(target.native, str):
        return target.native
    if not isinstance(p.epilogue, Requantization):
        for dtype in (*p.operand_dtypes[: 2 - p.dequantizes], p.out_dtype):
            if dtype.name not in FLOATS:
                return f"there is no native kernel for {dtype}"
    if is_symbolic(p.batch) or g.is_symbolic:
        return "a size is symbolic"
    if (p.is_integer or p.dequantizes) and (g.rank > 3 or g.taps > MAX_8_BIT_TAPS):
        return f"there is no 8-bit kernel of over three axes or {MAX_8_BIT_TAPS} taps"
    if p.op == "data_grad" and prod(map(min, g.stride, g.size)) > MAX_PHASES:
        return f"the stride has over {MAX_PHASES} phases"
    return None
