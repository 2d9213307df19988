"""Seeded random poolings, with what the oracle makes of them."""

from typing import NamedTuple

import numpy as np
import oracle
from cases import normal


class PoolCase(NamedTuple):
    op: str
    options: dict
    x: np.ndarray
    dy: np.ndarray
    y: np.ndarray
    dx: np.ndarray


def random_pooling(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed // 3 % 3
    op = ("max_pool", "avg_pool", "adaptive_avg_pool")[seed % 3]
    size = rng.integers(5, (60, 16, 9)[rank - 1], rank).tolist()
    x = normal(rng, rng.integers(1, 4), rng.choice([1, 3, 16, 21, 48, 80]), *size)
    if op == "adaptive_avg_pool":
        options, kind = {"output_size": rng.integers(1, 9, rank).tolist()}, "mean"
        axes = list(map(oracle.adaptive_cells, size, options["output_size"]))
    else:
        kernel, stride = rng.integers(1, 4, (2, rank)).tolist()
        padding = [tuple(rng.integers(0, k, 2).tolist()) for k in kernel]
        options = {"kernel_size": kernel, "stride": stride, "padding": padding}
        options["ceil_mode"], dilation = bool(rng.integers(2)), [1] * rank
        if op == "max_pool":
            kind, options["dilation"] = "max", (dilation := rng.integers(1, 3, rank).tolist())
            x = np.where(x > 2, np.nan, np.where(x < -1, -np.inf, x.round()))
        else:
            options["count_include_pad"] = bool(rng.integers(2))
            kind = "mean with padding" if options["count_include_pad"] else "mean"
        window = size, kernel, stride, padding, dilation, [options["ceil_mode"]] * rank
        axes = list(map(oracle.sliding_cells, *window))
    dy = normal(rng, *x.shape[:2], *map(len, axes))
    return PoolCase(op, options, x, dy, *oracle.pool(x, dy, axes, kind))


def assert_matches(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, float), expected, 1e-5, 1e-5, strict=True)
