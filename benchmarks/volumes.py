"""A 3-D network whose volume is split over four devices: `-m benchmarks.volumes`."""

import re
from collections import Counter
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jconv
from benchmarks.timing import race

DEVICES, SIZE, CHANNELS = 4, 96, (4, 24, 24, 4)


def network(weights: list[Array], x: Array) -> Array:
    for w in weights:
        numbers = "NDHWC", "DHWIO", "NDHWC"
        x = jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", None, None, numbers))
    return x


def gradient(weights: list[Array], x: Array) -> Any:
    return jax.grad(lambda weights: (network(weights, x) ** 2).mean())(weights)


def _wait_for(function: Any, arrays: Any) -> Any:
    return jax.block_until_ready(function(*arrays))


def _describe(compiled: Any) -> str:
    found = Counter(re.findall(r" (all-\w+|collective-permute)\(", compiled.as_text()))
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
    return f"{', '.join(f'{count} {name}' for name, count in found.items())} | {megabytes:.0f}"


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh, rng = jax.sharding.Mesh(jax.devices("cpu"), "depth"), np.random.default_rng(0)
    x = rng.standard_normal((1, SIZE, SIZE, SIZE, CHANNELS[0]), np.float32)
    pairs = pairwise(CHANNELS)
    weights = [rng.standard_normal((3, 3, 3, *pair), np.float32) / 16 for pair in pairs]
    specs = jax.P(), jax.P(None, "depth")
    arrays = jax.device_put((weights, x), tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    print("| program | collectives | temporary MB | ms | against lax |\n" + "| --- " * 5 + "|")
    for name, function in {"forward": network, "training": gradient}.items():
        lines: dict[str, Any] = {"lax": jax.jit, "jconv": jconv.accelerate}
        programs = {key: line(function).lower(*arrays).compile() for key, line in lines.items()}
        calls = {key: partial(_wait_for, program, arrays) for key, program in programs.items()}
        for plain, own in zip(*(jax.tree.leaves(call()) for call in calls.values()), strict=True):
            np.testing.assert_allclose(own, plain, 0, 1e-3 * float(abs(plain).max()))
            assert own.sharding.is_equivalent_to(plain.sharding, own.ndim)
        times = race(calls)
        for key, program in programs.items():
            ratio = times["lax"] / times[key]
            print(f"| {name}, {key} | {_describe(program)} | {times[key]:.0f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
