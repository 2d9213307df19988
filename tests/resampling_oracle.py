"""Resizing and sampling in float64, one cell at a time. It shares no code with jconv."""

import itertools
import math

import numpy as np


def keys(d, a):
    if d <= 1:
        return (a + 2) * d**3 - (a + 3) * d**2 + 1
    return a * (d**3 - 5 * d**2 + 8 * d - 4) if d < 2 else 0


def weight(mode, d, antialias=False):
    if mode == "cubic":
        return keys(d, -0.5 if antialias else -0.75)
    return np.sinc(d) * np.sinc(d / 3) * (d < 3) if mode == "lanczos" else max(0, 1 - d)


def matrix(size, count, mode, align_corners=False, antialias=False):
    """(count, size)"""
    result = np.zeros((count, size))
    step = (size - 1) / max(count - 1, 1) * (count > 1) if align_corners else size / count
    for j, row in enumerate(result):
        if mode.startswith("nearest"):
            row[(2 * j + (mode != "nearest")) * size // (2 * count)] = 1
        elif mode == "area":
            row[j * size // count : -(-(j + 1) * size // count)] = 1
        elif antialias and size != count:
            distances = abs(np.arange(size) + 0.5 - (j + 0.5) * step) / max(step, 1)
            row[:] = [weight(mode, d, True) for d in distances]
        else:
            place = j * step if align_corners else (j + 0.5) * step - 0.5
            for cell in range(math.floor(place) - 1, math.floor(place) + 3):
                row[min(max(cell, 0), size - 1)] += weight(mode, abs(cell - place))
    return result / result.sum(1, keepdims=True)


def along_axes(x, matrices, first=2):
    for axis, rows in enumerate(matrices, first):
        x = np.moveaxis(np.tensordot(rows, x, (1, axis)), 0, axis)
    return x


def _reflected(place, size, align_corners):
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    while high > low and not low <= place <= high:
        place = 2 * low - place if place < low else 2 * high - place
    return place


def _taps(point, size, mode, padding_mode, align_corners):
    def inside(place):
        place = _reflected(place, size, align_corners) if padding_mode == "reflection" else place
        return place if padding_mode == "zeros" else min(max(place, 0), size - 1)

    place = (point + 1) * (size - 1) / 2 if align_corners else ((point + 1) * size - 1) / 2
    place = place if mode == "cubic" else inside(place)
    cells = range(math.floor(place) - 1, math.floor(place) + 3)
    taps = [(round(inside(cell)), weight(mode, abs(cell - place))) for cell in cells]
    taps = [(round(place), 1)] if mode == "nearest" else taps
    return [(cell, share) for cell, share in taps if 0 <= cell < size]


def sampling_matrices(size, grid, *options):
    """(N, points, cells)"""
    points = grid.reshape(len(grid), -1, len(size)).astype(float)
    result = np.zeros((*points.shape[:2], *size))
    for index in np.ndindex(points.shape[:2]):
        axes = [_taps(p, n, *options) for p, n in zip(points[index][::-1], size, strict=True)]
        for taps in itertools.product(*axes):
            result[*index, *(cell for cell, _ in taps)] += math.prod(share for _, share in taps)
    return result.reshape(*points.shape[:2], -1)


def grid_sample(x, grid, *options):
    flat = x.reshape(*x.shape[:2], -1) @ sampling_matrices(x.shape[2:], grid, *options).mT
    return flat.reshape(*x.shape[:2], *grid.shape[1:-1])
