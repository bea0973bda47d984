"""The results as Markdown tables."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS
from benchmarks.measures import LAYER_COUNTS, LENGTHS
from benchmarks.results import Results, Summary
from benchmarks.targets import TARGETS
from benchmarks.workloads import WORKLOADS


class Column(NamedTuple):
    heading: str
    name: str
    scale: float = 1.0


_PEAK_MEMORY = Column("Peak memory, MB", "peak_memory", 1e-6)
_STAGES = ("build", "init", "trace", "total")


def report(results: Results) -> str:
    """Leaves out whatever was not measured."""
    sections = {
        "Targets": _targets(results),
        "Training": _measurements(
            results,
            [name for name, workload in WORKLOADS.items() if workload.measure == "training"],
            Column("Step, ms", "step", 1e3),
            Column("To first step, s", "start"),
            _PEAK_MEMORY,
            Column("GEMM limit, %", "gemm_share", 100),
        ),
        "Starting gpt": _measurements(
            results,
            ["depth-4", "warm-cache", "depth-48"],
            Column("Build, s", "build"),
            Column("Init, s", "init"),
            Column("First step, s", "first_step"),
            Column("Sum, s", "start"),
        ),
        "Many layers": _scaling(results),
        "Temporary memory of gpt-vocab": _measurements(
            results, ["memory-vocab"], Column("MB", "temporary", 1e-6)
        ),
        "Temporary memory at depth 12": _measurements(
            results,
            ["memory-depth"],
            *(Column(f"{k.title()}, MB", k, 1e-6) for k in ("ordinary", "remat", "reversible")),
        ),
        "Temporary memory of attention": _measurements(
            results,
            ["memory-attention"],
            *(Column(f"Length {n:,}, MB", str(n), 1e-6) for n in LENGTHS),
        ),
        "Peak memory over the size of the weights": _measurements(
            results,
            ["memory-peak", "memory-peak-scanned"],
            *(Column(stage.title(), stage) for stage in ("training", "saving", "resuming")),
        ),
        "A pretrained model": _measurements(
            results,
            [name for name, workload in WORKLOADS.items() if workload.measure == "pretrained"],
            Column("Token, ms", "token", 1e3),
            Column("Compilation, s", "compilation"),
            Column("Repeated prompt, s", "repeated"),
            Column("New length, s", "new_length"),
            _PEAK_MEMORY,
            Column("Perplexity", "perplexity"),
        ),
        "Embedding texts": _measurements(
            results,
            [name for name, workload in WORKLOADS.items() if workload.measure == "embedding"],
            Column("Batch, ms", "batch", 1e3),
            Column("First call, s", "first_call"),
            _PEAK_MEMORY,
        ),
        "Greedy decoding": _measurements(
            results,
            ["decoding"],
            Column("Token, ms", "token", 1e3),
            Column("First call, s", "first_call"),
            _PEAK_MEMORY,
        ),
        "Setting": _setting(results),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)


def rounded(x: float) -> str:
    """Gives three significant digits, or all of a whole part that has more."""
    return f"{x:,.{max(0, 2 - math.floor(math.log10(x)))}f}" if x else "0"


def _cell(summary: Summary | None, scale: float) -> str:
    if summary is None:
        return ""
    median, low, high = (rounded(scale * x) for x in summary)
    return median if low == high else f"{median} ({low}-{high})"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _targets(results: Results) -> str:
    rows = [
        [
            target.description,
            f"{'at most' if target.is_upper_bound else 'at least'} {target.bound:g}",
            rounded(ratio),
            "met" if target.is_met(ratio) else "**missed**",
        ]
        for target in TARGETS
        if (ratio := target.ratio(results)) is not None
    ]
    table = _table(["Measure", "Target", "Measured", "Result"], rows)
    n_left = len(TARGETS) - len(rows)
    note = f"Not measured: {n_left} of the {len(TARGETS)} targets." if n_left else ""
    return f"{table}\n\n{note}".strip()


def _measurements(results: Results, workloads: Iterable[str], *columns: Column) -> str:
    rows = []
    for workload in workloads:
        for contender, label in CONTENDERS.items():
            cells = [_cell(results.summary(workload, contender, c.name), c.scale) for c in columns]
            rows += [[workload, label, *cells]] if any(cells) else []
    return _table(["Workload", "Contender", *(column.heading for column in columns)], rows)


def _scaling(results: Results) -> str:
    rows = []
    for contender, label in CONTENDERS.items():
        for shape, n in ((shape, n) for shape in ("flat", "nested") for n in LAYER_COUNTS):
            summaries = [results.summary("layers", contender, f"{shape}/{n}/{s}") for s in _STAGES]
            cells = [_cell(summary, 1e3) for summary in summaries]
            rows += [[f"{n:,}, {shape}", label, *cells]] if any(cells) else []
    return _table(["Layers", "Contender", *(f"{stage.title()}, ms" for stage in _STAGES)], rows)


def _setting(results: Results) -> str:
    setting = {name: value for run in results.runs for name, value in run.setting.items()}
    lines = [
        "Figures are medians over fresh processes, with their range.",
        ", ".join(f"{name} {value}" for name, value in setting.items()) + ".",
    ]
    for run in results.runs:
        limits = run.values("gemm", "jax", "flops") + run.values("gemm-gpu", "jax", "flops")
        limit = f", with a GEMM limit of {rounded(max(limits) / 1e9)} GFLOP/s" if limits else ""
        lines.append(f"`{run.command}` at revision {run.revision}{limit}.")
    return "\n".join(f"- {line}" for line in lines)
