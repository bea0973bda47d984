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
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import optimizers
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


def _loop_whose_best_step_is_3(n_done, **options):
    """Returns a loop, and a dict that it fills with the evaluated weights by step."""
    scores = [0, *[5, 4, 2, 3, 2, 6, 1][n_done:]]
    batches = iter([(X, np.full(16, value)) for value in scores])
    task = EvalTask(batches, [tl.Fn("MyLoss", lambda outputs, score: score.mean())])
    weights = {}
    note = Hooks(on_step_end=lambda loop, step: weights.update({step: loop.eval_model.weights}))
    stopping = EarlyStopping(metric="MyLoss", restore_best=options.pop("restore_best", True))
    callbacks = [note, stopping]
    return make_loop(eval_tasks=task, eval_at=bool, callbacks=callbacks, **options), weights


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("is_averaged", [False, True])
def test_early_stopping_restores_the_best_weights(tmp_path, is_saved, is_averaged):
    adam = optimizers.Adam(0.1)
    loop, weights = _loop_whose_best_step_is_3(
        0,
        output_dir=tmp_path if is_saved else None,
        optimizer=optimizers.MovingAverage(adam, 0.5) if is_averaged else adam,
    )
    loop.run(7)
    assert loop.step == 6
    jax.tree.map(assert_array_equal, loop.model.weights, weights[3])


def test_the_best_weights_outlive_the_process(tmp_path):
    first, weights = _loop_whose_best_step_is_3(0, output_dir=tmp_path)
    first.run(4)
    second, _ = _loop_whose_best_step_is_3(4, output_dir=tmp_path)
    jax.tree.map(assert_array_equal, second.model.weights, weights[4])
    second.run(1)
    jax.tree.map(assert_array_equal, second.model.weights, weights[3])


def test_best_weights_that_were_not_kept_get_a_warning(tmp_path):
    _loop_whose_best_step_is_3(0, output_dir=tmp_path, restore_best=False)[0].run(4)
    with pytest.warns(UserWarning, match="those of step 3, are from before restore_best"):
        _loop_whose_best_step_is_3(4, output_dir=tmp_path)[0].run(1)


def test_early_stopping_names_the_metrics_it_could_watch():
    with pytest.raises(ValueError, match="eval/Accuracy"):
        evaluated_loop(callbacks=[functools.partial(EarlyStopping, metric="accuracy")]).run(1)


def test_early_stopping_does_not_guess():
    with pytest.raises(TypeError, match="by keyword"):
        EarlyStopping("eval/Accuracy")
    with pytest.raises(ValueError, match="higher_is_better"):
        EarlyStopping(metric="Score")
