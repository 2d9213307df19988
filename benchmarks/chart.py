"""Draw the README's chart from the file that `python -m benchmarks --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import workloads
from benchmarks.networks import NETWORKS
from benchmarks.report import Result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = {row.name: row for row in workloads.select([], [*NETWORKS, *workloads.layers()])}
    results = [
        Result(rows[name], mode, {(library, layout): ms for library, layout, ms in times})
        for name, mode, times in json.loads(args.times.read_text())
        if name in rows
    ]
    figure, axes = plt.subplots(1, 2, figsize=(10, 9), sharey=True, layout="constrained")
    titles = {
        "lax": "plain jax.lax (the lower of two layouts)",
        "peer": "the fastest peer",
    }
    for axis, (against, title) in zip(axes, titles.items(), strict=True):
        for mode, marker in [("forward", "o"), ("training", "x")]:
            chosen = [result for result in results if result.mode == mode]
            ratios = [min(result.ratios(against)) for result in chosen]
            axis.plot(ratios, [result.row.name for result in chosen], marker, label=mode)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(xscale="log", title=f"Times as fast as {title}", ylim=(len(rows), -1))
        axis.title.set_fontsize(10)
        axis.xaxis.set_major_formatter("{x:g}x")
        axis.tick_params(which="minor", labelbottom=False)
        axis.grid(alpha=0.3)
    axes[1].set_xticks([0.5, 1, 2, 4, 8, 16])
    axes[0].legend()
    figure.savefig(args.picture, dpi=85)


if __name__ == "__main__":
    main()
