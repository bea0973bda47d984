"""Steps that overwrite their state, which only large models do, but here all."""

import jax
import numpy as np
import pytest
from helpers import (
    BATCH,
    assert_trees_close,
    assert_trees_equal,
    initialised,
    leaves,
    make_loop,
    small_classifier,
)

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.base.traits import portable
from stackwise.errors import CheckpointError
from stackwise.optimizers.trainer import resident

KEY = np.zeros(2, np.uint32)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _all_in_place(monkeypatch):
    monkeypatch.setattr(resident, "MIN_BYTES_IN_PLACE", 0)
    monkeypatch.setattr("stackwise.optimizers.trainer.trainer.queueable_shapes", lambda *_: None)


def scanned():
    return tl.Serial([tl.Residual(tl.Dense(4), tl.Tanh()) for _ in range(16)], tl.Dense(2))


def trainer_of(*layers):
    joined = initialised(tl.Serial(tl.Serial(*layers), tl.WeightedCategoryCrossEntropy()), BATCH)
    return optimizers.Trainer(joined, optimizers.Adam(0.01))


def held_by(trainer):
    return jax.tree.leaves(trainer._resident._checkout.train_state)


@pytest.mark.parametrize("make_model", [small_classifier, scanned])
def test_a_step_uses_up_the_trainers_arrays_and_never_the_users(make_model):
    trainer = trainer_of(make_model())
    model = trainer.model_with_loss
    for step in (0, 2):
        held = model.weights, model.state, trainer.slots
        copies = [np.array(x) for x in leaves(held)]
        trainer.one_step(BATCH, KEY, step)
        own = held_by(trainer)
        trainer.one_step(BATCH, KEY, step + 1)
        assert all(x.is_deleted() for x in own if x.ndim)
        assert_trees_equal(held, copies)


@pytest.mark.parametrize("make_model", [small_classifier, scanned])
def test_it_trains_as_it_does_out_of_place(make_model, any_layout, monkeypatch):
    def trained():
        loop = make_loop(make_model(), **any_layout)
        loop.run(3)
        return loop.model.weights, loop.model.state

    in_place = trained()
    monkeypatch.setattr(resident, "MIN_BYTES_IN_PLACE", 2**40)
    assert_trees_close(in_place, trained(), atol=1e-6)


def test_a_step_with_a_callback_uses_up_nothing_since_that_may_fail():
    def check(x):
        if np.isnan(x).any():
            raise ValueError("bad batch")
        return x

    checked = tl.Fn("Checked", lambda x: jax.pure_callback(check, x, x))
    trainer = trainer_of(checked, tl.Dense(2))
    trainer.one_step(BATCH, KEY, 0)
    own = held_by(trainer)
    with pytest.raises(Exception, match="bad batch"):
        jax.block_until_ready(trainer.one_step((np.nan * BATCH[0], *BATCH[1:]), KEY, 1))
    assert not any(x.is_deleted() for x in own)


def test_an_interrupted_conversion_loses_nothing(monkeypatch):
    trainer, n_copies = trainer_of(scanned()), iter(range(3))
    before = leaves(trainer.model_with_loss.weights)

    def own_copy(x):
        if next(n_copies, None) is None:
            raise KeyboardInterrupt
        return x + 0

    with monkeypatch.context() as patch:
        patch.setattr(trainer._resident._backend, "own_copy", own_copy)
        with pytest.raises(KeyboardInterrupt):
            trainer.one_step(BATCH, KEY)
    assert_trees_equal(trainer.model_with_loss.weights, before)


@pytest.mark.parametrize("make_model", [small_classifier, scanned])
def test_resuming_goes_on_as_if_it_had_not_stopped(make_model, tmp_path):
    make_loop(make_model(), output_dir=tmp_path).run(2)
    resumed, whole = make_loop(make_model(), output_dir=tmp_path), make_loop(make_model())
    resumed.run(2)
    whole.run(4)
    tolerance = 0 if jax.default_backend() == "cpu" else 1e-5
    assert_trees_close(resumed.model.weights, whole.model.weights, rtol=0, atol=tolerance)


def test_resuming_draws_no_weights_and_a_failure_leaves_no_zeros(tmp_path):
    draws = []

    @portable
    def ones(shape, rng):
        draws.append(shape)
        return np.ones(shape, np.float32)

    make_loop(tl.Dense(2, ones), output_dir=tmp_path).run(1)
    draws.clear()
    make_loop(tl.Dense(2, ones), output_dir=tmp_path)
    other = tl.Dense(3, ones)
    with pytest.raises(CheckpointError, match="does not fit"):
        make_loop(other, output_dir=tmp_path)
    assert draws == []
    assert_trees_equal(make_loop(other).model.weights[0], np.ones((4, 3)))
