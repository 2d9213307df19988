"""Compile a function as `jax.jit` does, with arguments and results of any kind."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import tree_leaves

from jconv._src.adapters.accelerating import frameworks
from jconv._src.adapters.accelerating.frameworks import CannotCompileError
from jconv._src.adapters.accelerating.jit_options import JitOptions
from jconv._src.adapters.accelerating.leaves import (
    HOLE,
    Packed,
    Static,
    holds_tracers,
    is_array,
    is_constant,
    key_of,
    set_packed_aside,
    unpacked,
)
from jconv._src.adapters.accelerating.numbers import Numbers, RetraceError, as_data, is_number
from jconv._src.compat import ARRAY, traces
from jconv._src.errors import BadTypeError
from jconv._src.graph import compiler
from jconv._src.graph.preparing.calls import PreparingJit

_ARRAYS = {ARRAY}


@dataclass(slots=True)
class _Call:
    """What tracing needs to know of the call that is under way."""

    tree: Any  # Of the owner, and of the arguments that are not static.
    leaves: list[Any]
    others: dict[int, Any]  # The leaves that are not arrays, by position.
    statics: dict[int | str, Any]
    keys: dict[Any, Any]  # Of the two before, but for the numbers that pass as data.
    expressions: tuple[Any, ...] = ()
    is_spent: bool = False  # It changed an argument, so its program must serve no later call.


_current: ContextVar[_Call] = ContextVar("call")


class _ModelsFoundError(Exception):
    """A call that took models for plain pytrees must be made again."""


class _Jit:
    """For `count` positional arguments. Without weights, it looks for some only after a trace."""

    def __init__(
        self, function: Callable[..., Any], name: str, options: JitOptions, count: int
    ) -> None:
        def traced(*args: Any, **kwargs: Any) -> Any:
            self.call = first_call
            return function(*args, **kwargs)

        def looking(*args: Any, **kwargs: Any) -> Any:
            result = preparing(*args, **kwargs)
            if traces.is_top_level():
                self.call = preparing if preparing.has_weights else self.plain
            return result

        traced.__name__ = name
        self.plain = jax.jit(traced, **options.for_call(count))
        preparing = PreparingJit(self.plain)
        first_call = looking if options.are_only_statics else self.plain
        self.call: Callable[..., Any] = first_call


class Compiled:
    """Of `function(owner, *args, **kwargs)`. The owner is read anew on each call."""

    def __init__(self, function: Callable[..., Any], like: Any, options: Mapping[str, Any]) -> None:
        """`like` has the name and the signature that the caller knows."""
        self.function, self.options = compiler.marked(function), JitOptions(like, options)
        self._name = getattr(like, "__name__", type(like).__name__)
        self._jits: dict[int, _Jit] = {}
        self._numbers: dict[int, Numbers] = defaultdict(Numbers)
        self._takes_models: bool | None = None  # Unknown until the first call.
        self._changes_arguments = False
        self._uncompilable: set[Any] = set()
        compiler.install()

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            is_plain = self._takes_models is False and not self.options.has_statics
            if is_plain and _ARRAYS.issuperset(map(type, tree_leaves((owner, args, kwargs)))):
                try:  # A shortcut, since a small program runs for only microseconds.
                    jitted = self._jit(len(args)).call
                    result, (changes, aside) = jitted((owner, None, None), *args, **kwargs)
                    return unpacked((result, changes), aside, ())[0] if aside else result
                except _ModelsFoundError:
                    self._takes_models = True
            if not self._runs_as_it_is(depth=0):
                return self.call(
                    owner, *self.options.split(args, kwargs), self._jit(len(args)).call
                )
        except CannotCompileError:
            pass
        return self.function(owner, *args, **kwargs)

    def _runs_as_it_is(self, depth: int) -> bool:
        """Inside another jit there is nothing left to compile, and so nothing can get lost."""
        is_staged = traces.staging_depth() > depth and not self.options.places_arrays
        return is_staged or frameworks.is_inside_a_model()

    def lower(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Staged":
        def lower(*args: Any, **kwargs: Any) -> Any:
            raise _LoweredError(jitted.lower(*args, **kwargs))

        jitted = self._jit(len(args)).plain
        args, kwargs, statics = self.options.split(args, kwargs)
        try:
            self.call(owner, args, kwargs, statics, lower, is_staged=True)
        except _LoweredError as lowered:
            return _Staged(lowered.args[0], self, owner, statics)
        except CannotCompileError:
            pass
        raise BadTypeError("this call changes what only Python can, so it cannot be lowered.")

    def _jit(self, count: int) -> _Jit:
        if count not in self._jits:
            self._jits[count] = _Jit(self._trace, self._name, self.options, count)
        return self._jits[count]

    def call(
        self,
        owner: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        statics: dict[int | str, Any],
        jitted: Callable[..., Any],
        is_staged: bool = False,
    ) -> Any:
        tree, run = (owner, args, kwargs), functools.partial(self._run, statics, jitted, is_staged)
        if self._takes_models is None:  # Later, tracing finds any that come.
            self._takes_models = frameworks.has_models(tree)
        if not self._takes_models:
            try:
                return run(tree)[0]
            except _ModelsFoundError:
                self._takes_models = True
        return frameworks.call_with_states(run, tree)

    def _run(self, statics: Any, jitted: Any, is_staged: bool, tree: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(tree)
        others = {}
        if not _ARRAYS.issuperset(map(type, leaves)):
            others = {
                i: a for i, a in enumerate(leaves) if type(a) is not ARRAY and not is_array(a)
            }
        if others:
            holed = leaves.copy()
            for position in others:
                holed[position] = HOLE
            tree = jax.tree.unflatten(structure, holed)
        while True:
            call = _Call(structure, leaves, others, statics, {})
            key, data = self._key(call, is_staged) if others or statics else (None, None)
            if self._uncompilable and (key, structure) in self._uncompilable:
                raise CannotCompileError
            token = _current.set(call)
            try:
                result, (changes, aside) = jitted((tree[0], key, data), *tree[1], **tree[2])
            except RetraceError:
                continue
            except CannotCompileError:
                self._uncompilable.add((key, structure))
                raise
            finally:
                _current.reset(token)
            if key is not None and call.is_spent:
                key.key = object()
            return unpacked((result, changes), aside, leaves) if aside else (result, changes)

    def _key(self, call: _Call, is_staged: bool) -> tuple[Static, list[Any]]:
        """What sets the call's program apart, and the numbers that pass as data."""
        numbers = self._numbers[len(call.leaves)]
        changing = () if self._changes_arguments else numbers.changing(call.others, is_staged)
        call.expressions = numbers.expressions(changing)
        if (data := as_data(call.expressions, call.leaves)) is None:
            changing, call.expressions, data = (), (), []
        for position, leaf in call.others.items():
            if position not in changing:
                if not is_constant(leaf) and frameworks.is_stateful(leaf):
                    raise _ModelsFoundError
                call.keys[position] = key_of(leaf)
        call.keys |= {(name,): key_of(value) for name, value in call.statics.items()}
        kinds = tuple(type(call.leaves[position]) for position in changing)
        return Static(None, (tuple(call.keys.items()), kinds, call.expressions)), data

    def _trace(self, hidden: tuple[Any, Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        owner, key, data = hidden
        if key is None and self._runs_as_it_is(depth=1):
            raise CannotCompileError
        if not self._takes_models and frameworks.has_models((owner, args, kwargs)):
            raise _ModelsFoundError
        given, structure = jax.tree.flatten((owner, args, kwargs))
        call = _Call(structure, given, {}, {}, {}) if key is None else _current.get()
        arrays = iter(given)
        leaves = [
            call.others[i] if i in call.others else next(arrays) for i in range(len(call.leaves))
        ]
        run = functools.partial(self._trace_once, call, leaves)
        if changing := {i: leaf for i, leaf in call.others.items() if i not in call.keys}:
            tracers = dict(zip(call.expressions, data, strict=True))
            outcome = self._numbers[len(leaves)].trace(run, changing, tracers)
        else:
            outcome = run({})
        outcome = jax.tree.map(
            lambda leaf: leaf if is_array(leaf) else Packed.of(leaf, {}), outcome
        )
        (result, changes), aside = set_packed_aside(outcome)
        return result, (changes, aside)

    def _trace_once(self, call: _Call, leaves: list[Any], numbers: Mapping[int, Any]) -> Any:
        """The result and the changes to models, with only arrays and numbers as leaves."""

        def function(tree: Any) -> Any:
            owner, (args, kwargs) = tree[0], self.options.join(tree[1], tree[2], call.statics)
            return self.function(owner, *args, **kwargs)

        tree = jax.tree.unflatten(call.tree, [numbers.get(*pair) for pair in enumerate(leaves)])
        result, changes = frameworks.run_with_models(function, tree, self.options.donates)
        objects = {i: leaf for i, leaf in call.others.items() if not is_constant(leaf)}
        self._check_unchanged(call, objects | {(n,): value for n, value in call.statics.items()})
        # jit would copy each weight that a model hands back as it came.
        inputs = {} if self.options.donates else {id(a): i for i, a in enumerate(leaves)}

        def unchanged(leaf: Any) -> Any:
            is_input = is_array(leaf) and id(leaf) in inputs
            return Packed.argument(inputs[id(leaf)]) if is_input else leaf

        def packed(leaf: Any) -> Any:
            is_plain = is_array(leaf) or is_number(leaf) or isinstance(leaf, bool)
            return leaf if is_plain else Packed.of(leaf, objects)

        return jax.tree.map(packed, (result, jax.tree.map(unchanged, changes)))

    def _check_unchanged(self, call: _Call, objects: Mapping[Any, Any]) -> None:
        for place, value in objects.items():
            if not is_constant(value) and holds_tracers(value):
                raise BadTypeError(
                    f"{self._name} stores a traced value in a {type(value).__name__}, which is not "
                    "a pytree. Return the value instead, or call jconv.enable()."
                )
            if key_of(value) != call.keys[place]:
                call.is_spent = self._changes_arguments = True


class _LoweredError(Exception):
    """Carries the lowered program out of a call, which has no results to go on with."""


class _Staged:
    """JAX's `Lowered` or `Compiled`, for a program that takes more than arrays."""

    def __init__(self, stage: Any, compiled: Compiled, owner: Any, statics: Any) -> None:
        self._stage, self._rest = stage, (compiled, owner, statics)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Staged":
        return _Staged(self._stage.compile(*args, **kwargs), *self._rest)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled, owner, statics = self._rest
        return compiled.call(owner, args, kwargs, statics, self._stage, is_staged=True)
