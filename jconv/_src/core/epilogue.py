"""What follows a convolution's sums, as data that a kernel can apply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jconv._src.core.activations import NAMED, Clip, LeakyRelu
from jconv._src.core.geometry import Geometry, Ints
from jconv._src.core.layouts import per_channel

T = TypeVar("T")

_IN_LAX = "add sub mul div neg abs max min gt ge lt le eq select_n tanh logistic erf erfc"
OPERATIONS: dict[str, Callable[..., Array]] = {name: getattr(lax, name) for name in _IN_LAX.split()}
OPERATIONS |= {"and": lax.bitwise_and, "or": lax.bitwise_or}
CONSTANT, PER_CHANNEL, PER_CELL = "constant", "per channel", "per cell"


class Step(NamedTuple):
    """Makes one value from earlier ones, of which number 0 is the sums.

    Its `op` is an activation, one of OPERATIONS, a constant, or a read of the next operand.
    """

    op: str | Clip | LeakyRelu
    inputs: Ints = ()
    detail: str = ""  # A constant in hexadecimal, or the dtype of an operand per cell.


@dataclass(frozen=True)
class Epilogue:
    """An elementwise formula, whose last value is the result.

    An operand per channel is a vector in the dtype of the sums, and one per cell has the result's
    shape. If it `dequantizes`, the weight is 8-bit, and its zero point and scale come first.
    """

    steps: tuple[Step, ...] = ()
    dequantizes: bool = False

    @classmethod
    def of(cls, bias: bool, activation: Any = None, dequantizes: bool = False) -> "Epilogue":
        steps = (Step(PER_CHANNEL), Step("add", (0, 1))) * bias
        return cls(steps + (Step(activation, (len(steps),)),) * bool(activation), dequantizes)

    def __bool__(self) -> bool:
        return self != Epilogue()

    @property
    def reads(self) -> list[Step]:
        """One for each operand."""
        own = [step for step in self.steps if step.op in (PER_CHANNEL, PER_CELL)]
        return [Step(PER_CHANNEL)] * 2 * self.dequantizes + own

    def run(
        self,
        sums: T,
        operands: Sequence[T],
        constant: Callable[[float], T],
        operate: Callable[..., T],
    ) -> T:
        """On values of any kind. `operands` are those that the steps read."""
        values, unread = [sums], iter(operands)
        for op, inputs, detail in self.steps:
            if inputs:
                values.append(operate(op, *(values[number] for number in inputs)))
            else:
                values.append(constant(float.fromhex(detail)) if op == CONSTANT else next(unread))
        return values[-1]

    def apply(self, g: Geometry, sums: Array, extras: Sequence[Array]) -> Array:
        """The definition, in JAX's own operations."""
        operands = [
            per_channel(g, array) if step.op == PER_CHANNEL else array.astype(sums.dtype)
            for step, array in zip(self.reads, extras, strict=True)
        ]
        return self.run(
            sums, operands[2 * self.dequantizes :], partial(lax.full_like, sums), operate
        )


def operate(op: Any, *values: Array) -> Array:
    operands = jnp.broadcast_arrays(*values) if op == "select_n" else values
    return (OPERATIONS.get(op) or NAMED.get(op, op))(*operands)


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Requantization:
    """What makes a quantized convolution of two 8-bit arrays. Its operands are all int32:

    the zero points of the data and of the weight; then for each output channel the bias, the
    result's zero point, the least and the greatest steps from that, the rounding's factors if it
    `scales`, and those for negative steps if it `leaks`.
    """

    rounding: str
    scales: bool
    leaks: bool
    is_symmetric: bool = True  # The weight's zero point is 0 as int8, or 128 as uint8.

    @property
    def factors(self) -> int:
        return {"onnx": 1, "tflite": 2, "glow": 3}[self.rounding]

    @property
    def reads(self) -> list[Step]:
        return [Step(PER_CHANNEL)] * (6 + self.factors * (self.scales + self.leaks))
