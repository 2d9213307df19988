"""Turn timings into a Markdown table, and ratios."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

PEERS = ("torch", "onnxruntime")
SUMMARIES = {
    "networks": ("networks",),
    "transposed and grouped": ("transposed", "grouped"),
    "dense": ("dense",),
    "all float convolutions": ("transposed", "grouped", "dense"),
    "patches and streaming": ("patches", "streaming"),
    "pooling": ("pooling",),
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
        peers = self.of(*PEERS, "scipy")
        return [min(peers) / min(ours)] if peers else []


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _numbers(values: list[float], suffix: str = "") -> str:
    return ", ".join(f"{v:.0f}{suffix}" if v >= 100 else f"{v:.3g}{suffix}" for v in values) or "-"


def _header(*names: str) -> list[str]:
    return [_line(*names), _line(*["---"] * len(names))]


def table(results: list[Result], mode: str) -> str:
    lines = _header(
        mode,
        "jconv",
        "lax",
        "PyTorch",
        "ONNX Runtime or SciPy",
        "against lax",
        "against peer",
        "GFLOP/s",
        "GB/s",
    )
    for result in results:
        if result.mode == mode:
            times = [_numbers(result.of(library)) for library in ("jconv", "lax")]
            peers = result.of("torch"), result.of("onnxruntime", "scipy")
            times += [_numbers(sorted(peer)[:1]) for peer in peers]
            ratios = [_numbers(result.ratios(against), "x") for against in ("lax", "peer")]
            rates = [
                _numbers([n / min(result.of("jconv")) / 1e6] if n else [])
                for n in (result.flops, result.bytes)
            ]
            lines.append(_line(result.row.name, *times, *ratios, *rates))
    return "\n".join(lines)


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
