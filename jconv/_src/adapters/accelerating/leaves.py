"""Arguments and results that are not arrays: when two are the same, and how one is made anew."""

import enum
import hashlib
import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jconv._src import compat
from jconv._src.adapters.accelerating import frameworks
from jconv._src.adapters.accelerating.frameworks import CannotCompileError

_VALUES = (str, bytes, int, float, complex, range, np.generic, np.dtype, enum.Enum)
_CODE = (type, types.FunctionType, types.ModuleType)
_CONTAINERS = {type(None), bool, int, float, str, bytes, tuple, list, dict, set, np.ndarray}


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.integer | np.bool_):  # Mostly a size, a count or a flag.
        return False
    return isinstance(leaf, jax.Array) or (hasattr(leaf, "shape") and compat.is_jax_type(leaf))


def is_constant(value: Any) -> bool:
    """Whether it is code, or else cannot change."""
    kind = type(value)
    return (
        isinstance(value, (*_VALUES, *_CODE))
        or kind is object
        or (kind.__module__.partition(".")[0] in ("jax", "jaxlib") and not _binds_arguments(value))
        or frameworks.is_frozen_model(value)
        or (callable(value) and hasattr(value, "__wrapped__") and not _binds_arguments(value))
    )


def _binds_arguments(value: Any) -> bool:
    """Such a callable holds objects of the caller's, which may change."""
    return isinstance(value, types.MethodType | jax.tree_util.Partial)


@jax.tree_util.register_static
class Static:
    """A value in the key of jit's cache, which is equal to those with an equal `key`."""

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key = value, key

    @classmethod
    def by_identity(cls, value: Any) -> "Static":
        return cls(value, id(value))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


HOLE = Static(None, None)  # Stands in the place of a leaf that is not an array.


def key_of(leaf: Any) -> Any:
    """1, 1.0 and True differ, and so do 0.0 and -0.0. What can change is known by its contents."""
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)
    if is_constant(leaf):
        try:
            return type(leaf), hash(leaf), leaf
        except TypeError:
            return Static.by_identity(leaf)
    pickled, held = _pickled(leaf)
    if any(map(compat.is_traced, held)) or any(map(_hides_its_state, held)):
        raise CannotCompileError
    contents = hashlib.sha256(pickled).digest(), tuple(map(Static.by_identity, held))
    return (contents, Static.by_identity(leaf)) if type(leaf).__eq__ is object.__eq__ else contents


def holds_tracers(leaf: Any) -> bool:
    return any(map(compat.is_traced, _pickled(leaf)[1]))


def _hides_its_state(value: Any) -> bool:
    return isinstance(value, types.GeneratorType) or frameworks.is_stateful(value)


def _pickled(value: Any, shared: Sequence[Any] = ()) -> tuple[bytes, list[Any]]:
    """All that it refers to, but for the objects in the list, which no copy may stand for."""
    held, stream, shared_ids = [], io.BytesIO(), set(map(id, shared))

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if id(item) not in shared_ids and _can_be_copied(item):
                return None
            held.append(item)
            return len(held) - 1

    Pickler(stream, protocol=5).dump(value)
    return stream.getvalue(), held


def _can_be_copied(item: Any) -> bool:
    if type(item) in _CONTAINERS or isinstance(item, (*_VALUES, pickle.PickleBuffer)):
        return True
    if isinstance(item, jax.Array) or is_constant(item) or frameworks.is_stateful(item):
        return False
    try:
        item.__reduce_ex__(5)
    except (TypeError, RuntimeError, pickle.PicklingError):  # Such as a lock or a file.
        return False
    return True


@jax.tree_util.register_pytree_node_class
class Packed:
    """A result that is made again after each call: `make(arguments, arrays, *details)`."""

    def __init__(self, make: Any, details: tuple[Any, ...], arrays: Any = ()) -> None:
        self.make, self.details, self.arrays = make, details, arrays

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.arrays, (self.make, self.details)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Packed":
        return cls(static[0], static[1], arrays)

    @classmethod
    def argument(cls, position: int) -> "Packed":
        return cls(_argument, (position,))

    @classmethod
    def of(cls, leaf: Any, objects: Mapping[int, Any]) -> "Packed":
        """`objects` are the arguments that can change, by position. They come back themselves."""
        if is_constant(leaf):
            return cls(_constant, (Static(leaf, key_of(leaf)),))
        pickled, held = _pickled(leaf, list(objects.values()))
        positions = {id(value): position for position, value in objects.items()}
        parts = [
            cls.argument(positions[id(item)])
            if id(item) in positions
            else item
            if isinstance(item, jax.Array)
            else cls(_constant, (Static.by_identity(item),))
            for item in held
        ]
        return cls(_unpickled, (pickled,), parts)


def set_packed_aside(tree: Any) -> tuple[Any, Any]:
    """The tree with holes for what is packed, and what `unpacked` needs; or None if nothing is."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Packed))
    packed = {position: node for position, node in enumerate(nodes) if isinstance(node, Packed)}
    holed = [HOLE if position in packed else node for position, node in enumerate(nodes)]
    aside = Static(structure, structure), packed
    return jax.tree.unflatten(structure, holed), aside if packed else None


def unpacked(tree: Any, aside: Any, arguments: Sequence[Any]) -> Any:
    def make(part: Any) -> Any:
        if not isinstance(part, Packed):
            return part
        return part.make(arguments, list(map(make, part.arrays)), *part.details)

    (structure, packed), leaves = aside, jax.tree.leaves(tree)
    for position in sorted(packed):
        leaves.insert(position, make(packed[position]))
    return jax.tree.unflatten(structure.value, leaves)


def _argument(arguments: Sequence[Any], _: Any, position: int) -> Any:
    return arguments[position]


def _constant(_: Any, __: Any, static: Static) -> Any:
    return static.value


def _unpickled(_: Any, parts: Sequence[Any], pickled: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return parts[index]

    return Unpickler(io.BytesIO(pickled)).load()
