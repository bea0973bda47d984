"""A metric has one value, however its data is batched and whatever the devices are."""

import numpy as np
import pytest
from helpers import make_loop, mean_square

from stackwise import data, fastmath, optimizers
from stackwise import layers as tl
from stackwise.fastmath import numpy as fnp
from stackwise.supervised import EvalTask, trainer_lib

RNG = np.random.default_rng(0)
TARGETS = RNG.choice(3, 23, p=[0.7, 0.2, 0.1]).astype(np.int32)
SCORES = (np.eye(3)[TARGETS] + RNG.normal(0, 0.7, (23, 3))).astype(np.float32)
WEIGHTS = (RNG.random(23) * (np.arange(23) < 20)).astype(np.float32)
ROWS = SCORES, TARGETS, WEIGHTS
BATCHES = [tuple(x[rows] for x in ROWS) for rows in (slice(8), slice(8, 16), slice(16, 23))]
LOG_PROBS = SCORES - np.log(np.exp(SCORES).sum(-1, keepdims=True))


def f_scores(weights=1.0, beta=1.0):
    """Returns each category's score, from its precision and its recall."""
    confusion = np.zeros((3, 3))
    np.add.at(confusion, (TARGETS, SCORES.argmax(-1)), weights)
    precision, recall = (np.diag(confusion) / confusion.sum(axis) for axis in (0, 1))
    return (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


class RSquared(tl.Metric):
    def statistics(self, scores, targets):
        errors = fnp.sum((scores[:, 1] - targets) ** 2)
        return {"n": len(targets), "y": [fnp.sum(targets), fnp.sum(targets**2)], "errors": errors}

    def result(self, totals):
        n, (total, squares), errors = totals.values()
        return 1 - errors / (squares - total**2 / n)


class AreaUnderCurve(tl.Metric):
    """For category 0, from histograms of the scores."""

    def statistics(self, scores, targets):
        bins = fnp.floor(scores[:, :1] * 2) == fnp.arange(-8, 8)
        return [fnp.sum(bins & ((targets == 0) == side)[:, None], 0) for side in (True, False)]

    def result(self, totals):
        positives, negatives = totals
        wins = fnp.sum(positives * (fnp.cumsum(negatives) - negatives / 2))
        return wins / (fnp.sum(positives) * fnp.sum(negatives))


def cases():
    """Returns, by name, a metric and its value on all rows."""
    macro, losses = f_scores().mean(), -LOG_PROBS[np.arange(23), TARGETS]
    binned = np.floor(SCORES[:, 0] * 2)
    pairs = binned[TARGETS == 0, None] - binned[TARGETS != 0]
    both = tl.Branch([tl.MacroAveragedFScore(), tl.Negate()], tl.CategoryAccuracy())
    return {
        "macro": (tl.MacroAveragedFScore(), macro),
        "weighted": (
            tl.WeightedFScore(2.0, 1),
            np.average(f_scores(beta=2)[1:], weights=np.bincount(TARGETS)[1:]),
        ),
        "padded": (tl.MacroAveragedFScore(takes_weights=True), f_scores(WEIGHTS).mean()),
        "serial": (tl.Serial(tl.LogSoftmax(), tl.MacroAveragedFScore(), tl.Exp()), np.exp(macro)),
        "product": (
            tl.Serial(both, tl.Multiply()),
            -macro * np.mean(SCORES.argmax(-1) == TARGETS),
        ),
        "perplexity": (
            tl.Serial(tl.WeightedCategoryCrossEntropy(), tl.Exp()),
            np.exp(np.average(losses, weights=WEIGHTS)),
        ),
        "sum": (tl.Serial(tl.LogSoftmax(), tl.CrossEntropySum()), losses @ WEIGHTS),
        "r2": (RSquared(), 1 - np.mean((SCORES[:, 1] - TARGETS) ** 2) / TARGETS.var()),
        "auc": (AreaUnderCurve(), np.mean((1 + np.sign(pairs)) / 2)),
    }


def layers_and_values(prefix="eval/"):
    return (
        {name: layer for name, (layer, _) in cases().items()},
        pytest.approx({prefix + name: value for name, (_, value) in cases().items()}, rel=1e-5),
    )


def evaluating(metrics, batches=BATCHES, **options):
    """Returns a loop whose model passes the scores on."""
    task = EvalTask(batches, list(metrics.values()), list(metrics), n_eval_batches=None)
    return make_loop(tl.Serial(), [SCORES[:8]], mean_square(), eval_tasks=task, **options)


def test_metrics_are_those_of_all_rows(any_layout):
    metrics, expected = layers_and_values()
    assert evaluating(metrics, **any_layout).run_evals() == expected


@pytest.mark.slow
def test_metrics_are_those_of_all_rows_on_tensorflow(on_tensorflow):
    metrics, expected = layers_and_values()
    assert evaluating(metrics).run_evals() == expected


def test_a_plain_call_gives_the_value_for_its_batch(on_numpy):
    for name, (layer, expected) in cases().items():
        assert layer(ROWS[: layer.n_in]) == pytest.approx(expected, rel=1e-5), name


def test_the_older_trainer_adds_up_too():
    identity = tl.Serial(tl.Weights(lambda shape, key: np.zeros(shape, "f"), (1,)), tl.Drop())
    trainer = trainer_lib.Trainer(
        identity,
        tl.WeightedCategoryCrossEntropy(),
        optimizers.SGD(),
        None,
        data.Inputs(lambda _: BATCHES),
        metrics={"f": tl.MacroAveragedFScore()},
    )
    trainer.evaluate(3)
    for mode in ("eval", "train"):
        assert trainer.state.history.get(mode, "metrics/f") == [
            (0, pytest.approx(f_scores().mean()))
        ]


def test_counts_beyond_float32_stay_exact():
    class Odd(tl.Metric):
        def statistics(self, scores):
            return 2**24 + 1

        def result(self, totals):
            return fnp.mod(totals, 2)

    assert evaluating({"odd": Odd()}).run_evals() == {"eval/odd": 1}


def test_a_metric_that_cannot_be_followed_is_reported_once():
    score = tl.MacroAveragedFScore()
    loop = evaluating(
        {
            "passed_on": tl.Fn("PassedOn", lambda x, y: score((x, y))),
            "percent": tl.Fn("Percent", lambda x, y: 100 * score((x, y))),
            "transformed": tl.Remat(tl.MacroAveragedFScore()),
        }
    )
    with pytest.warns(UserWarning, match="depends on the batching") as caught:
        results = [loop.run_evals() for _ in range(2)]
    assert [str(x.message).split()[0] for x in caught] == ["eval/percent", "eval/transformed"]
    assert results[1]["eval/passed_on"] == pytest.approx(f_scores().mean())


def test_a_collective_may_follow_a_mean(all_devices):
    averaged = tl.Fn("OverDevices", lambda x: fastmath.pmean(x, "batch"))
    metrics = {"accuracy": tl.Serial(tl.CategoryAccuracy(), averaged)}
    results = evaluating(metrics, n_devices=4, parallelism="per_device").run_evals()
    assert results["eval/accuracy"] == pytest.approx(np.mean(SCORES.argmax(-1) == TARGETS))


def test_statistics_that_are_no_sums_are_refused():
    class PerRow(tl.Metric):
        def statistics(self, scores):
            return scores

        def result(self, totals):
            return fnp.max(totals)

    with pytest.raises(ValueError, match=r"\[8,3\] for one batch.*\[7,3\].*Sum them"):
        evaluating({"rows": PerRow()}).run_evals()
