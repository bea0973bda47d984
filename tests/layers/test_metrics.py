import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.supervised import EvalTask, Loop, TrainTask

RNG = np.random.default_rng(0)
LOGITS = 3 * RNG.standard_normal((4, 5, 7), np.float32)
TARGETS = RNG.integers(7, size=(4, 5))
WEIGHTS = RNG.random((4, 5), np.float32)


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("cutoff", [0.0, 2.5])
def test_category_cross_entropy_matches_optax(smoothing, cutoff, backend):
    labels = optax.smooth_labels(np.eye(7)[TARGETS], smoothing)
    losses = np.maximum(optax.softmax_cross_entropy(LOGITS, labels), cutoff) - cutoff
    plain = tl.CategoryCrossEntropy(smoothing, cutoff=cutoff)
    weighted = tl.WeightedCategoryCrossEntropy(smoothing, cutoff)
    assert_allclose(plain((LOGITS, TARGETS)), losses.mean(), rtol=1e-5)
    assert_allclose(weighted((LOGITS, TARGETS, WEIGHTS)), np.average(losses, None, WEIGHTS), 1e-5)


@pytest.mark.parametrize("loss", [tl.CategoryCrossEntropy, tl.WeightedCategoryCrossEntropy])
@pytest.mark.parametrize("smoothing", [-0.1, 1.1, float("nan")])
def test_label_smoothing_outside_0_to_1_is_refused(loss, smoothing):
    with pytest.raises(ValueError, match="label_smoothing"):
        loss(smoothing)


def test_cross_entropy_builds_no_one_hot_array():
    loss = tl.WeightedCategoryCrossEntropy(0.1)
    traced = jax.make_jaxpr(lambda targets: loss((LOGITS, targets, WEIGHTS)))(TARGETS)
    assert "bool[4,5,7]" not in str(traced)
    assert "bool[4,5,7]" in str(jax.make_jaxpr(lambda targets: tl.one_hot(targets, 7))(TARGETS))


def test_masked_positions_do_not_count_whatever_they_hold():
    logits = np.array([[0, 0], [0, -np.inf], [5, 1]], np.float32)
    batch = (logits, np.array([0, 1, -100]), np.array([1.0, 0.0, 0.0]))
    assert_allclose(tl.WeightedCategoryCrossEntropy()(batch), np.log(2), rtol=1e-6)


@pytest.mark.parametrize("loss", [tl.WeightedCategoryCrossEntropy, tl.CrossEntropyLoss])
def test_all_zero_weights_give_zero_loss_and_gradient(loss):
    value, gradient = jax.value_and_grad(lambda x: loss()((x, TARGETS, 0 * WEIGHTS)))(LOGITS)
    assert value == 0
    assert not gradient.any()


def test_weights_per_example_give_a_true_mean():
    loss, weights = tl.WeightedCategoryCrossEntropy(), WEIGHTS[:, :1]
    expected = loss((LOGITS, TARGETS, np.repeat(weights, 5, axis=1)))
    assert loss((LOGITS, TARGETS, weights)) == loss((LOGITS, TARGETS, weights[:, 0])) == expected


def test_a_last_axis_of_one_does_not_broadcast_into_a_square(backend):
    outputs, targets, ones = np.array([[0.9], [0.2]]), np.array([1, 0]), np.ones(2)
    assert tl.Accuracy(tl.ThresholdToBinary())((outputs, targets, ones)) == 1
    assert_allclose(tl.L2Loss()((outputs, targets, ones)), (0.1**2 + 0.2**2) / 2, rtol=1e-5)
    assert tl.CategoryAccuracy()((np.eye(2), np.array([[0], [1]]))) == 1


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ((LOGITS, np.eye(7)[TARGETS], WEIGHTS), "not one-hot"),
        ((LOGITS, TARGETS[0], WEIGHTS), r"targets have the shape \(5,\)"),
        ((LOGITS, TARGETS, WEIGHTS[0]), r"loss weights have the shape \(5,\)"),
    ],
)
def test_shapes_that_do_not_line_up_are_refused(batch, reason):
    with pytest.raises(tl.LayerError, match=reason):
        tl.WeightedCategoryCrossEntropy()(batch)


