"""Check that cost grows with the work: time and memory at ten times the batch, and overheads."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

import jconv
from benchmarks import jax_ops, network_ops, workloads
from benchmarks.networks import NETWORKS, Network
from benchmarks.timing import in_a_plain_process, keep_freed_memory, race
from benchmarks.workloads import Workload

FACTOR = 10


def _compile(row: Workload, last: bool, training: bool) -> tuple[int, Callable[[], Any]]:
    """The bytes of temporary memory, and a maker of calls."""
    form = jax_ops.with_jconv(row, last)
    arrays = form.arrange([np.broadcast_to(np.ones((), a[1]), a[0]) for a in row.input_types()])
    function: Callable[..., Any] = form.function
    if training:
        result = jax.eval_shape(function, *arrays)
        function = jax_ops.training(function)
        arrays = [np.broadcast_to(np.float32(1), result.shape), *arrays]
    executable = (
        jax.jit(function).lower(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)).compile()
    )
    memory: Any = executable.memory_analysis()

    def make_call() -> Callable[[], Any]:
        on_device = jax.device_put([np.ascontiguousarray(array) for array in arrays])
        return lambda: jax.block_until_ready(executable(*on_device))

    return memory.temp_size_in_bytes, make_call


def eager_overhead() -> float:
    """The microseconds that a small eager call takes beyond a jitted lax call."""
    x, w = jax.device_put([np.ones((1, 4, 8, 8), np.float32), np.ones((4, 4, 3, 3), np.float32)])
    plain = jax.jit(lambda x, w: lax.conv(x, w, (1, 1), "SAME"))
    times = race({
        "jconv": lambda: jconv.conv2d(x, w, stride=1, padding=[1, 1]).block_until_ready(),
        "lax": lambda: plain(x, w).block_until_ready(),
    })  # fmt: skip
    return 1e3 * (times["jconv"] - times["lax"])


def first_results(row: Workload, last: bool) -> list[float]:
    """Seconds from tracing to a result, forward and then in training. Call it in a new process."""
    jax.jit(lambda x: x + 1)(1).block_until_ready()  # JAX's own start is not jconv's.
    seconds, start = [], time.perf_counter()
    for mode in row.modes:
        _compile(row, last, training=mode == "training")[1]()()
        seconds.append(time.perf_counter() - start)
    return seconds


def network_first_result(row: Network, accelerates: bool, training: bool) -> float:
    """Likewise, for one mode."""
    arrays = jax.device_put(network_ops.inputs(row, training)[0])
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    jax.clear_caches()
    start, wrap = time.perf_counter(), jconv.accelerate if accelerates else jax.jit
    jax.block_until_ready(wrap(network_ops.in_jax(row, training))(*arrays))
    return time.perf_counter() - start


def _report_networks(rows: list[Network]) -> None:
    print("| first result, s | jconv | lax | jconv in training | lax in training |")
    print("| --- " * 5 + "|")
    for row in rows:
        kinds = [
            (accelerates, training) for training in (False, True) for accelerates in (True, False)
        ]
        cells = [f"{in_a_plain_process(network_first_result, row, *kind):.1f}" for kind in kinds]
        print(f"| {row.name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("rows", nargs="*", help="names or groups, such as models (default: all)")
    args = parser.parse_args()
    rows = workloads.select(args.rows, [*NETWORKS, *workloads.layers()])
    _report_networks([row for row in rows if isinstance(row, Network)])
    print(f"\nChannels first, then last. The last two columns are at {FACTOR} times the batch.\n")
    print("| row | first result, s | in training, s | time per FLOP | temporary MB |")
    print("| --- " * 5 + "|")
    for row in (row for row in rows if isinstance(row, Workload)):
        columns = []
        for last in (False, True):
            seconds: list[float] = in_a_plain_process(first_results, row, last)
            forward, training, *_ = *seconds, np.nan
            _, small = _compile(row, last, training=False)
            memory, large = _compile(row.with_batch_times(FACTOR), last, training=False)
            times = race({1: small(), FACTOR: large()}, turn_seconds=0.03)
            columns.append((forward, training, times[FACTOR] / times[1] / FACTOR, memory / 1e6))
        cells = [
            "-" if np.isnan(first) else f"{first:.2f}, {last:.2f}"
            for first, last in zip(*columns, strict=True)
        ]
        print(f"| {row.name} | {' | '.join(cells)} |", flush=True)
    print(f"\nA small eager call takes {eager_overhead():.0f} microseconds more than jitted lax.")


if __name__ == "__main__":
    main()
