"""Race a whole model as its users would run it: under `accelerate`, `jax.jit` and the peers."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jconv
from benchmarks import jax_ops, network_ops, report
from benchmarks.networks import Network
from benchmarks.timing import race

Runs = dict[tuple[str, str], Callable[[], Any]]


def measure_network(row: Network, mode: str, libraries: list[str]) -> report.Result:
    training, on_cpu = mode == "training", jax.default_backend() == "cpu"
    (ours, theirs), plain = network_ops.inputs(row, training), network_ops.in_jax(row, training)
    functions: dict[str, Any] = {"jconv": jconv.accelerate(plain), "lax": jax.jit(plain)}
    runs: Runs = {
        (name, "last"): partial(_wait_for, function, jax.tree.map(jnp.array, ours))
        for name, function in functions.items()
        if name in libraries
    }

    def in_torch(x: Any, *parameters: Any) -> Any:
        return row.build(network_ops.TorchOps(parameters, training), x)

    if "torch" in libraries:
        from benchmarks import torch_ops

        cotangent, device = np.moveaxis(ours[0], -1, 1), "cpu" if on_cpu else "cuda"
        formats = torch_ops.in_each_format(
            in_torch, theirs, cotangent if training else None, device, len(row.x) - 2, fixed=1
        )
        runs |= {("torch", layout): run for layout, run in formats}
        if "torch.compile" in libraries:
            import torch

            compiled = torch.compile(in_torch, dynamic=False)
            *_, (layout, run) = torch_ops.in_each_format(
                compiled, theirs, cotangent if training else None, device, len(row.x) - 2, fixed=1
            )
            runs["torch.compile", layout] = run
        if on_cpu and not training:
            runs |= _exported(in_torch, theirs, libraries)
    _check(row, runs)
    flops = sum(record.flops for record in jconv.explain(functions["jconv"], *ours))
    return report.Result(row, mode, race(runs, turn_seconds=0.3), flops)


def _wait_for(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return jax.block_until_ready(function(*arguments))


def _exported(function: Callable[..., Any], arrays: list[np.ndarray], libraries: list[str]) -> Runs:
    """The runtimes, on what PyTorch exports. There the weights are constants."""
    import torch

    (x, *parameters), file, runs = map(torch.from_numpy, arrays), io.BytesIO(), Runs()

    class Module(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return function(x, *parameters)

    with warnings.catch_warnings(action="ignore"):
        target: Any = file
        torch.onnx.export(Module(), (x,), target, input_names=["x"], opset_version=20, dynamo=False)
    if "onnxruntime" in libraries:
        from benchmarks import onnx_ops

        runs["onnxruntime", "first"] = onnx_ops.session(file.getvalue(), arrays[0])
    if "openvino" in libraries:
        import openvino

        # It would take bfloat16 where the CPU has it, and pin the threads of every contestant.
        core, settings = (
            openvino.Core(),
            {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": "NO"},
        )
        compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", settings)
        infer = partial(
            compiled.create_infer_request().infer, share_inputs=True, share_outputs=True
        )
        runs["openvino", "first"] = lambda: [infer(arrays[:1])[0]]
    return runs


def _check(row: Network, runs: Runs) -> None:
    """The result, and the last bias's gradient. Others jump where a relu's input is near 0."""
    y, *gradients = map(np.asarray, jax.tree.leaves(runs["jconv", "last"]()))
    for (library, layout), run in runs.items():
        first, *rest = jax.tree.leaves(run())
        wanted = np.moveaxis(y, -1, 1) if library not in ("jconv", "lax") else y
        if not jax_ops.agrees(first, wanted) or (
            rest and not jax_ops.agrees(rest[-1], gradients[-1], 0.05)
        ):
            raise SystemExit(f"{row.name}: {library} ({layout}) and jconv disagree")
