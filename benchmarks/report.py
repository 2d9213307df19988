"""Turn timings into a Markdown table, and ratios."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

PEERS = ("torch", "onnxruntime", "openvino")
SUMMARIES = {
    "whole models": ("models",),
    "transposed and grouped": ("transposed", "grouped"),
    "dense": ("dense",),
    "all float convolutions": ("transposed", "grouped", "dense"),
    "patches and streaming": ("patches", "streaming"),
    "pooling": ("pooling",),
    "resampling": ("resampling",),
    "SciPy's filters": ("scipy",),
    "int8": ("int8",),
}


@dataclass(frozen=True)
class Result:
    """Milliseconds by (library, layout). A ratio is the other's time over jconv's."""

    row: Any  # With a name and a group.
    mode: str
    times: dict[tuple[str, str], float]
    flops: int = 0  # Of a direct sum.
    bytes: int = 0  # Of the arguments and the results.

    def of(self, *libraries: str) -> list[float]:
        return [time for (library, _), time in self.times.items() if library in libraries]

    def ratios(self, against: str) -> list[float]:
        ours = self.of("jconv")
        if against in ("lax", "lax, with native=False"):
            ours = ours if against == "lax" else self.of("xla")
            return [theirs / own for theirs, own in zip(self.of("lax"), ours, strict=False)]
        if against == "own layouts":
            return [min(ours) / max(ours)] if len(ours) > 1 else []
        peers = self.of(*PEERS, "torch.compile", "scipy")
        return [min(peers) / min(ours)] if peers else []


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _numbers(values: list[float], suffix: str = "") -> str:
    return ", ".join(f"{v:.0f}{suffix}" if v >= 100 else f"{v:.3g}{suffix}" for v in values) or "-"


def _header(*names: str) -> list[str]:
    return [_line(*names), _line(*["---"] * len(names))]


def _cells(result: Result) -> dict[str, str]:
    peers = {
        "PyTorch": result.of("torch"),
        "torch.compile": result.of("torch.compile"),
        "ONNX Runtime": result.of("onnxruntime"),
        "OpenVINO": result.of("openvino"),
        "SciPy": result.of("scipy"),
    }
    counts = {"GFLOP/s": result.flops, "GB/s": result.bytes}
    return {
        result.mode: result.row.name,
        **{library: _numbers(result.of(library)) for library in ("jconv", "lax")},
        **{name: _numbers(sorted(times)[:1]) for name, times in peers.items()},
        **{f"against {other}": _numbers(result.ratios(other), "x") for other in ("lax", "peer")},
        **{
            name: _numbers([count / min(result.of("jconv")) / 1e6] if count else [])
            for name, count in counts.items()
        },
    }


def table(results: list[Result]) -> str:
    """Of one mode, without the columns that are empty."""
    rows = list(map(_cells, results))
    names = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    return "\n".join([*_header(*names), *(_line(*(row[name] for name in names)) for row in rows)])


def summary(results: list[Result]) -> str:
    lines = _header("rows: geometric mean (worst)", "against", "forward", "training")
    for name, groups in SUMMARIES.items():
        for against in ("lax", "peer", "own layouts", "lax, with native=False"):
            cells = []
            for mode in ("forward", "training"):
                chosen = [r for r in results if r.row.group in groups and r.mode == mode]
                ratios = [ratio for result in chosen for ratio in result.ratios(against)]
                cells.append(
                    f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)" if ratios else "-"
                )
            if cells != ["-", "-"]:
                lines.append(_line(name, against, *cells))
    return "\n".join(lines)
