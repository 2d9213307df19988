"""Errors in the caller's arguments, which carry the name of the function that was called."""

import functools
from collections.abc import Callable
from math import prod
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
MAX_SIZE = 2**40


class BadArgumentError(Exception):
    """A mistake of the caller's. The message gives the values that clash and the remedy."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class BadValueError(BadArgumentError, ValueError):
    pass


class BadShapeError(BadValueError):
    """Shapes that do not fit each other, which a wrong layout could explain."""


class TooLargeError(BadValueError):
    """Where it is raised, the argument that is to blame is not known."""


class BadTypeError(BadArgumentError, TypeError):
    pass


def check_size(shape: tuple[int, ...]) -> None:
    """XLA aborts the process on an array whose size overflows."""
    if prod(size for size in shape if isinstance(size, int) and size) > MAX_SIZE:
        raise TooLargeError(f"an array of shape {shape} would pass the limit of 2**40 values.")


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
