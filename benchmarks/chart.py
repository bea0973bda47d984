"""One chart: a panel for each timed workload, with a bar for each contender."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.report import rounded
from benchmarks.results import Results, Summary
from benchmarks.workloads import WORKLOADS

_PANELS = [  # A title, a workload, the name of a value, and its scale.
    *(
        (f"{name}: ms per step", name, "step", 1e3)
        for name, workload in WORKLOADS.items()
        if workload.measure == "training"
    ),
    ("gpt: seconds to first step", "gpt", "start", 1.0),
    ("decoding: ms per token", "decoding", "token", 1e3),
    ("smollm-float32: ms per token", "smollm-float32", "token", 1e3),
    ("smollm-int8: ms per token", "smollm-int8", "token", 1e3),
    ("minilm-short: ms per batch", "minilm-short", "batch", 1e3),
    ("minilm-long: ms per batch", "minilm-long", "batch", 1e3),
]
_COLOURS = {"stackwise": "#1f6fd0", "plain": "#9cc2ee"}
_GREY = "#b4b9c0"
_N_COLUMNS = 2


def draw(results: Results, path: Path) -> None:
    """Writes the format that the suffix names, unless no step or token was timed."""
    panels = [(title, bars) for title, *rest in _PANELS if (bars := _bars(results, *rest))]
    if not panels:
        return
    rows = [panels[i : i + _N_COLUMNS] for i in range(0, len(panels), _N_COLUMNS)]
    n_bars = [max(len(bars) for _, bars in row) for row in rows]
    size = (9, 0.5 + 0.25 * sum(n_bars) + 0.55 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle("Shorter is faster. Bars are medians, and lines are ranges.", fontsize=10)
    grid = figure.add_gridspec(len(rows), _N_COLUMNS, height_ratios=n_bars, hspace=0.08)
    for i, (title, bars) in enumerate(panels):
        _draw_panel(figure.add_subplot(grid[i]), title, bars, n_bars[i // _N_COLUMNS])
    # With fixed ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "benchmarks"}):
        figure.savefig(path, dpi=130, metadata={"Date": None})


def _bars(results: Results, workload: str, name: str, scale: float) -> dict[str, Summary]:
    return {
        contender: Summary(*(scale * x for x in summary))
        for contender in CONTENDERS
        if (summary := results.summary(workload, contender, name))
    }


def _draw_panel(axes: Axes, title: str, bars: dict[str, Summary], n_places: int) -> None:
    for place, (contender, (median, low, high)) in enumerate(bars.items()):
        axes.barh(place, median, height=0.7, color=_COLOURS.get(contender, _GREY))
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        axes.annotate(
            rounded(median), (high, place), (4, 0), textcoords="offset points", va="center", size=9
        )
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(range(len(bars)), [CONTENDERS[contender] for contender in bars], size=9)
    longest = max(summary.high for summary in bars.values())
    axes.set(xticks=[], xlim=(0, 1.18 * longest), ylim=(n_places - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
