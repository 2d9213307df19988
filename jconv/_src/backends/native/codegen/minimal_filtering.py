"""Winograd's minimal filtering: m outputs of r taps from m + r - 1 products.

    outputs = A.T @ ((G @ taps) * (B @ cells))

The matrices evaluate polynomials at some points, and interpolate their product.
"""

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from jconv._src.backends.native.codegen.ir import Value

# By the number of products; infinity is the last point. Magnitudes near 1 keep rounding errors
# small, and a pair of opposite points shares its sums.
POINTS = {
    1: (),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 0.5, -0.5, 1, -1, 2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Filter(NamedTuple):
    """F(outputs, taps) on one axis. F(1, 1) leaves the axis as it is."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


class Matrices(NamedTuple):
    outputs: np.ndarray  # A
    taps: np.ndarray  # G
    cells: np.ndarray  # B


@cache
def matrices(shape: Filter) -> Matrices:
    points = POINTS[shape.points]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(np.array(points, float), count, True), np.eye(count)[-1]])

    others = [[q for q in points if q != p] for p in (*points, None)]
    scales = [prod(p - q for q in rest) for p, rest in zip(points, others, strict=False)]
    cells = np.zeros((shape.points, shape.points))
    for row, roots in zip(cells, others, strict=True):
        row[: len(roots) + 1] = np.polynomial.polynomial.polyfromroots(roots)
    return Matrices(powers(shape.outputs), powers(shape.taps) / np.c_[[*scales, 1]], cells)


def transform(by_axis: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Multiply each axis of an array of vectors by its matrix."""
    for axis, matrix in enumerate(by_axis):
        values = np.apply_along_axis(partial(_multiply, matrix), axis, values)
    return values


def _multiply(matrix: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Neighbouring columns or rows that differ only in sign share a sum and a difference."""
    matrix, values = matrix.copy(), list(line)
    for j in range(len(values) - 1):
        if parts := _even_and_odd(matrix[:, j], matrix[:, j + 1]):
            matrix[:, j], matrix[:, j + 1] = parts
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
    results: list[Value] = []
    while (i := len(results)) < len(matrix):
        if i + 1 < len(matrix) and (parts := _even_and_odd(matrix[i], matrix[i + 1])):
            even, odd = (_weighted_sum(part, values) for part in parts)
            results += [even + odd, even - odd]
        else:
            results.append(_weighted_sum(matrix[i], values))
    return np.array(results, object)


def _even_and_odd(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    even, odd = (a + b) / 2, (a - b) / 2
    return (even, odd) if even.any() and odd.any() and not (even * odd).any() else None


def _weighted_sum(weights: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = value.apply("fma", weight, total)
    return total
