import itertools

import jax
import numpy as np
import pytest
from helpers import BATCH, X
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import Trainer, train

CONTRARY = (X, 1 - BATCH[1], BATCH[2])
INPUTS = data.Inputs(lambda _: itertools.repeat(BATCH), lambda _: itertools.repeat(CONTRARY))


def model(mode):
    return tl.Serial(tl.Dropout(0.1, mode=mode), tl.Dense(2))


def make_trainer(folder=None, model=model, optimizer=optimizers.Adam, **options):
    return Trainer(
        model=model,
        loss_fn=tl.WeightedCategoryCrossEntropy(),
        optimizer=optimizer,
        lr_schedule=lambda step: 0.3,
        inputs=INPUTS,
        output_dir=folder,
        **{"random_seed": 1, **options},
    )


def test_epochs_learn_and_are_measured_on_both_streams(tmp_path):
    trainer = make_trainer(tmp_path, checkpoints_at=[2], checkpoint_highest="accuracy")
    for _ in range(2):
        trainer.train_epoch(n_steps=10, n_eval_steps=2)
    w, b = trainer.model_weights[1]
    accuracy = np.mean((X @ w + b).argmax(-1) == BATCH[1])
    history = trainer.state.history
    assert accuracy > 0.9
    assert history.get("train", "metrics/accuracy")[1:] == [(20, accuracy)]
    assert history.get("eval", "metrics/accuracy")[1:] == [(20, 1 - accuracy)]
    assert [step for step, _ in history.get("train", "metrics/loss")] == [10, 20]
    saved = {path.stem for path in tmp_path.glob("*.safetensors")}
    assert saved == {"model", "model_2", "highest_accuracy"}


@pytest.mark.full_compilation
def test_a_run_goes_on_exactly_and_reset_starts_another(tmp_path):
    straight = make_trainer()
    straight.train_epoch(4, 1)
    make_trainer(tmp_path / "a").train_epoch(2, 1)
    resumed = make_trainer(tmp_path / "a")
    resumed.train_epoch(2, 1)
    assert resumed.step == resumed.state.step == 4
    assert jax.tree.all(
        jax.tree.map(np.array_equal, resumed.state.opt_state, straight.state.opt_state)
    )

    weights = resumed.model_weights
    resumed.reset(tmp_path / "b", init_checkpoint=tmp_path / "a")
    assert resumed.step == 0
    assert_array_equal(resumed.model_weights[1][0], weights[1][0])


def test_a_single_step_uses_the_given_batch_and_assigned_weights():
    trainer = make_trainer(model=lambda mode: tl.Dense(2), optimizer=optimizers.SGD)
    trainer.model_weights = (np.zeros((4, 2), np.float32), np.zeros(2, np.float32))
    trainer.train_step(CONTRARY)
    gradient = X.T @ (0.5 - np.eye(2)[CONTRARY[1]]) / 16
    assert_allclose(trainer.model_weights[0], -0.3 * gradient, atol=1e-6)
    assert (trainer.step, trainer.learning_rate) == (1, 0.3)


def test_checkpoints_and_logs_can_be_turned_off(tmp_path):
    trainer = make_trainer(tmp_path, should_save_checkpoints=False, should_write_summaries=False)
    trainer.train_epoch(1, 1)
    assert list(tmp_path.iterdir()) == []
    trainer.save_state(keep=True)
    assert {path.stem for path in tmp_path.iterdir()} == {"config", "model", "model_1"}


def test_train_without_the_loop_returns_a_trainers_state(tmp_path):
    state = train(tmp_path, model, inputs=INPUTS, steps=5, eval_frequency=2, use_loop=False)
    assert [step for step, _ in state.history.get("eval", "metrics/loss")] == [1, 2, 4, 5]
    with pytest.raises(ValueError, match="use_loop=True"):
        train(tmp_path, model, inputs=INPUTS, use_loop=False, callbacks=[print])


def test_the_schedule_counts_from_zero():
    steps = []
    loss, schedule = tl.WeightedCategoryCrossEntropy(), lambda step: steps.append(step) or 0.1
    Trainer(model, loss, optimizers.SGD, schedule, INPUTS).train_epoch(2, 0)
    assert steps == [0, 1]
