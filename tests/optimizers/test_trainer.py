"""`Trainer` as a loop of one's own uses it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stackwise import fastmath, optimizers, shapes
from stackwise import layers as tl

X = np.array([[1.0, 2.0], [3.0, -1.0]], np.float32)
BATCH = X, np.array([[1.0], [0.0]], np.float32), np.ones((2, 1), np.float32)
KEY = np.zeros(2, np.uint32)


def descent(n_steps):
    """Returns the losses of gradient descent from zero, and its last weights."""
    w, losses = np.zeros((2, 1)), []
    for _ in range(n_steps):
        errors = X @ w - BATCH[1]
        losses.append(np.mean(errors**2))
        w -= 0.05 * X.T @ errors
    return losses, w


@pytest.fixture
def dense():
    return tl.Dense(1, lambda shape, rng: np.zeros(shape, np.float32), use_bias=False)


def trainer_of(*layers):
    model = tl.Serial(*layers, tl.L2Loss())
    model.init(shapes.signature(BATCH))
    return optimizers.Trainer(model, optimizers.SGD(0.05))


def test_submitted_steps_are_collected_once_and_in_order(dense):
    trainer = trainer_of(dense)
    for step in range(1, 41):
        trainer.submit(BATCH, KEY, step)
    results = trainer.collect()
    assert [len(each.steps) for each in results] == [1, 32, 7]
    assert [step for each in results for step in each.steps] == list(range(1, 41))
    losses = [x for each in results for x in each.metrics["loss"]]
    assert_allclose(losses, descent(40)[0], rtol=1e-3, atol=1e-7)
    assert trainer.collect() == []


def test_reading_weights_or_taking_one_step_flushes_the_queue(dense):
    trainer = trainer_of(dense)
    for step in range(3):
        trainer.submit(BATCH, KEY, step)
    assert_allclose(dense.weights, descent(3)[1], rtol=1e-5)
    trainer.submit(BATCH, KEY, 3)
    loss, _ = trainer.one_step(BATCH, KEY, 4)
    assert loss == pytest.approx(descent(5)[0][-1], 1e-5)
    assert [step for each in trainer.collect() for step in each.steps] == [0, 1, 2, 3]


def test_submit_notices_a_collective_as_one_step_does(dense):
    trainer = trainer_of(dense, tl.Fn("Mean", lambda x: fastmath.pmean(x, "batch")))
    for step in range(2):
        trainer.submit(BATCH, KEY, step)
    assert_allclose(dense.weights, descent(2)[1], rtol=1e-5)


@pytest.mark.parametrize("method", ["one_step", "submit"])
def test_a_seed_in_place_of_a_key_is_explained(dense, method):
    with pytest.raises(TypeError, match="rng must be a key"):
        getattr(trainer_of(dense), method)(BATCH, 0, 1)
