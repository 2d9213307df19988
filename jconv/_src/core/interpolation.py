"""Interpolation kernels, and the taps that they give at some coordinates.

These work on NumPy's arrays and on JAX's.
"""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Kernel(NamedTuple):
    radius: int
    at: Callable[[Any], Any]  # A distance below the radius.


class Rows(NamedTuple):
    """For each result: the cells that it reads, and their weights."""

    cells: Any
    weights: Any


def _lanczos(distance: Any) -> Any:
    xp = np if isinstance(distance, np.ndarray) else jnp
    return xp.sinc(distance) * xp.sinc(distance / 3) * ((distance % 1 != 0) | (distance == 0))


def cubic(a: float) -> Kernel:
    """Keys's, whose slope at a distance of 1 is `a`."""

    def at(d: Any) -> Any:
        near, far = (d - 1) * (((a + 2) * d - 1) * d - 1), a * (d - 1) * (d - 2) ** 2
        return near * (d <= 1) + far * (d > 1)

    return Kernel(2, at)


LINEAR, LANCZOS = Kernel(1, lambda distance: 1 - distance), Kernel(3, _lanczos)


def taps_per_result(kernel: Kernel, widening: float = 1) -> int:
    return 2 * ceil(kernel.radius * widening)


def nearest(xp: Any, size: Any, cells: Any) -> Rows:
    """`cells` are whole numbers."""
    cells = xp.clip(cells, 0, xp.asarray(size - 1)).astype(int)[:, None]
    return Rows(xp.minimum(cells, xp.asarray(size - 1)), xp.ones(cells.shape))


def around(
    xp: Any, size: Any, places: Any, kernel: Kernel, widening: float = 1, repeats_edges: bool = True
) -> Rows:
    """Cell i lies at i. Unless the edges repeat, the cells that exist share all the weight."""
    reach, below, last = (
        taps_per_result(kernel, widening) // 2,
        xp.floor(places),
        xp.asarray(size - 1),
    )
    steps = xp.arange(1 - reach, reach + 1)[None]
    distances = abs(steps - (places - below)[:, None]) / widening
    cells = below.astype(int)[:, None] + steps
    is_read = (distances < kernel.radius) & (repeats_edges | (cells >= 0) & (cells <= last))
    weights = xp.where(is_read, kernel.at(distances), 0)
    if widening > 1 or not repeats_edges:
        totals = weights.sum(1, keepdims=True)
        weights = weights / xp.where(totals == 0, 1, totals)
    return Rows(xp.clip(cells, 0, last), weights)
