"""Time each framework's own training loop, optimizer included, with and without `enable`."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jconv
from benchmarks.timing import in_a_plain_process, race

BATCH, CLASSES, WIDTHS = 8, 10, (32, 64, 128, 256)
Loop = tuple[Callable[[], Any], int]  # It runs this many steps, and returns a loss.


def _data(count: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((count, *shape), np.float32), rng.integers(CLASSES, size=count)


def _loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def keras_fit(backend: str = "jax") -> Loop:
    os.environ["KERAS_BACKEND"] = backend
    import keras

    keras.utils.set_random_seed(0)
    model, steps = keras.applications.EfficientNetB0(weights=None, classes=CLASSES), 3
    model.compile("adam", "sparse_categorical_crossentropy")
    return partial(model.fit, *_data(steps * BATCH, 224, 224, 3), BATCH, verbose=0), steps


def nnx_step(dtype: str) -> Loop:
    """Inverted residual blocks with batch norm and SiLU, channels last."""
    from flax import nnx

    given: dict[str, Any] = {"dtype": dtype, "rngs": nnx.Rngs(0)}

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
        window = inputs, outputs, (kernel, kernel), stride
        conv = nnx.Conv(*window, feature_group_count=groups, use_bias=False, **given)
        return [conv, nnx.BatchNorm(outputs, **given), nnx.silu]

    layers = unit(3, 16, 3, 2)
    for inputs, outputs in zip((16, *WIDTHS), WIDTHS, strict=False):
        wide = 4 * inputs
        layers += [*unit(inputs, wide, 1), *unit(wide, wide, 3, 2, wide), *unit(wide, outputs, 1)]
    head = nnx.Linear(WIDTHS[-1], CLASSES, **given)
    model = nnx.Sequential(*layers, lambda x: x.mean((1, 2)), head)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model: Any, optimizer: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(lambda model: _loss(model(x), labels))(model)
        optimizer.update(model, gradients)
        return loss

    return partial(step, model, optimizer, *jax.device_put(_data(BATCH, 160, 160, 3))), 1


def equinox_step() -> Loop:
    """Dense convolutions with group norm and GELU, channels first and under `vmap`."""
    import equinox as eqx

    keys, layers = iter(jax.random.split(jax.random.key(0), 9)), list[Any]()
    for inputs, outputs in zip((3, *WIDTHS), WIDTHS, strict=False):
        for given, stride in [(inputs, 2), (outputs, 1)]:
            conv = eqx.nn.Conv2d(given, outputs, 3, stride, 1, key=next(keys))
            layers += [conv, eqx.nn.GroupNorm(8, outputs), eqx.nn.Lambda(jax.nn.gelu)]
    head = eqx.nn.Linear(WIDTHS[-1], CLASSES, key=next(keys))
    model = eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda x: x.mean((1, 2))), head])
    adam, data = optax.adam(1e-3), jax.device_put(_data(BATCH, 3, 128, 128))
    state = [model, adam.init(eqx.filter(model, eqx.is_array))]

    @eqx.filter_jit
    def step(model: Any, moments: Any, x: jax.Array, labels: jax.Array) -> Any:
        loss, gradients = eqx.filter_value_and_grad(lambda m: _loss(jax.vmap(m)(x), labels))(model)
        updates, moments = adam.update(gradients, moments)
        return loss, eqx.apply_updates(model, updates), moments

    def run() -> jax.Array:
        loss, *state[:] = step(state[0], state[1], *data)
        return loss

    return run, 1


LOOPS: dict[str, Callable[[], Loop]] = {
    "Keras `fit`, EfficientNetB0": keras_fit,
    "NNX, float32": partial(nnx_step, "float32"),
    "NNX, bfloat16": partial(nnx_step, "bfloat16"),
    "Equinox": equinox_step,
}


def _measure(make: Callable[[], Loop], is_enabled: bool) -> tuple[float, float]:
    """The milliseconds of a step, and the seconds that the first call takes beyond the others."""
    if is_enabled:
        jconv.enable()
    (run, steps), start = make(), time.perf_counter()
    jax.block_until_ready(run())
    first = time.perf_counter() - start
    (ms,) = race({"": lambda: jax.block_until_ready(run())}, turn_seconds=0.5).values()
    return ms / steps, first - ms / 1e3


def main() -> None:
    print("| loop | with `enable` | without | ratio | first result, s |")
    print("| --- | --- | --- | --- | --- |")
    for name in (name for name in LOOPS if name.startswith(tuple(sys.argv[1:]) or "")):
        (ours, first), (plain, other) = (
            in_a_plain_process(_measure, LOOPS[name], is_enabled) for is_enabled in (True, False)
        )
        cells = f"{ours:.0f} | {plain:.0f} | {plain / ours:.1f}x | {first:.1f} against {other:.1f}"
        print(f"| {name} | {cells} |", flush=True)
        if LOOPS[name] is keras_fit:
            peer, _ = in_a_plain_process(_measure, partial(keras_fit, "torch"), False)
            cells = f"{ours:.0f} | {peer:.0f} | {peer / ours:.1f}x |"
            print(f"| the same, against Keras on PyTorch | {cells} |", flush=True)


if __name__ == "__main__":
    main()
