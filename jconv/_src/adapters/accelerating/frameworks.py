"""Carry the state of mutable models into a compiled function, and their changes back out.

No framework is imported here: a program that has not imported one has none of its models.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

_TAG = "jconv.accelerate"


class CannotCompileError(Exception):
    """The call changes something that only Python can, so its operations run one by one."""


def classes(module: str, *names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if isinstance(kind, type))


def _nnx_classes() -> tuple[type, ...]:
    return classes("flax.nnx", "Pytree", "Variable")


def _keras_classes() -> tuple[type, ...]:
    owners = classes("keras", "Layer", "Optimizer", "Metric", "Variable")
    return owners + classes("keras.random", "SeedGenerator")


def is_stateful(value: Any) -> bool:
    return isinstance(value, _nnx_classes() + _keras_classes())


def is_frozen_model(value: Any) -> bool:
    return isinstance(value, classes("flax.linen", "Module")) and value.scope is None  # type: ignore[attr-defined]


def is_inside_a_model() -> bool:
    """Whether a framework is running a model whose state it keeps in a global variable."""
    if haiku := sys.modules.get("haiku"):
        with contextlib.suppress(ValueError):
            haiku.running_init()
            return True
    linen = sys.modules.get("flax.linen.module")
    keras = sys.modules.get("keras.src.backend.common.global_state")
    return bool(
        (linen and linen._context.module_stack[-1] is not None)
        or (keras and any(map(keras.get_global_attribute, ("current_call_ctx", "stateless_scope"))))
    )


class _NnxState(NamedTuple):
    graph: Any
    leaves: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _KerasState:
    values: list[Any]
    owner: Any = field(metadata={"static": True})  # A weak reference.
    settings: Any = field(metadata={"static": True})


def _keras_variables(owner: Any) -> list[Any]:
    if not hasattr(owner, "variables"):
        return [getattr(owner, "state", owner)]
    trainer = getattr(getattr(owner, "optimizer", None), "variables", ())
    return [*owner.variables, *getattr(owner, "metrics_variables", ()), *trainer]


def _keras_state(owner: Any) -> _KerasState:
    if not getattr(owner, "built", True):
        raise CannotCompileError
    layers = owner._flatten_layers() if hasattr(owner, "_flatten_layers") else [owner]
    settings = tuple(
        value if isinstance(value, int | float | str) else id(value)
        for layer in layers
        for name, value in vars(layer).items()
        if name[0] != "_" or name in ("_trainable", "_dtype_policy")
    )
    variables = _keras_variables(owner)
    flags = tuple(variable.trainable for variable in variables)
    return _KerasState([v.value for v in variables], _Owner(owner), (settings, flags))


class _Owner(weakref.ref):
    """A weak reference that compares by identity, since Keras's variables compare as arrays."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Owner) and self() is other() is not None


def _check_keras_tensors(leaves: Sequence[Any]) -> None:
    """Keras keeps a mask beside a tensor, where jit does not see it."""
    masking, symbolic = (
        sys.modules.get("keras.src.backend.common.masking"),
        classes("keras", "KerasTensor"),
    )
    for leaf in leaves:
        if isinstance(leaf, symbolic) or (masking and masking.get_keras_mask(leaf) is not None):
            raise CannotCompileError


def _instances(tree: Any, kinds: tuple[type, ...]) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [leaf for leaf in leaves if isinstance(leaf, kinds)]


def _replaced(tree: Any, kinds: tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    def is_one(node: Any) -> bool:
        return isinstance(node, kinds)

    return jax.tree.map(lambda leaf: change(leaf) if is_one(leaf) else leaf, tree, is_leaf=is_one)


def has_models(tree: Any) -> bool:
    return bool(_instances(tree, _nnx_classes() + _keras_classes()))


def _split_nnx(tree: Any) -> Any:
    with sys.modules["flax.nnx"].split_context(_TAG) as context:
        return _replaced(
            tree, _nnx_classes(), lambda node: _NnxState(*context.flatten(node, with_paths=False))
        )


def _merge_nnx(tree: Any, is_inner: bool) -> Any:
    with sys.modules["flax.nnx"].merge_context(_TAG, is_inner) as context:
        return _replaced(tree, (_NnxState,), lambda state: context.unflatten(*state))


def call_with_states(call: Callable[[Any], tuple[Any, Any]], tree: Any) -> Any:
    """`call` gets the tree with states for its models, and returns as `run_with_models` does."""
    nnx_classes, keras_classes = _nnx_classes(), _keras_classes()
    models = _instances(tree, nnx_classes + keras_classes)
    owners = [model for model in models if isinstance(model, keras_classes)]
    has_nnx = len(owners) < len(models)
    if owners:
        _check_keras_tensors(jax.tree.leaves(tree))
    with sys.modules["flax.nnx"].update_context(_TAG) if has_nnx else contextlib.nullcontext():
        tree = _split_nnx(tree) if has_nnx else tree
        tree = _replaced(tree, keras_classes, _keras_state) if owners else tree
        result, (nodes, assignments) = call(tree)
        if nodes is not None:
            _, result = _merge_nnx((nodes, result), is_inner=False)
    for owner, values in zip(owners, assignments, strict=True):
        variables = _keras_variables(owner) if values else []
        for index, value in values.items():
            variables[index].assign(value)
    return result


def run_with_models(
    function: Callable[[Any], Any], tree: Any, returns_all: bool
) -> tuple[Any, Any]:
    """While tracing: the function's result, and the states that it changed or else all of them."""
    states = _instances(tree, (_NnxState, _KerasState))
    keras_states = [state for state in states if isinstance(state, _KerasState)]
    nodes = None
    if len(keras_states) < len(states):
        tree = _merge_nnx(tree, is_inner=True)
        nodes = _instances(tree, _nnx_classes())
        before = _snapshot(nodes)
    if keras_states:
        tree = _replaced(tree, (_KerasState,), lambda state: state.owner())
    # A model that is closed over must not be left with tracers either.
    if classes("keras", "StatelessScope"):
        result, assignments = _run_keras(lambda: function(tree), keras_states, returns_all)
    else:
        result, assignments = function(tree), []
    # A model that is only read may belong to an outer trace, in which NNX refuses any update.
    if nodes and not (returns_all or _instances(result, _nnx_classes())):
        after = _snapshot(nodes)
        if before[0] == after[0] and list(map(id, before[1])) == list(map(id, after[1])):
            nodes = None
    if nodes:
        nodes, result = _split_nnx((nodes, result))
    return result, (nodes, assignments)


def _snapshot(nodes: Any) -> tuple[Any, list[Any]]:
    with sys.modules["flax.nnx"].split_context() as context:
        graph, state = context.split(nodes)
    leaves, tree = jax.tree.flatten(state)
    return (graph, tree), leaves


def _run_keras(
    function: Callable[[], Any], states: Sequence[_KerasState], returns_all: bool
) -> tuple[Any, list[dict[int, Any]]]:
    variables = [_keras_variables(state.owner()) for state in states]
    pairs = [
        p for own, s in zip(variables, states, strict=True) for p in zip(own, s.values, strict=True)
    ]
    scope = sys.modules["keras"].StatelessScope(pairs, collect_losses=True)
    before = dict(scope.state_mapping)
    with scope:
        result = function()
    if scope.losses or len(scope.state_mapping) > len(before):
        raise CannotCompileError
    _check_keras_tensors(jax.tree.leaves(result))
    return result, [
        {
            index: scope.get_current_value(variable)
            for index, variable in enumerate(own)
            if returns_all or scope.get_current_value(variable) is not before[id(variable)]
        }
        for own in variables
    ]
