"""Where a smaller array varies among the cells of a larger one, whatever their shapes.

A span is a range of strides. In an array of shape (2, 5, 16), a value for each channel has the
span (1, 16), and one for each example (80, 160).
"""

from collections.abc import Iterable
from itertools import chain, pairwise
from math import prod

from jconv._src.core.geometry import Ints

Spans = tuple[tuple[int, int], ...]  # In rising order.


def _joined(spans: Iterable[tuple[int, int]]) -> Spans:
    joined: list[tuple[int, int]] = []
    for low, high in spans:
        if low < high:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == low else low, high))
    return tuple(joined)


def spans_of(sizes: Ints, shape: Ints) -> Spans:
    """For an array with these sizes, each of which is the shape's or 1."""
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    return _joined((prod(shape[axis + 1 :]), prod(shape[axis:])) for axis in reversed(axes))


def common_strides(size: int, arrays: Iterable[Spans]) -> list[int] | None:
    """From the size down to 1: those of the one shape that suits all arrays, if there is one."""
    strides = sorted({1, size, *chain.from_iterable(chain(*arrays))}, reverse=True)
    return None if any(a % b for a, b in pairwise(strides)) else strides


def axes_of(spans: Spans, strides: list[int]) -> Ints:
    return tuple(
        a for a, n in enumerate(strides[1:]) if any(low <= n < high for low, high in spans)
    )


def composed(middle: Spans, inner: Spans) -> Spans | None:
    """The spans of an array that has the `inner` ones in an array that has the `middle` ones."""
    spans, start = [], 1
    for low, high in middle:
        end = start * high // low
        for first, last in inner:
            first, last = (min(max(stride, start), end) for stride in (first, last))
            if first % start or last % first or end % last:
                return None
            spans.append((low * first // start, low * last // start))
        start = end
    return _joined(spans)
