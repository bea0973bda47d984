"""Draws the curves in runs' `metrics.jsonl`."""

import math
import os
from collections.abc import Sequence

from stackwise.checkpoints.files import replacing
from stackwise.extras import require_extra
from stackwise.runs.logs import DIAGNOSTICS, METRICS_FILE, read_curves
from stackwise.storage import as_path

_FEWEST_LATER_POINTS = 2


def plot_curves(
    folders: Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str],
    metrics: Sequence[str] | None = None,
) -> None:
    """Writes a picture with one panel per metric: a colour per run, dashed for training."""
    runs = {str(x): read_curves(as_path(x) / METRICS_FILE) for x in folders}
    if empty := [as_path(run) / METRICS_FILE for run, curves in runs.items() if not curves]:
        raise ValueError(f"{empty[0]} has no metrics yet. Wait for the first evaluation.")
    known = dict.fromkeys(name.partition("/")[2] for curves in runs.values() for name in curves)
    usual = sorted((x for x in known if not x.endswith(DIAGNOSTICS)), key=lambda x: x != "loss")
    metrics = [x.removeprefix("eval/").removeprefix("train/") for x in metrics or usual]
    if unknown := [name for name in metrics if name not in known]:
        raise ValueError(f"No run has the metric {unknown[0]!r}. Choose from {', '.join(known)}.")
    n_columns = min(len(metrics), 3)
    n_rows = math.ceil(len(metrics) / n_columns)
    require_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    figure = Figure((5 * n_columns, 3.6 * n_rows), dpi=130, layout="constrained")
    for i, metric in enumerate(metrics):
        axes = figure.add_subplot(n_rows, n_columns, i + 1, title=_plain(metric), xlabel="step")
        drawn = []
        for colour, (run, curves) in enumerate(runs.items()):
            for part, style in (("train", "--"), ("eval", ".-")):
                if points := curves.get(f"{part}/{metric}"):
                    drawn.append(points)
                    name = _plain(f"{part}, {run}" if len(runs) > 1 else part)
                    axes.plot(
                        list(points), list(points.values()), f"C{colour % 10}{style}", label=name
                    )
        axes.set_ylim(_limits(drawn))
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(as_path(path)) as partial:
        figure.savefig(partial, format=partial.suffix[1:] or "png")


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # It would start a formula.


def _limits(curves: list[dict[int, float]]) -> tuple[float, float] | None:
    """Returns the range of values to show, or None for all.

    Step 1 measures a model that has learnt nothing, and could flatten the rest. So it widens the
    range of the later steps by at most half.
    """
    values: list[float] = []
    telling: list[float] = []
    for points in curves:
        finite = {step: x for step, x in points.items() if math.isfinite(x)}
        later = [x for step, x in finite.items() if step > 1]
        values += finite.values()
        telling += later if len(later) >= _FEWEST_LATER_POINTS else finite.values()
    if len(set(telling)) < 2:
        return None
    span = max(telling) - min(telling)
    low, high = max(min(values), min(telling) - span / 2), min(max(values), max(telling) + span / 2)
    return low - span / 20, high + span / 20
