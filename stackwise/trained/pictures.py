"""Draws a confusion matrix, or predictions against their targets."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stackwise.checkpoints.files import replacing
from stackwise.data.fields import CategoryField, NumberField
from stackwise.data.readers.rows import shortened
from stackwise.data.streams.spooling import in_chunks, sample_of
from stackwise.extras import require_extra
from stackwise.inert_text import printable
from stackwise.trained.predictors import Predictor, joined

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS, _MOST_WITH_COUNTS = 80, 25


def plot_predictions(predictor: Predictor, path: Path) -> None:
    """Writes the picture that suits the target."""
    target = predictor.target
    if not isinstance(target, (CategoryField, NumberField)):
        raise ValueError("Only the predictions of a classifier or a regression can be drawn.")
    require_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    n_labels = min(len(target.names), _MOST_LABELS) if isinstance(target, CategoryField) else 0
    size = max(5.5, 2.5 + min(0.42 * n_labels, 11))
    figure = Figure((size, size), dpi=130, layout="constrained")
    if isinstance(target, CategoryField):
        _draw_confusions(figure.add_subplot(), predictor, target)
    else:
        _draw_numbers(figure.add_subplot(), predictor, target)
    with replacing(path) as partial:
        figure.savefig(partial, format=partial.suffix[1:] or "png")


def confusions(
    truths: np.ndarray, predictions: np.ndarray, names: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Returns the counts `[true, predicted]` and their labels; the rarest may be merged."""
    ids = np.arange(len(names))
    if len(names) > _MOST_LABELS:
        counts = np.bincount(truths, minlength=len(names))
        kept = np.sort(np.argsort(-counts, kind="stable")[: _MOST_LABELS - 1])
        ids = np.where(np.isin(ids, kept), np.searchsorted(kept, ids), len(kept))
        names = [*(names[i] for i in kept), "(all others)"]
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, (ids[truths], ids[predictions]), 1)
    return matrix, names


def _draw_confusions(axes: "Axes", predictor: Predictor, target: CategoryField) -> None:
    truths = np.hstack([target.encode(x) for x in in_chunks(predictor.examples.targets)])
    ids = {name: i for i, name in enumerate(target.names)}
    predictions = np.fromiter((ids[x["prediction"]] for x in predictor.predictions()), int)
    matrix, names = confusions(truths, predictions, target.names)
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    are_few = len(names) <= _MOST_WITH_COUNTS
    labels = [printable(shortened(name)) for name in names]
    style = {"fontsize": 9 if are_few else 6, "parse_math": False}
    axes.set_xticks(
        range(len(names)), labels, rotation=90 if len(max(labels, key=len)) > 4 else 0, **style
    )
    axes.set_yticks(range(len(names)), labels, **style)
    if are_few:
        for i, j in np.argwhere(matrix):
            colour = "white" if shares[i, j] > 0.5 else "black"
            axes.text(j, i, str(matrix[i, j]), ha="center", va="center", color=colour, fontsize=8)
    title = f"{np.mean(truths == predictions):.1%} right, of {len(truths):,} rows"
    axes.set(xlabel="predicted", ylabel="true", title=title)


def _draw_numbers(axes: "Axes", predictor: Predictor, target: NumberField) -> None:
    outputs, targets = joined(predictor.outputs()), predictor.examples.targets
    rows = sample_of(range(len(outputs)), cells_per_item=200)
    predictions = target.in_own_unit(outputs[rows])
    truths = np.reshape([targets[i] for i in rows], predictions.shape)
    axes.plot(truths, predictions, ".", alpha=0.6 if len(rows) < 500 else 0.25)
    ends = [min(truths.min(), predictions.min()), max(truths.max(), predictions.max())]
    axes.plot(ends, ends, "k--", linewidth=1)
    name = printable(shortened(target.columns[0]))
    axes.set_xlabel(f"true {name}", parse_math=False)
    axes.set_ylabel(f"predicted {name}", parse_math=False)
    axes.set_title(f"{len(rows):,} of {len(outputs):,} rows")
    axes.grid(alpha=0.3)
