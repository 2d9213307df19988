"""Check the arguments that describe a window, and turn them into a Geometry."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jconv._src.compat import is_symbolic, surely
from jconv._src.core.geometry import (
    PADDING_NAMES,
    Geometry,
    Ints,
    Modes,
    Pairs,
    covered_size,
    named_cropping,
    named_padding,
    window_count,
)
from jconv._src.errors import MAX_SIZE, BadShapeError, BadTypeError, BadValueError

Int = int | np.integer
PerAxis = Int | Sequence[Int] | np.ndarray | Array
Mode = str | Sequence[str]
Padding = str | PerAxis | Sequence[Sequence[Int]]
# Makes the Geometry of an op from the spatial size of its input and that of its kernel.
Placement = Callable[[Ints, Ints], Geometry]

_MODES = {
    "zeros": "zeros",
    "constant": "zeros",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "replicate",
    "edge": "replicate",
    "circular": "circular",
    "wrap": "circular",
}


def is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def read_name(name: str, value: Any, choices: Sequence[str]) -> str:
    """One of `choices`, given in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    error = BadValueError if isinstance(value, str) else BadTypeError
    raise error(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")


def read_modes(value: Any, name: str = "padding_mode") -> Modes:
    """One for all axes, or one for each."""
    names = value if isinstance(value, tuple) and value else (value,)
    return tuple(_MODES[read_name(name, mode, list(_MODES))] for mode in names)


def read_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def read_groups(groups: Any) -> int:
    if not is_int(groups):
        raise BadTypeError(f"groups must be an integer, not {groups!r}.")
    if groups < 1:
        raise BadValueError(f"groups must be at least 1, not {groups}.")
    return groups


def one_per_axis(name: str, value: Any, rank: int, remedy: str) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        axes = "is 1 spatial axis" if rank == 1 else f"are {rank} spatial axes"
        raise BadValueError(f"{name}={value} has {len(values)} entries, but there {axes}. {remedy}")
    return values if len(values) == rank else values * rank


def any_below(sizes: Iterable[Any], least: Any) -> bool:
    """A symbolic size gets the benefit of the doubt."""
    return any(surely(partial(operator.lt, size, least)) for size in sizes)


def _check_magnitudes(name: str, value: Any, entries: Iterable[Any]) -> None:
    if any(is_int(entry) and abs(entry) > MAX_SIZE for entry in entries):
        raise BadValueError(f"{name}={value} passes the limit of 2**40.")


def per_axis(name: str, value: Any, rank: int, minimum: int = 1) -> Ints:
    values = one_per_axis(name, value, rank, "Give one integer, or one per axis.")
    if not all(is_int(n) or is_symbolic(n) for n in values):
        raise BadTypeError(f"{name} must be an integer or one integer per axis, not {value!r}.")
    if any_below(values, minimum):
        raise BadValueError(f"{name}={value} is too small: each entry must be at least {minimum}.")
    _check_magnitudes(name, value, values)
    return values


def read_padding(padding: Any, rank: int) -> str | Pairs:
    if isinstance(padding, str):
        return read_name("padding", padding, PADDING_NAMES)
    remedy = "Give one integer or one (before, after) pair per axis, such as [(1, 2)] in 1-D."
    entries = one_per_axis("padding", padding, rank, remedy)
    pairs = tuple(entry if isinstance(entry, tuple) else (entry, entry) for entry in entries)
    if not all(is_int(amount) or is_symbolic(amount) for pair in pairs for amount in pair):
        raise BadTypeError(f"padding must be a name or hold integers, not {padding!r}. {remedy}")
    if any(len(pair) != 2 for pair in pairs):
        raise BadValueError(f"padding={padding} has an entry that is not a pair. {remedy}")
    _check_magnitudes("padding", padding, sum(pairs, ()))
    return pairs


def read_window(kernel: Ints, stride: Any, dilation: Any, channels_last: Any) -> Geometry:
    """A window that has no image yet."""
    rank = len(kernel)
    return Geometry(
        size=(),
        grid=(),
        kernel=kernel,
        stride=per_axis("stride", stride, rank),
        dilation=per_axis("dilation", dilation, rank),
        padding=(),
        channels_last=read_flag("channels_last", channels_last),
    )


def sliding(stride: Any, padding: Any, dilation: Any, channels_last: Any) -> Placement:
    """Places the windows of a convolution, or of unfold."""
    return lambda size, kernel: _slide(
        read_window(kernel, stride, dilation, channels_last), size, padding
    )


def stamping(
    stride: Any,
    padding: Any,
    dilation: Any,
    channels_last: Any,
    output_padding: Any = 0,
    output_size: Any = None,
) -> Placement:
    """Places the windows of a transposed convolution."""
    return lambda grid, kernel: _stamp(
        read_window(kernel, stride, dilation, channels_last),
        grid,
        padding,
        output_padding,
        output_size,
    )


def with_image(g: Geometry, size: Ints, padding: Any) -> Geometry:
    pairs = read_padding(padding, len(size))
    if isinstance(pairs, str):
        pairs = tuple(map(named_padding, [pairs] * len(size), size, g.window, g.stride))
    return replace(g, size=size, padding=pairs)


def _slide(g: Geometry, size: Ints, padding: Any) -> Geometry:
    g = with_image(g, size, padding)
    if any_below(map(operator.sub, g.padded_size, g.window), 0):
        raise BadShapeError(
            f"the kernel {g.kernel} with dilation {g.dilation} spans {g.window}, which is longer "
            f"than the padded input {g.padded_size} (size {size}, padding {g.padding}). Add "
            "padding, or use a smaller kernel or dilation."
        )
    return replace(g, grid=tuple(map(window_count, g.padded_size, g.window, g.stride)))


def _stamp(
    g: Geometry, grid: Ints, padding: Any, output_padding: Any, output_size: Any
) -> Geometry:
    rank = len(grid)
    if any_below(grid, 1):
        raise BadValueError(f"the input has size {grid}; each spatial axis needs at least 1 cell.")
    pairs = read_padding(padding, rank)
    extra = per_axis("output_padding", output_padding, rank, minimum=0)
    if isinstance(pairs, str):
        if pairs != "valid" and (any(extra) or output_size is not None):
            raise BadValueError(
                f"padding={padding!r} fixes the output size, so it takes neither output_padding "
                "nor output_size. Drop them, or pad by numbers."
            )
        pairs = tuple(map(named_cropping, [pairs] * rank, g.window, g.stride))
    full = map(covered_size, grid, g.window, g.stride)
    smallest = tuple(n - sum(pair) for n, pair in zip(full, pairs, strict=True))
    limits = tuple(map(max, g.stride, g.dilation))
    if np.any(np.greater_equal(extra, limits)):
        raise BadValueError(
            f"output_padding={extra} must be below max(stride, dilation) = {limits}. For a longer "
            "output, make the end padding negative."
        )
    size = tuple(map(operator.add, smallest, extra))
    if output_size is not None:
        if any(extra):
            raise BadValueError(f"output_size replaces output_padding={extra}; give only one.")
        size = per_axis("output_size", output_size, rank)
        largest = tuple(n + limit - 1 for n, limit in zip(smallest, limits, strict=True))
        if any_below(map(operator.sub, (*size, *largest), (*smallest, *size)), 0):
            raise BadValueError(
                f"output_size={size} is out of reach: input size {grid} gives from "
                f"{smallest} to {largest}. "
                "Change the padding for other sizes."
            )
    if any_below(size, 1):
        raise BadValueError(
            f"the output size would be {size}, below 1: padding {pairs} crops all that input size "
            f"{grid} gives with kernel {g.kernel} and stride {g.stride}. Use less padding."
        )
    return replace(g, size=size, grid=grid, padding=pairs)
