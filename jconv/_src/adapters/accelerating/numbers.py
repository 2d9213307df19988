"""Pass a Python number that keeps changing as data, where that gives the same program.

The function is traced both ways. Arithmetic on the number alone, which Python would have done, is
taken out of the program and done by Python before each call. The rest must be the same both ways.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jconv._src.adapters.accelerating.leaves import Packed
from jconv._src.compat import jaxprs, traces
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.compat.private import MissingNameError

VALUES_AS_CONSTANTS = 2  # A number that takes more keeps changing.
_SAME_NAMES = ("add", "sub", "mul", "neg", "abs", "pow", "lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in _SAME_NAMES}
_OPERATORS |= {"remainder": operator.mod, "floor_divide": operator.floordiv}
_REAL_OPERATORS: dict[str, Callable[..., Any]] = {
    **_OPERATORS,
    "div": operator.truediv,
    "convert_element_type": float,
}

# Traces the function with numbers by their positions among the arguments' leaves.
Run = Callable[[Mapping[int, Any]], Any]


class RetraceError(Exception):
    """Tracing has shown that the call must pass other things."""


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float) or isinstance(leaf, np.integer)


class Expression(NamedTuple):
    """Python's arithmetic. Without a function, it is an argument or else a constant."""

    function: Callable[..., Any] | None = None
    operands: tuple["Expression", ...] = ()
    position: int | None = None
    constant: tuple[type, str] | None = None  # As text, so that 0.0 and -0.0 differ.

    @classmethod
    def of(cls, number: Any) -> "Expression":
        kind = float if isinstance(number, float | np.floating) else int
        return cls(constant=(kind, repr(kind(number))))

    @property
    def varies(self) -> bool:
        return self.position is not None or any(operand.varies for operand in self.operands)

    def __call__(self, arguments: Any, *_: Any) -> Any:
        if self.constant:
            return self.constant[0](self.constant[1])
        if self.function is None:
            return arguments[self.position]
        if isinstance(value := self.function(*(e(arguments) for e in self.operands)), complex):
            raise ArithmeticError
        return value


class Numbers:
    """What one function has seen of the numbers in one list of leaves."""

    def __init__(self) -> None:
        self._seen: dict[int, set[str]] = defaultdict(set)
        self._refused: set[int] = set()
        self._expressions: dict[tuple[int, ...], tuple[Expression, ...]] = {}

    def changing(self, leaves: Mapping[int, Any], at_once: bool) -> tuple[int, ...]:
        """The positions of those to pass as data."""
        positions = [i for i, leaf in leaves.items() if is_number(leaf) and i not in self._refused]
        for position in positions:
            if not at_once and len(self._seen[position]) <= VALUES_AS_CONSTANTS:
                self._seen[position].add(repr(leaves[position]))
        return tuple(i for i in positions if at_once or len(self._seen[i]) > VALUES_AS_CONSTANTS)

    def expressions(self, positions: tuple[int, ...]) -> tuple[Expression, ...]:
        """What the program reads in their place, as far as it has been traced."""
        return self._expressions.get(positions, ())

    def trace(self, run: Run, numbers: Mapping[int, Any], given: Mapping[Expression, Any]) -> Any:
        """What `run` returns for any values of the numbers, from the `given` tracers."""
        try:
            fixed = _Trace(run, numbers, ())
        except (OverflowError, MissingNameError):  # The first: no array could hold its result.
            self._refused |= set(numbers)
            raise RetraceError from None
        if (moving := fixed.with_data(tuple(numbers))) is None:
            alone = {position for position in numbers if fixed.with_data((position,)) is None}
            self._refused |= alone or set(numbers)
            raise RetraceError
        body, expressions = jaxprs.opened(moving.jaxpr), moving.expressions
        varying = {atom for atom, expression in expressions.items() if expression.varies}
        equations = [e for e in body.eqns if varying.isdisjoint(e.outvars)]
        outputs = [a for a, is_raw in zip(body.outvars, fixed.is_number, strict=True) if not is_raw]
        read = [*(atom for equation in equations for atom in equation.invars), *outputs]
        inputs = {atom: expressions[atom] for atom in jaxprs.variables(read) if atom in varying}
        if missing := [e for e in dict.fromkeys(inputs.values()) if e not in given]:
            self._expressions[tuple(numbers)] = (*given, *missing)
            raise RetraceError
        known = dict(zip(body.constvars, moving.jaxpr.consts, strict=True))
        known |= {atom: given[expression] for atom, expression in inputs.items()}
        arrays = iter(jaxprs.evaluate(equations, known, outputs))
        leaves = [
            next(arrays)
            if not is_raw
            else leaf
            if jaxprs.is_literal(a)
            else Packed(expressions[a], ())
            for a, is_raw, leaf in zip(body.outvars, fixed.is_number, fixed.leaves, strict=True)
        ]
        return jax.tree.unflatten(fixed.tree, leaves)


def as_data(expressions: Sequence[Expression], leaves: Sequence[Any]) -> list[Any] | None:
    """Their values, unless Python or JAX refuses one."""
    try:
        values = [expression(leaves) for expression in expressions]
    except ArithmeticError:
        return None
    fits = all(abs(value) < 2**31 for value in values if not isinstance(value, float))
    return values if fits else None