def test_binary_cross_entropy_is_finite_for_large_logits(backend):
    logits, targets = np.array([20, 20, -200, 0.5], np.float32), np.array([1, 0, 0, 1])
    expected = optax.sigmoid_binary_cross_entropy(logits, targets).mean()
    assert_allclose(tl.BinaryCrossEntropy()((logits, targets)), expected, rtol=1e-6)


def test_binary_losses_weight_single_examples(backend):
    batch = (np.array([0.2, 0.7, 1.0, 1.0]), np.array([1, 0, 0, 1]), np.array([1.0, 2.0, 0.0, 1.0]))
    total = -np.log(0.2) - 2 * np.log(0.3)
    assert_allclose(tl.BinaryCrossEntropySum()(batch), total, rtol=1e-6)
    assert_allclose(tl.BinaryCrossEntropyLoss()(batch), total / 4, rtol=1e-6)


def triplet_loss_by_loops(v1, v2, margin):
    total = 0
    for i, row in enumerate(v1):
        positive, negatives = row @ v2[i], [row @ other for j, other in enumerate(v2) if j != i]
        total += max(0, margin - positive + max(negatives))
        total += max(0, margin - positive + np.mean(negatives))
    return total / len(v1)


@pytest.mark.parametrize("margin", [0.25, 2.0])
def test_triplet_loss_matches_its_definition(margin, backend):
    v1, v2 = LOGITS[0], LOGITS[1]
    assert_allclose(tl.TripletLoss(margin)((v1, v2)), triplet_loss_by_loops(v1, v2, margin), 1e-5)


def test_a_positive_never_poses_as_a_negative():
    v = 3 * np.eye(3, dtype=np.float32)  # Positives of 9 would still win after subtracting 1 or 2.
    value, gradient = jax.value_and_grad(lambda v1: tl.TripletLoss(5.0)((v1, v)))(v)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize(("a", "b", "reason"), [(1, 1, "at least 2"), (2, 3, r"\[batch, depth\]")])
def test_triplet_loss_refuses_batches_without_pairs_or_negatives(a, b, reason):
    with pytest.raises(tl.LayerError, match=reason):
        tl.TripletLoss()((np.ones((a, 4)), np.ones((b, 4))))


def test_weighted_binary_cross_entropy_matches_optax(backend):
    targets = (LOGITS[1] > 0).astype(np.int32)
    losses = optax.sigmoid_binary_cross_entropy(20 * LOGITS[0], targets).mean(axis=1)
    found = tl.WeightedBinaryCrossEntropy()((20 * LOGITS[0], targets, WEIGHTS[0]))
    assert_allclose(found, np.average(losses, weights=WEIGHTS[0]), rtol=1e-5)


@pytest.mark.parametrize("shape", [(20,), (20, 1), (20, 3)])
def test_r_squared_matches_scikit_learn_over_a_whole_evaluation(shape):
    targets = np.sort(LOGITS.ravel()[: np.prod(shape)]).reshape(shape)
    batch = targets + np.cos(targets), targets, WEIGHTS.ravel()
    parts = [tuple(x[rows] for x in batch) for rows in (slice(10), slice(10, None))]
    task = TrainTask(parts, tl.L2Loss(), optimizers.SGD())
    evaluation = EvalTask(parts, [tl.RSquared()], n_eval_batches=None)
    found = Loop(tl.Serial(), task, eval_tasks=evaluation).run_evals()["eval/RSquared"]
    assert_allclose(found, r2_score(targets, batch[0], sample_weight=batch[2]), rtol=1e-5)


def test_r_squared_gives_no_number_that_rounding_decides(backend):
    years, outputs, weights = 2000 + LOGITS[0, 0], 2001 + LOGITS[0, 0], np.ones(7, np.float32)
    assert np.isnan(tl.RSquared()((outputs, years, weights)))
    found = tl.RSquared(center=2000)((outputs, years, weights))
    assert_allclose(found, r2_score(years, outputs), rtol=1e-5)
