"""Read the elementwise equations that follow a convolution as the steps of an Epilogue."""

from collections.abc import Callable, Iterator
from functools import reduce
from math import inf, isnan, nan, prod

import numpy as np

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.epilogue import CONSTANT, OPERATIONS, PER_CELL, PER_CHANNEL, Step

MAX_STEPS, MAX_OPERANDS = 64, 12
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "copy", "convert_element_type")
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "and", "or")


class UnfusableError(Exception):
    pass


class Formula(jaxprs.Builder):
    """Grows by one equation at a time. Values may be reshaped, since that keeps their order."""

    def __init__(
        self, sums: Atom, channel_axis: int, dtype: np.dtype, outside: Callable[[Atom], Equation]
    ) -> None:
        """`outside` gives the equation that makes a variable, if there is one."""
        super().__init__()
        self.shape, self.dtype, self.outside = sums.aval.shape, dtype, outside
        self.channels, self.run = self.shape[channel_axis], prod(self.shape[channel_axis + 1 :])
        self.numbers: dict[Atom, int] = {sums: 0}  # Of the values that depend on the sums.
        self.is_rounded = False  # A kernel rounds as it stores, so no step can follow.
        self.steps: list[Step] = []
        self.operands: list[Atom] = []
        self.definition: list[Equation] = []  # Makes the same values from the operands.

    def take(self, equation: Equation) -> None:
        if len(equation.outvars) != 1 or equation.effects:
            raise UnfusableError
        (result,) = self.add(equation)
        if (
            not self.depends(result)
            or len(self.steps) > MAX_STEPS
            or len(self.operands) > MAX_OPERANDS
        ):
            raise UnfusableError
        self.numbers[equation.outvars[0]] = self.numbers[result]
        self.definition.append(equation)

    def depends(self, atom: Atom) -> bool:
        return not jaxprs.is_literal(atom) and atom in self.numbers

    def add(self, equation: Equation) -> list[Atom]:
        if (body := jaxprs.primal_body(equation)) is not None:
            return self.inline(body, equation.invars, equation)
        if any(map(self.depends, equation.invars)):
            self.numbers[equation.outvars[0]] = self._operate(equation)
            return equation.outvars
        return self.keep(equation)

    def _step(self, op: str, *inputs: int, detail: str = "") -> int:
        if self.is_rounded:
            raise UnfusableError
        self.steps.append(Step(op, inputs, detail))
        return len(self.steps)

    def _operate(self, equation: Equation) -> int:
        name, result = equation.primitive.name, equation.outvars[0].aval
        if result.size != prod(self.shape) or not (
            result.dtype == bool or self._holds(result.dtype)
        ):
            raise UnfusableError
        kinds = [atom.aval.dtype == bool for atom in equation.invars]
        inputs = [self._read(atom, result.shape) for atom in equation.invars]
        if (name in _RESHAPES and not equation.params.get("dimensions")) or name == "squeeze":
            given = equation.invars[0].aval.dtype
            if given != result.dtype:
                if self.is_rounded or bool in (given, result.dtype):
                    raise UnfusableError
                self.is_rounded = result.dtype.itemsize <= given.itemsize
            return inputs[0]
        if name == "square" or (name == "integer_pow" and 0 < equation.params["y"] <= 4):
            powers = range(1, equation.params.get("y", 2))
            return reduce(lambda power, _: self._step("mul", power, inputs[0]), powers, inputs[0])
        name = "add" if name == "add_any" else name
        takes_bools = {"and": [True, True], "or": [True, True], "select_n": [True, False, False]}
        if name not in OPERATIONS or kinds != takes_bools.get(name, [False] * len(kinds)):
            raise UnfusableError
        return self._step(name, *inputs)

    def _holds(self, dtype: np.dtype) -> bool:
        return dtype.name in FLOATS and dtype.itemsize <= self.dtype.itemsize

    def _read(self, atom: Atom, shape: tuple[int, ...]) -> int:
        """The number of an atom's value, as an operation of this shape sees it."""
        if self.depends(atom):
            return self.numbers[atom]
        if not (self._holds(atom.aval.dtype) or atom.aval.dtype == bool):
            raise UnfusableError
        if (constant := self._constant(atom)) is not None:
            return self._step(CONSTANT, detail=constant.hex())
        if jaxprs.is_literal(atom) or self.producer(atom):  # It has no name outside.
            raise UnfusableError
        source = self.outside(atom)
        # A mask is cheaper to make than to read.
        if source and source.primitive.name in _COMPARISONS:
            number = self._operate(source)
            self._define(source)
            return number
        seen = atom.aval.shape
        if source and source.primitive.name == "broadcast_in_dim" and len(source.invars) == 1:
            (given,), axes = source.invars, source.params["broadcast_dimensions"]
            if given.aval.size < atom.aval.size:
                self._define(source)
                sizes = dict(zip(axes, given.aval.shape, strict=True))
                atom, seen = given, tuple(sizes.get(axis, 1) for axis in range(len(seen)))
        return self._operand(atom, seen, shape)

    def _operand(self, atom: Atom, seen: tuple[int, ...], shape: tuple[int, ...]) -> int:
        if atom.aval.dtype == bool or jaxprs.is_literal(atom):
            raise UnfusableError
        self.operands.append(atom)
        axes = [axis for axis, size in enumerate(seen) if size != 1]
        if not axes or (
            prod(seen) == prod(shape[axes[0] : axes[-1] + 1]) == self.channels
            and prod(shape[axes[-1] + 1 :]) == self.run
        ):
            return self._step(PER_CHANNEL)
        if seen != shape:
            raise UnfusableError
        return self._step(PER_CELL, detail=atom.aval.dtype.name)

    def _define(self, equation: Equation) -> None:
        if not any(equation is known for known in self.definition):
            self.definition.append(equation)

    def _constant(self, atom: Atom) -> float | None:
        if jaxprs.is_literal(atom):
            is_number = np.size(atom.val) == 1 and atom.aval.dtype != bool
            value = float(np.asarray(atom.val, atom.aval.dtype).item()) if is_number else nan
            return None if isnan(value) else value
        source = self.producer(atom) or self.outside(atom)
        if not source or source.primitive.name not in (*_RESHAPES, "pvary"):
            return None
        if atom.aval.dtype.name not in FLOATS and atom.aval.dtype != source.invars[0].aval.dtype:
            return None
        if (given := self._constant(source.invars[0])) is None:
            return None
        if not self.producer(atom):
            self._define(source)
        return float(np.asarray(given, atom.aval.dtype))

    def clamped(self, atom: Atom) -> Iterator[tuple[int, float, float]]:
        """Each value that this one is a clamp of, with the bounds."""
        number, low, high = self.numbers[atom], -inf, inf
        while number and (step := self.steps[number - 1]).op in ("max", "min"):
            bounds = [n for n in step.inputs if n and self.steps[n - 1].op == CONSTANT]
            if len(bounds) != 1:
                return
            bound = float.fromhex(self.steps[bounds[0] - 1].detail)
            low, high = (max(low, bound), high) if step.op == "max" else (low, min(high, bound))
            number = sum(step.inputs) - bounds[0]
            yield number, low, high