class _Trace:
    """Of the function, with the numbers at some positions as data."""

    def __init__(self, run: Run, numbers: Mapping[int, Any], positions: tuple[int, ...]) -> None:
        self.run, self.numbers = run, numbers

        def flat(*data: Any) -> list[Any]:
            tracers = dict(zip(positions, data, strict=True))
            # Code that asks `isinstance(s, float) and s > 10` must come to ask for the value.
            with contextlib.ExitStack() as stack:
                for position, tracer in tracers.items():
                    stack.enter_context(traces.posing_as(tracer, type(numbers[position])))
                leaves, self.tree = jax.tree.flatten(run(tracers))
            self.is_number = [is_number(leaf) or isinstance(leaf, bool) for leaf in leaves]
            self.leaves = [
                a if raw else None for a, raw in zip(leaves, self.is_number, strict=True)
            ]
            return leaves

        self.jaxpr = jax.make_jaxpr(flat)(*(numbers[position] for position in positions))
        self.expressions = _expressions(jaxprs.opened(self.jaxpr), positions)

    def with_data(self, positions: tuple[int, ...]) -> "_Trace | None":
        """The same with these numbers as data, if it is the same program."""
        try:
            other = _Trace(self.run, self.numbers, positions)
            is_same = (other.tree, other.digest()) == (self.tree, self.digest())
        except Exception:  # The function needs the value, and may say so in any way.
            return None
        pairs = zip(jaxprs.opened(other.jaxpr).outvars, self.is_number, strict=False)
        raw = jaxprs.variables([atom for atom, is_raw in pairs if is_raw])
        return other if is_same and all(atom in other.expressions for atom in raw) else None

    def digest(self) -> list[Any]:
        body = jaxprs.opened(self.jaxpr)
        known = {atom: _Known(e(self.numbers)) for atom, e in self.expressions.items()}
        consts = [id(c) if isinstance(c, jax.Array) else 0 for c in self.jaxpr.consts]
        return _digest(body, known | dict(zip(body.constvars, consts, strict=True)))


def _expressions(jaxpr: Jaxpr, positions: Sequence[int]) -> dict[Atom, Expression]:
    """For each value that Python's own operators could have made."""
    found = {atom: Expression(position=i) for atom, i in zip(jaxpr.invars, positions, strict=True)}

    def read(atom: Atom) -> Expression | None:
        if atom.aval.shape or not atom.aval.weak_type or atom.aval.dtype.kind not in "fi":
            return None
        return Expression.of(atom.val) if jaxprs.is_literal(atom) else found.get(atom)

    for equation in jaxpr.eqns:
        if function := _operator_of(equation):
            operands: list[Any] = list(map(read, equation.invars))
            if equation.primitive.name == "integer_pow":
                operands.append(Expression.of(equation.params["y"]))
            if all(operands):
                found[equation.outvars[0]] = Expression(function, tuple(operands))
    return found


def _operator_of(equation: Equation) -> Callable[..., Any] | None:
    name = equation.primitive.name
    name = equation.params["name"] if name == "jit" else name.removeprefix("integer_")
    if name not in _REAL_OPERATORS or len(equation.outvars) != 1:
        return None
    result = equation.outvars[0].aval
    if not (result.weak_type or result.dtype == bool) or result.shape:
        return None
    return (_REAL_OPERATORS if result.dtype.kind == "f" else _OPERATORS).get(name)


class _Known(NamedTuple):
    value: Any


def _digest(jaxpr: Jaxpr, values: dict[Atom, Any]) -> list[Any]:
    """A hash of how each result and each effect is made, whether a number is a literal or not."""

    def read(atom: Atom) -> Any:
        return _Known(atom.val) if jaxprs.is_literal(atom) else values.get(atom)

    def hashed(atom: Atom) -> Any:
        if not isinstance(value := read(atom), _Known):
            return value
        return np.asarray(value.value).astype(atom.aval.dtype).tobytes()

    effects = []
    for equation in (e for e in jaxpr.eqns if not (e.outvars and e.outvars[0] in values)):
        name, inputs = equation.primitive.name, list(map(read, equation.invars))
        if name == "convert_element_type" and isinstance(inputs[0], _Known):
            (result,) = equation.outvars
            values[result] = _Known(np.asarray(inputs[0].value).astype(result.aval.dtype))
            continue
        if name in jaxprs.CONTROL_FLOW:  # What a body closes over comes first among the inputs.
            bodies = map(jaxprs.opened, jaxprs.inner_jaxprs(equation))
            parts = [
                _digest(b, dict(zip(b.invars[::-1], inputs[::-1], strict=False))) for b in bodies
            ]
            made = repr([parts, equation.params.get("length"), name == "cond" and inputs[0]])
        else:
            plain = [v for v in equation.params.values() if isinstance(v, int | float | tuple)]
            made = repr([list(map(hashed, equation.invars)), plain])
        for index, atom in enumerate(equation.outvars):
            values[atom] = hash((name, made, index, str(atom.aval)))
        if equation.effects:
            effects.append(hash(made))
    return [*map(hashed, jaxpr.outvars), *effects]
