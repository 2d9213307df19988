"""Time every workload on the device that JAX finds, and print the tables."""

import argparse
import json
import sys
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jconv
from benchmarks import jax_ops, peak, report, workloads
from benchmarks.filters import FILTERS, measure_filter
from benchmarks.models import measure_network
from benchmarks.networks import NETWORKS, Network
from benchmarks.timing import in_a_plain_process, keep_freed_memory, race
from benchmarks.workloads import Workload

GPU_BATCH_FACTOR = 16
FORMS: dict[str, Callable[..., jax_ops.Form]] = {
    "jconv": jax_ops.with_jconv,
    "xla": jax_ops.without_native,
    "lax": jax_ops.with_lax,
}


def measure(row: Workload, mode: str, dtype: str, libraries: list[str]) -> report.Result:
    arrays = row.inputs(dtype)
    reference = jax_ops.with_jconv(row, last=False).function
    cotangent = None
    if mode == "training":
        result = jax.eval_shape(reference, *arrays)
        cotangent = (
            np.random.default_rng(1).standard_normal(result.shape, np.float32).astype(result.dtype)
        )
    runs: dict[tuple[str, str], Callable[[], Any]] = {}
    expected: list[np.ndarray] = []

    def enter(library: str, layout: str, run: Callable[[], Any], wanted: list[np.ndarray]) -> None:
        if all(map(jax_ops.agrees, jax.tree.leaves(run()), wanted)):
            runs[library, layout] = run
        elif (library, row.group) != ("onnxruntime", "int8"):  # Some of its int8 kernels saturate.
            raise SystemExit(f"{row.name}: {library} ({layout}) and jconv disagree in {mode}")

    for library, build in FORMS.items():
        for layout in ("first", "last") if library in libraries else ():
            form = build(row, layout == "last")
            if cotangent is None:
                run = jax_ops.compiled(form.function, form.arrange(arrays))
            else:
                step = jax_ops.training(form.function)
                run = jax_ops.compiled(step, [form.data(cotangent), *form.arrange(arrays)])
            expected = expected or [np.asarray(leaf) for leaf in jax.tree.leaves(run())]
            wanted = [*map(form.data, expected[:2]), *map(form.weight, expected[2:])]
            enter(library, layout, run, wanted)
    on_cpu = jax.default_backend() == "cpu"
    if "torch" in libraries:
        from benchmarks import torch_ops

        for layout, run in torch_ops.contestants(
            row, arrays, cotangent, "cpu" if on_cpu else "cuda"
        ):
            enter("torch", layout, run, expected)
    if "onnxruntime" in libraries and on_cpu and mode == "forward" and dtype == "float32":
        from benchmarks import onnx_ops

        for layout, run in onnx_ops.contestants(row, arrays):
            enter("onnxruntime", layout, run, expected)
    operands = arrays if cotangent is None else [cotangent, *arrays]
    function = reference if cotangent is None else jax_ops.training(reference)
    records = jconv.explain(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in operands))
    size = sum(array.nbytes for array in (*operands, *expected))
    return report.Result(row, mode, race(runs), sum(record.flops for record in records), size)


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="names or groups, such as models (default: all)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--mode", choices=["forward", "training"], help="default: both")
    parser.add_argument("--skip", nargs="+", choices=["xla", "lax", *report.PEERS], default=[])
    parser.add_argument(
        "--batch-factor", type=int, help=f"default: 1, or {GPU_BATCH_FACTOR} on a GPU"
    )
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile to model training"
    )
    parser.add_argument("--json", type=Path, help="also write the times to this file")
    args = parser.parse_args()

    rows = workloads.select(args.rows, [*NETWORKS, *workloads.layers(), *FILTERS])
    device = jax.devices()[0]
    if device.platform != "cpu" and args.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    factor = args.batch_factor or (1 if device.platform == "cpu" else GPU_BATCH_FACTOR)
    peers = [peer for peer in report.PEERS if peer not in args.skip and find_spec(peer)]
    libraries = [*(FORMS.keys() - set(args.skip)), *peers]
    jobs = [
        (row.with_batch_times(factor), mode)
        for row in rows
        for mode in row.modes
        if args.mode in (None, mode)
    ]
    results = []
    for number, (row, mode) in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] {row.name}, {mode}", file=sys.stderr, flush=True)
        if isinstance(row, Workload):
            results.append(measure(row, mode, args.dtype, libraries))
        elif args.dtype != "float32":
            continue
        elif not isinstance(row, Network):
            results.append(measure_filter(row))
        elif device.platform == "cpu":
            more = ["torch.compile"] * (args.compile and mode == "training")
            results.append(in_a_plain_process(measure_network, row, mode, libraries + more))
        else:
            results.append(measure_network(row, mode, libraries))

    versions = ", ".join(f"{name} {version(name)}" for name in ["jax", *peers])
    print(f"{device.device_kind}, {args.dtype}, batches times {factor}; {versions}.")
    print("Milliseconds. Two figures in a cell are for channels first and channels last.")
    if best := peak.measure():
        print(f"Peak: {best.gflops:.0f} GFLOP/s in float32, and {best.gigabytes:.0f} GB/s.")
    for are_models, mode in dict.fromkeys((r.row.group == "models", r.mode) for r in results):
        chosen = [r for r in results if (r.row.group == "models", r.mode) == (are_models, mode)]
        print(f"\n{report.table(chosen)}")
    print(f"\n{report.summary(results)}")
    if args.json:
        records = [
            [r.row.name, r.mode, [[*key, ms] for key, ms in r.times.items()]] for r in results
        ]
        args.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
