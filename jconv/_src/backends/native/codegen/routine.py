"""A routine is a dataclass that becomes a native function.

Its `Static` fields shape the code. The others are words that the code reads when it runs, so one
compiled routine serves every size of a layer. While `emit` writes the code, each such field holds
a stand-in: a `Value` for an int, a `Table` for an array, and a function for another routine.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import numpy as np

from jconv._src.backends.native.codegen.ir import Function, Operand, Pointer, Value

FIND = "jconv_find"  # The runtime's function from a routine's key to its address.
# The order of a call's buffers. The first is its formula's numbers, one in each word. Any further
# results follow the operands.
NUMBERS, RESULT, SCRATCH, FIRST, SECOND, EXTRAS = range(6)

T = TypeVar("T")
Static = Annotated[T, "shapes the code"]
Array2D = Any  # A NumPy array of integers, whose stand-in is a Table.
Child = Any  # A Routine, whose stand-in calls it.


class Table(NamedTuple):
    """Rows of words."""

    start: Pointer
    length: Operand
    width: int

    def row(self, index: Operand) -> list[Value]:
        return [self.start[index * self.width + column] for column in range(self.width)]

    def set_row(self, index: Operand, *values: Operand) -> None:
        for column, value in enumerate(values):
            self.start[index * self.width + column] = value

    def part(self, first: Operand, length: Operand) -> "Table":
        return Table(self.start + first * self.width, length, self.width)

    def rows(self) -> Iterator[list[Value]]:
        for index in self.start.f.loop(0, self.length):
            yield self.row(index)


class Body(Function):
    """A routine's function. Its first arguments are its words, the buffers, and `private`."""

    @property
    def private(self) -> Pointer:
        """This worker's scratch."""
        return self.pointer(self.arguments[2])

    def buffer(self, index: Operand, dtype: str = "int8") -> Pointer:
        return self.pointer(self.arguments[1]).follow(index, dtype)


@dataclass(frozen=True)
class Routine:
    """Subclasses define `emit(self, f, ...)`, with arguments annotated as one of:

    `Value`, `Pointer`, `Annotated[Table, width]`, a fixed tuple, or a NamedTuple of those.
    """


def _map_words(node: Any, change: Callable[[Any], Any], top: bool = True) -> Any:
    """Replace each int, array and routine in the fields that are not static."""
    if is_dataclass(node) and (top or not isinstance(node, Routine)):
        names = [item.name for item in fields(node) if get_origin(item.type) is not Annotated]
        parts = {name: _map_words(getattr(node, name), change, False) for name in names}
        return replace(node, **parts)  # type: ignore[type-var]
    if isinstance(node, tuple):
        items = [_map_words(item, change, False) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else tuple(items)
    return None if node is None else change(node)


def encode(routine: Routine, key_of: Callable[[Routine], int]) -> list[int]:
    """The routine's words: its key, its fields, then its tables and the routines that it calls.

    `key_of` gets its template, in which only what shapes the code is left.
    """
    words: list[Any] = [0]

    def take(leaf: Any) -> str | int:
        words.append(leaf)
        if isinstance(leaf, np.ndarray):
            words.append(len(leaf))
            return leaf.shape[1]
        return "routine" if isinstance(leaf, Routine) else "word"

    words[0] = key_of(_map_words(routine, take))
    for index, leaf in enumerate(list(words)):
        if isinstance(leaf, Routine | np.ndarray):
            words[index] = len(words)
            words += encode(leaf, key_of) if isinstance(leaf, Routine) else leaf.ravel().tolist()
    return words


def write(template: Any, name: str) -> str:
    """The IR of a template."""
    kinds = [p.annotation for p in inspect.signature(template.emit).parameters.values()][1:]
    f = Body(name, 3)
    words = f.pointer(f.arguments[0], "int64")
    indices = itertools.count(1)

    def stand_in(kind: str | int) -> Any:
        word = words[next(indices)]
        if kind == "word":
            return word
        if isinstance(kind, int):
            return Table(words + word, words[next(indices)], kind)
        address = f.invoke(FIND, words[word])
        return lambda *values: f.invoke(address, words + word, *f.arguments[1:3], *_flat(values))

    _map_words(template, stand_in).emit(f, *[_argument(f, kind) for kind in kinds])
    return str(f)


def _flat(value: Any) -> list[Operand]:
    if isinstance(value, Table):
        return [value.start, value.length]
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _flat(item)]
    return [value]


def _argument(f: Body, kind: Any) -> Any:
    if kind is Value:
        return f.add_argument()
    if kind is Pointer:
        return f.pointer(f.add_argument())
    if get_origin(kind) is tuple:
        return tuple(_argument(f, item) for item in get_args(kind))
    if get_origin(kind) is None:
        return kind(*[_argument(f, item) for item in kind.__annotations__.values()])
    _, width = get_args(kind)
    return Table(f.pointer(f.add_argument(), "int64"), f.add_argument(), width)
