"""Seeded random layers, and the comparison that the tests share."""

from dataclasses import dataclass

import jax
import numpy as np
import oracle

MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
ALGORITHMS = ("lax", "matmul", "direct", "blocked", "planar", "winograd")


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def signal(*values, dtype=np.float32):
    """One example of one channel."""
    return np.array([[values]], dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal trees and shapes, with errors small beside the largest expected value."""

    def check(actual, expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        scale = float(np.abs(expected).max(initial=1e-30))
        kind = complex if "c" in (actual.dtype.kind, expected.dtype.kind) else float
        np.testing.assert_allclose(actual.astype(kind), expected.astype(kind), 0, tolerance * scale)

    jax.tree.map(check, actual, expected)


def to_layout(array, channels_last):
    return np.moveaxis(array, 1, -1) if channels_last else array


def reorder_weight(w, source, target):
    rank = w.ndim - 2
    axes = {"K": range(2, 2 + rank), source[0]: [0], source[1]: [1]}
    return w.transpose([axis for letter in target for axis in axes[letter]])


@dataclass
class Case:
    """A convolution from x to y, which is also a transposed one from y to x."""

    x: np.ndarray
    w: np.ndarray
    y: np.ndarray
    options: dict
    output_padding: tuple
    channels_last: bool
    weight_layout: str

    @property
    def size(self):
        return self.x.shape[2:]

    @property
    def kernel(self):
        return self.w.shape[2:]


def random_case(seed, *, unit_stride=False, modes=MODES, min_padding=-2):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    mode = modes[0] if seed % 2 else str(rng.choice(modes))
    axes = []
    while len(axes) < rank:
        size, kernel = rng.integers(1, (20, 11, 7)[rank - 1]), rng.integers(1, (8, 5, 4)[rank - 1])
        stride, dilation = (
            1 if unit_stride else rng.choice([1, 1, 2, 2, 3, 4]),
            rng.choice([1, 1, 2, 3]),
        )
        before, after = rng.integers(min_padding, 5, 2)
        slack = size + before + after - dilation * (kernel - 1) - 1
        has_cells = mode == "zeros" or size + min(before, 0) + min(after, 0) > 0
        if slack >= 0 and has_cells and not (unit_stride and (kernel < 2 or before * after <= 0)):
            axes.append(
                (size, kernel, stride, dilation, before, after, slack // stride + 1, slack % stride)
            )
    size, kernel, stride, dilation, before, after, grid, extra = zip(
        *np.array(axes).tolist(), strict=True
    )
    groups = int(rng.choice([1, 1, 2, 3]))
    inputs, outputs = rng.choice([1, 1, 2, 3, 8 if rank == 1 else 2], 2).tolist()
    batch = int(rng.integers(1, 4))
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding_mode": mode}
    return Case(
        x=normal(rng, batch, groups * inputs, *size),
        w=normal(rng, groups * outputs, inputs, *kernel),
        y=normal(rng, batch, groups * outputs, *grid),
        options={**options, "padding": tuple(zip(before, after, strict=True))},
        output_padding=extra,
        channels_last=bool(rng.integers(2)),
        weight_layout=str(rng.choice(["OIK", "OIK", "KIO", "OKI", "IOK", "KOI", "IKO"])),
    )


def integers(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def layer(rng, x, w, stride=1, padding=0, dilation=1, groups=1, last=False, layout="OIK"):
    rank = len(x) - 2
    window = {
        "stride": (stride,) * rank,
        "padding": (padding if isinstance(padding, tuple) else (padding, padding),) * rank,
        "dilation": (dilation,) * rank,
    }
    y = normal(rng, x[0], w[0], *oracle.grid_of(x[2:], w[2:], **window))
    return Case(normal(rng, *x), normal(rng, *w), y, {**window, "groups": groups}, (), last, layout)
