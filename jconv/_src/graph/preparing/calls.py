"""Call a jitted function, with packed weights if its arguments have been seen before."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import jax
from jax import Array

from jconv._src import options
from jconv._src.arguments.entry import is_worth_packing
from jconv._src.compat import ARRAY, traces
from jconv._src.compat.private import COMPILER
from jconv._src.graph.preparing.shelf import Shelf
from jconv._src.graph.preparing.split import Split, split, weights_of

# New weights are packed at first sight, until so many in a row have served only one call.
TRUSTED_WEIGHTS = 2


@jax.tree_util.register_static
class _Signature:
    """All calls for which jit has one trace."""

    def __init__(self) -> None:
        self.weights: list[int] | None = None  # The places of those that still await a split.
        self.split: Split | None = None
        self._shelves: dict[tuple[int, ...], Shelf] = {}
        self._trust = TRUSTED_WEIGHTS

    def learn(self, trace: Callable[[], Any], leaves: Sequence[Any]) -> None:
        if self.weights is None:
            self.weights = weights_of(trace().jaxpr)
        if (weights := self.weights) and type(leaves[weights[0]]) is ARRAY:
            self.split = split(trace(), [n for n in weights if type(leaves[n]) is ARRAY])
            self.weights = []

    def packed(self, split: Split, leaves: Sequence[Any]) -> Sequence[Array]:
        """Empty if the call is to pack for itself."""
        sources = [leaves[place] for place in split.sources]
        if {*map(type, sources)} != {ARRAY}:
            return ()
        shelves, key = self._shelves, tuple(map(id, sources))
        if any(map(ARRAY.is_deleted, sources)):
            shelves.pop(key, None)
            return ()
        shelf = shelves.get(key)
        if shelf and shelf.is_current(sources):
            self._trust = TRUSTED_WEIGHTS
            if not shelf.is_settled:
                shelf.fill(sources, split.pack)
            return shelf.packed
        was_written = shelf is not None
        shelf = Shelf(sources, lambda _: shelves.pop(key, None))
        if self._trust > 0:
            self._trust -= 1
            shelf.fill(sources, split.pack)
        shelf.is_settled |= was_written  # Memory that is written again and again is left alone.
        shelves[key] = shelf
        return shelf.packed


_settings = jax.jit(lambda: _Signature())  # One for each state of JAX's configuration.


class PreparingJit:
    """For a jitted function whose first `statics` arguments are static, and that has no options."""

    def __init__(self, jitted: Any, statics: int = 0) -> None:
        self._jitted, self._statics = jitted, statics
        self.has_weights = False  # In any call so far.
        self._last: tuple[Any, _Signature] | None = None

    @cached_property
    def _signature_of(self) -> Any:
        """jit's own cache decides which calls are alike, and is cleared with the others."""
        return jax.jit(lambda *_, **__: _Signature(), static_argnums=range(self._statics))

    def _signature(self, args: Any, kwargs: Any, leaves: list[Any], tree: Any) -> _Signature:
        """For hundreds of arrays, jit's lookup takes far longer than comparing their types."""
        if {*map(type, leaves)} != {ARRAY}:
            return self._signature_of(*args, **kwargs)
        key = _settings(), args[: self._statics], tree, list(map(attrgetter("aval"), leaves))
        if (last := self._last) is None or last[0] != key:
            last = self._last = key, self._signature_of(*args, **kwargs)
        return last[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree_util.tree_flatten((args[self._statics :], kwargs))
        if (self.has_weights or any(map(is_worth_packing, leaves))) and _runs_now_on_a_cpu():
            signature = self._signature(args, kwargs, leaves, tree)
            signature.learn(lambda: self._jitted.trace(*args, **kwargs), leaves)
            self.has_weights |= bool(signature.weights or signature.split)
            if (split := signature.split) and (packed := signature.packed(split, leaves)):
                others = map(leaves.__getitem__, split.others)
                return split.results.unflatten(split.run(*packed, *others))
        return self._jitted(*args, **kwargs)


def _runs_now_on_a_cpu() -> bool:
    config: Any = jax.config
    is_debugged = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return (
        traces.is_top_level()
        and options.current.value.native
        and not (is_debugged or COMPILER.missing)
        and jax.default_backend() == "cpu"
    )
