"""Name the parts of an epilogue, for `explain`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv._src.core.activations import NAMED
from jconv._src.core.epilogue import CONSTANT, PER_CELL, PER_CHANNEL, Epilogue, Step, operate

_WITH_AN_OPERAND: dict[tuple[object, object], str] = {
    (PER_CHANNEL, "add"): "bias",
    (PER_CHANNEL, "sub"): "shift",
    (PER_CHANNEL, "mul"): "scale",
    (PER_CHANNEL, "div"): "scale",
    (PER_CELL, "add"): "residual",
}


def part_names(epilogue: Epilogue) -> Iterator[str]:
    """An activation has many spellings, so it is known by its values."""
    steps = [Step("sums"), *epilogue.steps]

    def role(number: int) -> str | None:
        op, inputs, _ = steps[number]
        return next(filter(None, (_WITH_AN_OPERAND.get((steps[n].op, op)) for n in inputs)), None)

    operations = [number for number, step in enumerate(steps) if step.inputs]
    for name, run in itertools.groupby(operations, role):
        numbers = list(run)
        ops = dict.fromkeys(str(steps[number].op) for number in numbers)
        yield (
            name or _activation(steps, numbers) or ("mask" if "select_n" in ops else ", ".join(ops))
        )


def _activation(steps: Sequence[Step], numbers: list[int]) -> str | None:
    sources = {n for number in numbers for n in steps[number].inputs} - set(numbers)
    if sum(steps[n].op != CONSTANT for n in sources) != 1:
        return None
    with jax.ensure_compile_time_eval():
        x = jnp.linspace(-8, 8, 33)
        values = {
            n: jnp.full_like(x, float.fromhex(steps[n].detail)) if steps[n].op == CONSTANT else x
            for n in sources
        }
        for number in numbers:
            values[number] = operate(steps[number].op, *(values[n] for n in steps[number].inputs))
        y = values[numbers[-1]]
        known: dict[str, Any] = {
            **NAMED,
            "gelu": jax.nn.gelu,
            "hard_swish": jax.nn.hard_swish,
            "hard_sigmoid": jax.nn.hard_sigmoid,
            "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=y[0] / x[0]),
        }
        return next((name for name, f in known.items() if np.allclose(y, f(x), atol=2e-3)), None)
