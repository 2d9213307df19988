"""Race the networks, as plain lax and wrapped in `jconv.accelerate`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jconv
from benchmarks import jax_ops, network_ops, report
from benchmarks.networks import Network
from benchmarks.timing import race


def measure_network(row: Network, mode: str, libraries: list[str]) -> report.Result:
    (ours, theirs), plain = network_ops.inputs(row), network_ops.in_lax(row)
    functions: dict[str, Any] = {"jconv": jconv.accelerate(plain), "lax": plain}
    cotangent, on_cpu = None, jax.default_backend() == "cpu"
    if mode == "training":
        ours.insert(
            0,
            np.random.default_rng(1).standard_normal(
                jax.eval_shape(plain, *ours).shape, np.float32
            ),
        )
        cotangent = np.moveaxis(ours[0], -1, 1)
        functions = {name: jax_ops.training(function) for name, function in functions.items()}
    runs = {
        (name, "last"): jax_ops.compiled(f, ours)
        for name, f in functions.items()
        if name in libraries
    }
    if "torch" in libraries:
        from benchmarks import torch_ops

        def in_torch(x: Any, *parameters: Any) -> Any:
            ops: Any = network_ops.TorchOps(parameters)
            return row.build(ops, x)

        formats = torch_ops.in_each_format(
            in_torch, theirs, cotangent, "cpu" if on_cpu else "cuda", len(row.x) - 2
        )
        runs |= {("torch", layout): run for layout, run in formats}
    if "onnxruntime" in libraries and on_cpu and mode == "forward":
        from benchmarks import onnx_ops

        row.build(graph := network_ops.OnnxOps(theirs[1:]), "x")
        runs["onnxruntime", "first"] = onnx_ops.session(theirs[0], graph.nodes)
    _check(row, runs)
    records = jconv.explain(functions["jconv"], *ours)
    return report.Result(
        row, mode, race(runs, turn_seconds=0.3), sum(record.flops for record in records)
    )


def _check(row: Network, runs: dict[tuple[str, str], Callable[[], Any]]) -> None:
    """The result, and the last bias's gradient. Others jump where a relu's input is near 0."""
    y, *gradients = map(np.asarray, jax.tree.leaves(runs["jconv", "last"]()))
    for (library, layout), run in runs.items():
        first, *rest = jax.tree.leaves(run())
        wanted = np.moveaxis(y, -1, 1) if library in report.PEERS else y
        if not jax_ops.agrees(first, wanted) or (
            rest and not jax_ops.agrees(rest[-1], gradients[-1], 0.05)
        ):
            raise SystemExit(f"{row.name}: {library} ({layout}) and jconv disagree")
