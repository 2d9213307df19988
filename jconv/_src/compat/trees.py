"""Split a pytree into its arrays, which JAX traces, and the rest, which passes by."""

import contextlib
import pickle
from typing import Any

import jax
import numpy as np
from jax._src.core import valid_jaxtype


@jax.tree_util.register_static
class Rest:
    """A pytree with None for its arrays. It can be part of a key of jit's cache."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self.structure, self.leaves = structure, leaves
        self._key = structure, tuple(map(_key, leaves))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rest) and self._key == other._key

    def around(self, arrays: dict[int, Any]) -> Any:
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return jax.tree.unflatten(self.structure, leaves)


def split(tree: Any) -> tuple[Rest, dict[int, Any]]:
    """The arrays come by their index among the leaves."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
    return Rest(structure, [None if i in arrays else leaf for i, leaf in enumerate(leaves)]), arrays


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.integer | np.bool_):  # Mostly a size, a count or a flag.
        return False
    return isinstance(leaf, jax.Array) or (hasattr(leaf, "shape") and valid_jaxtype(leaf))


def _key(leaf: Any) -> Any:
    """1, 1.0 and True differ. What has no hash may be changed, and so is known by its contents."""
    with contextlib.suppress(TypeError):
        return type(leaf), hash(leaf), leaf
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(leaf)
    return object()
