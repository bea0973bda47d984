"""The scores of each kind of target, against scikit-learn."""

import numpy as np
import pytest
from data.helpers import fitted_and_encoded
from scipy.special import softmax

from stackwise.data.fields import CategoryField, NumberField, SetField, StandardizedField

metrics = pytest.importorskip("sklearn.metrics")
N = 1500  # More than one chunk.


def reference(truths, predictions, average, prefix=""):
    scores = metrics.precision_recall_fscore_support(
        truths, predictions, average=average, zero_division=0
    )
    return dict(zip([prefix + x for x in ("precision", "recall", "f_score")], scores, strict=False))


def classified(n_labels, ids):
    field = CategoryField("y")
    fitted_and_encoded(field, range(n_labels))
    noise = np.random.default_rng(0).normal(size=(len(ids), n_labels))
    logits = np.float32(noise + np.eye(n_labels)[ids])
    logits[::7] = logits[0]  # For ties.
    return logits, field.scores(logits, list(map(str, ids)))


def test_of_two_labels_the_second_is_the_positive_one():
    ids = np.random.default_rng(1).choice(2, N, p=[0.8, 0.2])
    logits, scores = classified(2, ids)
    assert scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(ids, logits.argmax(1)),
            "auc": metrics.roc_auc_score(ids, softmax(np.float64(logits), 1)[:, 1]),
            **reference(ids, logits.argmax(1), "binary"),
        }
    )


def test_several_labels_are_averaged():
    ids = np.random.default_rng(1).choice(4, N, p=[0.5, 0.3, 0.15, 0.05])
    logits, scores = classified(4, ids)
    chances = softmax(np.float64(logits), 1)
    assert scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(ids, logits.argmax(1)),
            "macro_auc": metrics.roc_auc_score(ids, chances, multi_class="ovr"),
            **reference(ids, logits.argmax(1), "macro", "macro_"),
        }
    )


def test_labels_that_the_rows_lack():
    ids = np.zeros(5, int)
    logits, scores = classified(9, ids)
    expected = reference(ids, logits.argmax(1), "macro", "macro_")
    assert scores == pytest.approx({"accuracy": np.mean(logits.argmax(1) == 0), **expected})


def test_sets_of_labels():
    rng, field = np.random.default_rng(0), SetField("y")
    truths = rng.random((N, 3)) < [0.5, 0.2, 0.1]
    values = [list(np.array(["a", "b", "c"])[row]) for row in truths]
    assert (fitted_and_encoded(field, values) == truths).all()
    logits = np.float32(rng.normal(size=(N, 3)) + 2 * truths - 1)
    assert field.scores(logits, values) == pytest.approx(
        {
            "exact_match": metrics.accuracy_score(truths, logits > 0),
            "macro_auc": metrics.roc_auc_score(truths, logits),
            **reference(truths, logits > 0, "macro", "macro_"),
        }
    )


@pytest.mark.parametrize("kind", [NumberField, StandardizedField])
@pytest.mark.parametrize("n_numbers", [1, 2])
def test_numbers_are_scored_in_their_own_unit(kind, n_numbers):
    rng, field = np.random.default_rng(0), kind("y")
    truths = 5000 + 300 * rng.normal(size=(N, n_numbers))
    encoded = fitted_and_encoded(field, list(truths))
    outputs = np.float32(encoded + 0.5 * encoded.std() * rng.normal(size=truths.shape))
    predictions = [list(row.values()) for row in field.decode(outputs)]
    assert field.scores(outputs, list(truths)) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(truths, predictions),
            "rmse": metrics.root_mean_squared_error(truths, predictions),
            "r2": metrics.r2_score(truths, predictions),
        }
    )
    assert metrics.r2_score(truths, predictions) == pytest.approx(0.75, abs=0.03)


def test_what_is_undefined_is_left_out():
    field = NumberField("y")
    assert field.scores(np.float32([[1], [4]]), [[0.1], [0.1]]).keys() == {"mae", "rmse"}
    assert field.scores(np.zeros((2, 3)), [[1], [2]]) == {}
