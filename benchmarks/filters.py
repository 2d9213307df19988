"""Race `jconv.signal` and `jconv.ndimage` against SciPy's functions with their default methods."""

from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import scipy

import jconv
from benchmarks import jax_ops, report
from benchmarks.timing import race


@dataclass(frozen=True)
class Filter:
    name: str
    function: str
    shapes: list[tuple[int, ...]]
    options: dict[str, Any] = field(default_factory=dict)
    group = "scipy"
    modes = ("forward",)

    def with_batch_times(self, factor: int) -> "Filter":
        return self


FILTERS = [
    Filter("convolve_300x300", "signal.convolve", [(500, 500), (300, 300)], {"mode": "same"}),
    Filter("convolve_48000", "signal.convolve", [(480_000,), (48_000,)]),
    Filter("convolve_5", "signal.convolve", [(1_000_000,), (5,)], {"mode": "same"}),
    Filter("resample_160_441", "signal.resample_poly", [(441_000,)], {"up": 160, "down": 441}),
    *(
        Filter(
            f"resample_{up}_{down}",
            "signal.resample_poly",
            [(2, 441_000)],
            {"up": up, "down": down, "axis": 1},
        )
        for up, down in [(160, 147), (441, 160)]
    ),
    Filter("gaussian_sigma_4", "ndimage.gaussian_filter", [(1024, 1024)], {"sigma": 4}),
]


def measure_filter(row: Filter) -> report.Result:
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in row.shapes]
    ours, theirs = (partial(attrgetter(row.function)(m), **row.options) for m in (jconv, scipy))
    runs: dict[tuple[str, str], Any] = {
        ("jconv", "first"): jax_ops.compiled(ours, arrays),
        ("scipy", "first"): partial(theirs, *arrays),
    }
    if not jax_ops.agrees(*(run() for run in runs.values())):
        raise SystemExit(f"{row.name}: SciPy and jconv disagree")
    return report.Result(row, "forward", race(runs))
