"""Draws the curves in runs' `metrics.jsonl`."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from stackwise.checkpoints.files import replacing
from stackwise.extras import require_extra
from stackwise.runs.logs import METRICS_FILE
from stackwise.storage import as_path
from stackwise.text_files import read_lines

_HIDDEN = ("gradients_l2", "learning_rate", "steps_per_second", "weights_l2")

Curves = dict[str, dict[int, float]]


def plot_curves(
    folders: Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str],
    metrics: Sequence[str] | None = None,
) -> None:
    """Writes a picture with one panel per metric: a colour per run, dashed for training."""
    runs = {str(x): _read_curves(as_path(x) / METRICS_FILE) for x in folders}
    known = dict.fromkeys(name.partition("/")[2] for curves in runs.values() for name in curves)
    usual = sorted((x for x in known if not x.endswith(_HIDDEN)), key=lambda x: x != "loss")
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
        for colour, (run, curves) in enumerate(runs.items()):
            for part, style in (("train", "--"), ("eval", ".-")):
                if points := curves.get(f"{part}/{metric}"):
                    name = _plain(f"{part}, {run}" if len(runs) > 1 else part)
                    axes.plot(
                        list(points), list(points.values()), f"C{colour % 10}{style}", label=name
                    )
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(as_path(path)) as partial:
        figure.savefig(partial, format=partial.suffix[1:] or "png")


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # It would start a formula.


def _read_curves(path: Path) -> Curves:
    curves: Curves = {}
    for number, line in enumerate(read_lines(path), 1):
        try:
            values = json.loads(line)
            step = values.pop("step")
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            if line.strip() and line.endswith("\n"):  # Otherwise a run is still writing it.
                raise ValueError(
                    f"{path}:{number}: this is no line of metrics. Remove it."
                ) from error
            continue
        for name, value in values.items():
            curves.setdefault(name, {})[step] = math.nan if value is None else value
    if not curves:
        raise ValueError(f"{path} has no metrics yet. Wait for the first evaluation.")
    return curves
