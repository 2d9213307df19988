"""Look for cliffs: on random layers, time the automatic choice, plain lax and each algorithm."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np

import jconv
from benchmarks import jax_ops
from benchmarks.layers import random_layers
from benchmarks.timing import keep_freed_memory, race
from benchmarks.workloads import Workload

ALGORITHMS = ("blocked", "planar", "depthwise", "winograd")
NEGLIGIBLE_MS = 0.2
HOPELESS = 3  # A contestant this many times slower than the best is timed once, not raced.


def measure(row: Workload, last: bool, dtype: str, training: bool) -> tuple[str, dict[str, float]]:
    """The algorithms that jconv chooses, and the milliseconds of each contestant."""
    arrays = row.inputs(dtype)
    chosen = jax_ops.with_jconv(row, last)
    forms = {"auto": chosen, "plain": jax_ops.with_lax(row, last)}
    for name in ALGORITHMS if row.weight else ():
        forms[name] = jax_ops.with_jconv(row, last, algorithm=name)
    result = jax.eval_shape(chosen.function, *chosen.arrange(arrays))
    runs, plans = {}, {}
    for name, form in forms.items():
        function: Callable[..., Any] = form.function
        operands = form.arrange(arrays)
        if training:
            function = jax_ops.training(function)
            operands = [np.ones(result.shape, result.dtype), *operands]
        try:
            plans[name] = "+".join(
                record.algorithm for record in jconv.explain(function, *operands)
            )
        except ValueError as error:
            if "cannot run this case" not in str(error):
                raise
            continue
        if name == "auto" or plans[name] != plans["auto"]:
            runs[name] = jax_ops.compiled(function, operands)
    if not jax_ops.agrees(*(jax.tree.leaves(runs[name]())[0] for name in ("auto", "plain"))):
        raise SystemExit(f"{row.name}: jconv and lax disagree")
    times = race(runs, turn_seconds=0.002, rounds=1)
    best = min(times.values())
    close = {n: run for n, run in runs.items() if n == "auto" or times[n] < HOPELESS * best}
    times |= race(close, turn_seconds=0.02)
    if is_behind(times):  # Three short rounds cannot tell a tenth from noise.
        times |= race(close, turn_seconds=0.03, rounds=15)
    return plans["auto"], times


def against_best(times: dict[str, float]) -> float:
    return times["auto"] / min(ms for name, ms in times.items() if name != "plain")


def is_behind(times: dict[str, float]) -> bool:
    return times["plain"] < 0.9 * times["auto"] or against_best(times) > 1.25


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--training", action="store_true", help="time the gradients too")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    args = parser.parse_args()

    against_lax, behind_best, records = [], [], []
    for number, (row, last, dtype) in enumerate(random_layers(args.layers, args.seed), 1):
        print(f"[{number}/{args.layers}]", end="\r", file=sys.stderr, flush=True)
        plan, times = measure(row, last, dtype, args.training and "training" in row.modes)
        records.append({"layer": row.name, "last": last, "dtype": dtype, "plan": plan, **times})
        ours = times["auto"]
        behind_best.append(against_best(times))
        if ours >= NEGLIGIBLE_MS:
            against_lax.append(times["plain"] / ours)
        if ours >= NEGLIGIBLE_MS and is_behind(times):
            figures = ", ".join(f"{name} {ms:.2f}" for name, ms in times.items())
            print(f"{row.name}, {last=}, {dtype}, chose {plan}: {figures}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(records))
        jax.clear_caches()
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {args.layers} layers. Against "
        f"plain lax: mean {geometric_mean(against_lax):.2f}x, worst {min(against_lax):.2f}x, "
        f"{sum(ratio < 0.9 for ratio in against_lax)} below 0.9x. Within 1.25x of the best "
        f"algorithm: {np.mean(np.less_equal(behind_best, 1.25)):.0%}."
    )


if __name__ == "__main__":
    main()
