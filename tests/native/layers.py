"""Seeded layers for the sweeps. JCONV_SWEEP=first:end chooses other seeds."""

import os
from dataclasses import replace

from cases import Case, normal

from jconv._src.core.geometry import round_up

SEEDS = range(*map(int, os.environ.get("JCONV_SWEEP", "0:90").split(":")))


def random_axis(rng, rank):
    while True:
        size, kernel = rng.integers(1, (90, 22, 9)[rank - 1]), rng.integers(1, (12, 6, 4)[rank - 1])
        stride, dilation = rng.choice([1, 1, 1, 1, 2, 2, 3, 5]), rng.choice([1, 1, 1, 1, 2, 7])
        before, after = rng.integers(-2, 6, 2) if rng.random() < 0.5 else [kernel // 2] * 2
        if rng.random() < 0.15:
            kernel, before, after = 1, 0, 0
        slack = size + before + after - dilation * (kernel - 1) - 1
        if slack >= 0:
            return [
                int(n) for n in (size, slack // stride + 1, kernel, stride, dilation, before, after)
            ]


def random_layer(rng):
    rank = int(rng.integers(1, 4))
    axes = [random_axis(rng, rank) for _ in range(rank)]
    size, grid, kernel, stride, dilation, *padding = zip(*axes, strict=True)
    groups, (inputs, outputs) = 1, rng.choice([1, 2, 3, 5, 8, 16, 20, 33, 70], 2)
    if (kind := rng.random()) < 0.25:
        groups, inputs, outputs = rng.choice([1, 3, 16, 21, 40]), 1, 1
    elif kind < 0.5:
        groups, (inputs, outputs) = rng.choice([2, 3, 5]), rng.choice([1, 2, 4, 7, 18], 2)
    batch, groups = rng.integers(1, 4), int(groups)
    padding = tuple(zip(*padding, strict=True))
    return Case(
        x=normal(rng, batch, groups * inputs, *size),
        w=normal(rng, groups * outputs, inputs, *kernel),
        y=normal(rng, batch, groups * outputs, *grid),
        options={"stride": stride, "dilation": dilation, "padding": padding, "groups": groups},
        output_padding=(),
        channels_last=bool(rng.integers(2)),
        weight_layout=str(rng.choice(["OIK", "KIO", "OKI", "IOK", "KOI", "IKO"])),
    )


def with_random_tile(rng, recipe):
    """Small layers would be one task each, so cut them as large ones are."""
    schedule = recipe.schedule
    sizes = zip(schedule.tile, schedule.form.units, strict=True)
    tile = tuple(
        min(n, round_up(-(-n // int(rng.choice([1, 1, 2, 3]))), unit)) for n, unit in sizes
    )
    return replace(recipe, schedule=schedule.with_tile(tile))
