"""The keywords of `jax.jit`, for a function that gets one more argument in front."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax

from jconv._src.errors import BadTypeError

_KNOWN = set(inspect.signature(jax.jit).parameters) - {"fun"}


class JitOptions:
    """Static arguments are taken out of a call, and travel in that first argument."""

    def __init__(self, function: Any, options: Mapping[str, Any]) -> None:
        for name in set(options) - _KNOWN:
            raise BadTypeError(f"{name} is not a keyword of jax.jit.")
        self._rest, self._names = dict(options), _positional_names(function)
        self._static, self._donated = self._arguments("static"), self._arguments("donate")
        self.has_statics, self.donates = bool(self._static), bool(self._donated)
        self.are_only_statics = not (self._rest or self.donates)
        self.places_arrays = "in_shardings" in options or "out_shardings" in options

    def _arguments(self, prefix: str) -> set[int | str]:
        """By position and by name, as either implies the other."""
        numbers, names = (self._rest.pop(prefix + kind, None) for kind in ("_argnums", "_argnames"))
        given: set[Any] = set()
        for value in (numbers, names):
            given |= {value} if isinstance(value, int | str) else set(value or ())
        pairs = [pair for pair in enumerate(self._names) if not given.isdisjoint(pair)]
        return given.union(*pairs)

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[int | str, Any]]:
        """The other arguments by position and by name, and the static ones."""
        if not self._static:
            return args, kwargs, {}
        places = _among(self._static, len(args))
        statics = {key: arg for key, arg in (*enumerate(args), *kwargs.items()) if key in places}
        dynamic = tuple(arg for position, arg in enumerate(args) if position not in statics)
        return dynamic, {name: arg for name, arg in kwargs.items() if name not in statics}, statics

    def join(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], statics: dict[int | str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        joined, named = list(args), dict(kwargs)
        for key, value in statics.items():
            if isinstance(key, int):
                joined.insert(key, value)
            else:
                named[key] = value
        return joined, named

    def for_call(self, count: int) -> dict[str, Any]:
        """For `count` positional arguments. The function returns its result and one more."""
        options, donated = dict(self._rest), _among(self._donated, count)
        dynamic = [n for n in range(count) if n not in _among(self._static, count)]
        if donated:
            options["donate_argnums"] = [i for i, n in enumerate(dynamic, 1) if n in donated]
            options["donate_argnames"] = [name for name in donated if isinstance(name, str)]
        if "in_shardings" in options:
            given = options["in_shardings"]
            each = given if isinstance(given, tuple | list) else [given] * len(dynamic)
            options["in_shardings"] = None, *each
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None
        return options


def _among(arguments: set[int | str], count: int) -> set[int | str]:
    return {key + count if isinstance(key, int) and key < 0 else key for key in arguments}


def _positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have none.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
