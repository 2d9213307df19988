"""Programs that XLA runs well by itself, under `accelerate` and `jax.jit`: `-m benchmarks.small`.

The added line must not slow them down.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jconv
from benchmarks.timing import race

Row = tuple[str, Callable[..., Any], Callable[..., Any] | None, Any]
POOLINGS = [
    ("sum", (1, 1, 4_000_000), (1000,), (1000,)),
    ("max", (1, 1, 2048, 2048), (8, 8), (8, 8)),
    ("sum", (1, 1, 480_000), (160,), (160,)),
    ("max", (1, 3, 1024, 1024), (32, 32), (32, 32)),
    ("max", (1, 1, 128, 128, 128), (2, 2, 2), (2, 2, 2)),
    ("sum", (1, 1, 200_000), (100,), (1,)),
    ("max", (1, 1, 1024, 1024), (3, 3), (1, 1)),
    ("sum", (8, 64, 56, 56), (2, 2), (2, 2)),
]


def _random(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).random(shape, np.float32))


def _pools(kind: str, kernel: tuple[int, ...], stride: tuple[int, ...]) -> tuple[Any, Any]:
    """In lax, and by jconv's own function."""

    def plain(x: Array) -> Array:
        start, combine = (-np.inf, lax.max) if kind == "max" else (0.0, lax.add)
        y = lax.reduce_window(x, start, combine, (1, 1, *kernel), (1, 1, *stride), "VALID")
        return y if kind == "max" else y / float(np.prod(kernel))

    own = jconv.max_pool if kind == "max" else jconv.avg_pool
    return plain, partial(own, kernel_size=kernel, stride=stride)


def _scanned(step: Callable[[Array], Array], length: int) -> Callable[[Array], Array]:
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=length)[0]


def _gradient(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return jax.grad(lambda x: jnp.square(function(x)).sum())


def _rows() -> Iterator[Row]:
    for kind, shape, kernel, stride in POOLINGS:
        name = f"{kind} pool of {shape}, {kernel} by {stride}"
        plain, own = _pools(kind, kernel, stride)
        yield name, plain, own, _random(*shape)
        if np.prod(kernel) <= 64:  # Beyond, XLA's gradient takes seconds.
            yield "  its gradient", _gradient(plain), _gradient(own), _random(*shape)
    taps, weights = jnp.full((2, 2, 3), 1 / 6), jnp.full((1, 1, 3, 3), 1 / 9)

    def stencil(x: Array) -> Array:
        around = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "wrap")
        return x + 0.1 * (lax.conv(around, weights, (1, 1), "VALID") - x)

    steps = {
        "conv1d": (
            lambda x: lax.conv(x, taps, (1,), "SAME"),
            lambda x: jconv.conv1d(x, taps, padding=1),
        ),
        "max pool": (
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3), (1, 1, 1), "SAME"),
            lambda x: jconv.max_pool(x, 3, 1, 1),
        ),
    }
    for name, (plain, own) in steps.items():
        name = f"tiny {name} in a scan of 10,000 steps"
        yield name, _scanned(plain, 10_000), _scanned(own, 10_000), _random(1, 2, 16)
    yield (
        "periodic 512x512 stencil in a scan",
        _scanned(stencil, 100),
        None,
        _random(1, 1, 512, 512),
    )
    yield (
        "300 leaves and no work",
        lambda tree: tree,
        None,
        {f"w{n}": _random(4) for n in range(300)},
    )
    yield "one leaf and no work", jnp.negative, None, _random(4)


def _wait_for(function: Callable[[Any], Any], argument: Any) -> Any:
    return jax.block_until_ready(function(argument))


def main() -> None:
    print("| program | plain jit, ms | accelerate | jconv's own op |\n| --- | --- | --- | --- |")
    for name, plain, own, argument in _rows():
        players: dict[str, Any] = {"lax": jax.jit(plain), "accelerate": jconv.accelerate(plain)}
        players |= {"own": jax.jit(own)} if own else {}
        calls = {key: partial(_wait_for, function, argument) for key, function in players.items()}
        results = [jax.tree.leaves(call())[0] for call in calls.values()]
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], 1e-3, 1e-6)
        times = race(calls)
        ratios = [
            f"{times['lax'] / times[k]:.2f}x" if k in times else "" for k in ("accelerate", "own")
        ]
        print(f"| {name} | {times['lax']:.3g} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
