"""Scores of predictions on a whole data set, in float64 on the host.

The arrays may be mapped from a file. Only one column of them is in memory at a time.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Scores: TypeAlias = dict[str, float]


def label_scores(
    labels: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], prefix: str
) -> Scores:
    """Returns precision, recall, F-score and AUC, each as the mean over the labels.

    A label that is neither true nor predicted for any row does not count, and a ratio of 0 to 0 is
    0. The AUC counts only labels that are true for some rows and false for others.

    Args:
        labels: For each label three arrays `[n_rows]`: where it is true, where it is predicted, and
            any measure of its chance.
        prefix: Starts each name.
    """
    ratios, areas = [], []
    for are_true, are_predicted, chances in labels:
        n_true, n_predicted = np.count_nonzero(are_true), np.count_nonzero(are_predicted)
        n_right = np.count_nonzero(are_true & are_predicted)
        if n_true + n_predicted:
            totals = n_predicted, n_true, (n_predicted + n_true) / 2
            ratios.append([n_right / total if total else 0.0 for total in totals])
        if 0 < n_true < len(are_true):
            areas.append(area_under_roc(are_true, chances))
    means = np.mean(ratios or [[0.0] * 3], axis=0).tolist()
    scores = dict(zip(("precision", "recall", "f_score"), means, strict=True))
    if areas:
        scores["auc"] = float(np.mean(areas))
    return {prefix + name: value for name, value in scores.items()}


def area_under_roc(are_true: np.ndarray, chances: np.ndarray) -> float:
    """Returns how often a true row has a higher chance than a false one. A tie counts half."""
    of_true, of_false = chances[are_true], np.sort(chances[~are_true])
    below, up_to = (np.searchsorted(of_false, of_true, side).sum() for side in ("left", "right"))
    return float((below + up_to) / 2 / len(of_true) / len(of_false))


def regression_scores(columns: Iterable[tuple[np.ndarray, np.ndarray]]) -> Scores:
    """Returns MAE, RMSE and R², given `(targets, predictions)` for each number to predict.

    Each is the mean over those numbers. R² is left out if a target never varies.
    """
    absolute, squared, variances = [], [], []
    for targets, predictions in columns:
        absolute.append(np.abs(predictions - targets).mean())
        squared.append(np.square(predictions - targets).mean())
        variances.append(targets.var() if np.ptp(targets) else 0.0)
    scores = {"mae": float(np.mean(absolute)), "rmse": float(np.sqrt(squared).mean())}
    if all(variances):
        scores["r2"] = float(1 - np.mean(np.divide(squared, variances)))
    return scores
