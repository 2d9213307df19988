"""Fuse each convolution of a jaxpr with the elementwise equations that follow it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.core.dtypes import FLOATS
from jconv._src.core.epilogue import PER_CELL, Epilogue
from jconv._src.primitives.convolutions import ConvCall
from jconv._src.primitives.formulas import Formula, UnfusableError
from jconv._src.primitives.linear_op import PREFIX

HEADS = {PREFIX + "conv": False, PREFIX + "data_grad": True}  # Whether each is transposed.


@dataclass(frozen=True, kw_only=True)
class FusedCall(ConvCall):
    # The equations that it stands for, with their own derivatives, as a function of its operands.
    definition: Callable[..., Array] = field(compare=False, repr=False)
    is_gradient: bool  # Of the op that it is named for.


class Region(NamedTuple):
    """Equations of which only the last one's result is used elsewhere."""

    equations: list[Equation]  # The convolution comes first.
    epilogue: Epilogue
    operands: list[Atom]

    def define(self, x: Array, w: Array, *operands: Array) -> Array:
        known: dict[Atom, Any] = {}
        for atom, array in zip(self.inputs, (x, w, *operands), strict=True):
            if not jaxprs.is_literal(atom):
                array = array if array.size == atom.aval.size else array[0]
                known.setdefault(atom, array.reshape(atom.aval.shape).astype(atom.aval.dtype))
        return jaxprs.evaluate(self.equations, known).reshape(self.shape)

    @property
    def inputs(self) -> list[Atom]:
        return [*self.equations[0].invars, *self.operands]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equations[0].outvars[0].aval.shape

    def run(self, layer: Callable[..., Array], x: Array, w: Array, *operands: Array) -> Array:
        head, result = self.equations[0], self.equations[-1].outvars[0].aval
        call, transposed = head.params["call"], HEADS[head.primitive.name]
        changes = {"dtype": result.dtype, "epilogue": self.epilogue, "transposed": transposed}
        fused = FusedCall(
            **{item.name: getattr(call, item.name) for item in fields(ConvCall)} | changes,
            definition=self.define,
            is_gradient=transposed != call.transposed,
        )
        channels, dtype = self.shape[call.geometry.channel_axis], _sum_dtype(head)
        extras = [
            array.reshape(self.shape)
            if step.op == PER_CELL
            else jnp.broadcast_to(array.reshape(-1), channels).astype(dtype)
            for step, array in zip(self.epilogue.reads, operands, strict=True)
        ]
        return layer(fused, x, w, *extras).reshape(result.shape)


def _sum_dtype(head: Equation) -> np.dtype:
    call = head.params["call"]
    return call.problem(call.forward_op, *(atom.aval for atom in head.invars)).sum_dtype


class _Graph:
    """Finds the regions of a jaxpr, in the order of their convolutions."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations = list(jaxpr.eqns)
        self.producers = {var: equation for equation in self.equations for var in equation.outvars}
        self.users: dict[Atom, set[int]] = defaultdict(set)
        uses = [equation.invars for equation in self.equations] + [jaxpr.outvars]
        for index, atoms in enumerate(uses):
            for atom in atoms:
                if not jaxprs.is_literal(atom):
                    self.users[atom].add(index)
        self.taken = {len(self.equations)}  # The jaxpr's results count as a last user.

    def region(self, head: Equation) -> Region | None:
        (sums,), dtype = head.outvars, _sum_dtype(head)
        if sums.aval.dtype.name not in FLOATS or not sums.aval.size:
            return None
        formula = Formula(
            sums, head.params["call"].geometry.channel_axis, dtype, self.producers.get
        )
        values, members, found, kept = [sums], set[int](), None, set[int]()
        while waiting := set().union(*(self.users[value] for value in values)) - members:
            if (index := min(waiting)) in self.taken:
                break
            equation = self.equations[index]
            try:
                formula.take(equation)
            except UnfusableError:
                break
            members.add(index)
            (result,) = equation.outvars
            self._compare_the_result(formula, index, values)
            values = [value for value in values if self.users[value] - members]
            is_last = formula.steps and formula.numbers[result] == len(formula.steps)
            if not values and is_last and result.aval.dtype != bool:
                epilogue = Epilogue(tuple(formula.steps))
                found = Region([head, *formula.definition], epilogue, list(formula.operands))
                kept = set(members)
            values.append(result)
        self.taken |= kept
        return found

    def _compare_the_result(self, formula: Formula, index: int, values: list[Atom]) -> None:
        """The derivative of a relu asks whether its input is positive. So is its result."""
        (result,) = self.equations[index].outvars
        for number, low, high in formula.clamped(result):
            for value in values:
                if formula.numbers[value] != number or value.aval != result.aval:
                    continue
                for user in [n for n in self.users[value] - self.taken if n > index]:
                    equation = self.equations[user]
                    name, bound = equation.primitive.name, equation.invars[-1]
                    if name not in ("gt", "lt") or not jaxprs.is_literal(bound) or bound.aval.shape:
                        continue
                    if low <= bound.val < high if name == "gt" else low < bound.val <= high:
                        changed = self.equations[user] = equation.replace(invars=[result, bound])
                        self.producers[changed.outvars[0]] = changed
                        self.users[value].remove(user)
                        self.users[result].add(user)


class _Fuser(jaxprs.Builder):
    def __init__(self, regions: list[Region], layer: Callable[..., Array]) -> None:
        super().__init__()
        self.layer = layer
        self.regions = {region.equations[-1].outvars[0]: region for region in regions}
        self.results: dict[Atom, Atom] = {}

    def add(self, equation: Equation) -> list[Atom]:
        region = next((self.regions[var] for var in equation.outvars if var in self.regions), None)
        if region is None:
            return self.keep(equation)
        inputs = [a if jaxprs.is_literal(a) else self.results.get(a, a) for a in region.inputs]
        results = self.call(partial(region.run, self.layer), inputs, region.equations[0])
        self.results[equation.outvars[0]] = results[0]
        return results


def fuse(jaxpr: Jaxpr, layer: Callable[..., Array], limit: int | None = None) -> Jaxpr:
    """Of its first `limit` convolutions. `layer(call, *arrays)` binds a fused one."""
    graph = _Graph(jaxprs.opened(jaxpr))
    heads = [equation for equation in graph.equations if equation.primitive.name in HEADS]
    regions = [region for head in heads[:limit] if (region := graph.region(head))]
    if not regions:
        return jaxpr
    return _Fuser(regions, layer).rebuilt(jaxprs.with_equations(jaxpr, graph.equations))
