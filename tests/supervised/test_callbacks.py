import functools

import jax
import numpy as np
import pytest
from helpers import (
    Hooks,
    X,
    evaluated_loop,
    make_loop,
    saved_step,
)
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise.supervised import EarlyStopping, EvalTask, callbacks


def test_a_callback_sees_the_metrics_and_stops_the_run(tmp_path):
    class StopAtThree(callbacks.TrainingStepCallback):
        def call_at(self, step):
            return step == 3

        def on_step_end(self, step):
            assert {"train/loss", "train/learning_rate", "eval/Accuracy"} < set(self._loop.metrics)
            self._loop.stop()

    loop = evaluated_loop(callbacks=[StopAtThree], output_dir=tmp_path)
    loop.run(100)
    assert loop.step == saved_step(tmp_path) == 3


def test_a_callback_may_change_the_weights():
    def zero(loop, step):
        loop.model.weights = jax.tree.map(np.zeros_like, loop.model.weights)

    loop = evaluated_loop(callbacks=[Hooks(on_step_end=zero)], eval_at=lambda step: True)
    loop.run(2)
    assert_allclose([loop.metrics["train/loss"], loop.metrics["eval/loss"]], np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "last_step"),
    [
        ("MyLoss", {}, 6),
        ("MyLoss", {"min_delta": 0.5}, 4),
        ("MyAccuracy", {}, 3),
        ("Score", {"higher_is_better": True}, 3),
    ],
)
def test_early_stopping(name, options, last_step):
    batches = [(X, np.full(16, value)) for value in (0, 5, 4, 4.5, 3.8, 3.8, 3.9, 1, 0)]
    stopping = EarlyStopping(metric=name, patience=2, **options)
    task = EvalTask(iter(batches), [tl.Fn(name, lambda outputs, score: score.mean())])
    loop = make_loop(eval_tasks=task, eval_at=lambda step: True, callbacks=[stopping])
    loop.run(8)
    assert loop.step == last_step


def test_early_stopping_names_the_metrics_it_could_watch():
    with pytest.raises(ValueError, match="eval/Accuracy"):
        evaluated_loop(callbacks=[functools.partial(EarlyStopping, metric="accuracy")]).run(1)


def test_early_stopping_does_not_guess():
    with pytest.raises(TypeError, match="by keyword"):
        EarlyStopping("eval/Accuracy")
    with pytest.raises(ValueError, match="higher_is_better"):
        EarlyStopping(metric="Score")
