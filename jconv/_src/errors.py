"""Errors in the caller's arguments, which carry the name of the function that was called."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class BadArgumentError(Exception):
    """A mistake of the caller's. The message gives the values that clash and the remedy."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class BadValueError(BadArgumentError, ValueError):
    pass


class BadShapeError(BadValueError):
    """Shapes that do not fit each other, which a wrong layout could explain."""


class BadTypeError(BadArgumentError, TypeError):
    pass


def names_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Put the function's name in front of argument errors. The outermost function wins."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except BadArgumentError as error:
            error.args = (f"{call.__module__}.{call.__name__}: {error.reason}",)
            raise

    return call
