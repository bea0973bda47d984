import numpy as np
import pytest
from helpers import BATCH, X, evaluated_loop, make_loop
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.supervised import EvalTask, Loop, TrainTask


@pytest.mark.parametrize("has_eval_model", [False, True])
def test_evaluation_runs_in_eval_mode_on_the_training_weights_and_state(has_eval_model):
    reference = tl.Serial(
        tl.Dense(8), tl.BatchNorm(axis=0, mode="eval"), tl.Dropout(0.5, mode="eval"), tl.Dense(2)
    )
    loop = evaluated_loop(eval_model=reference if has_eval_model else None)
    loop.run(3)
    metrics = loop.run_evals()
    assert loop.run_evals() == metrics
    assert loop.model.state[1][2] == 3
    outputs = reference(X, weights=loop.model.weights, state=loop.model.state)
    assert_allclose(loop.eval_model(X), outputs)
    expected = tl.WeightedCategoryCrossEntropy()((outputs, *BATCH[1:]))
    assert_allclose(metrics["eval/loss"], expected, rtol=1e-5)


def test_the_loss_layer_is_evaluated_in_eval_mode_too():
    batch = (X, X, np.ones_like(X))
    task = TrainTask([batch], tl.Serial(tl.Dropout(0.5), tl.L2Loss()), optimizers.SGD())
    assert Loop(tl.Serial(), task, eval_tasks=EvalTask([batch], [])).run_evals() == {"eval/loss": 0}


def test_a_layer_that_cannot_switch_to_eval_mode_is_reported_once():
    mode = "train"
    model = tl.Serial(tl.Dense(2), tl.Fn("Fixed", lambda x: x * (mode == "train")))
    with pytest.warns(UserWarning, match="eval_model=") as caught:
        evaluated_loop(model, eval_at=lambda step: True).run(3)
    assert len(caught) == 1


def test_metrics_are_averaged_over_batches_and_may_ignore_the_weights():
    batches = [(X, np.full(16, value), BATCH[2]) for value in (0, 1, 1, 1)]
    mean_target = tl.Fn("Target", lambda outputs, targets: targets.mean())
    tasks = [EvalTask(batches, [mean_target], n_eval_batches=None), EvalTask([BATCH[:2]], [])]
    assert make_loop(eval_tasks=tasks).run_evals()["eval/Target"] == 0.75


def test_a_list_is_evaluated_from_its_start_each_time():
    batches = [(X, np.full(16, value)) for value in range(5)]
    mean_target = tl.Fn("Target", lambda outputs, targets: targets.mean())
    loop = make_loop(eval_tasks=EvalTask(batches, [mean_target], n_eval_batches=2))
    assert loop.run_evals() == loop.run_evals() == {"eval/Target": 0.5}
