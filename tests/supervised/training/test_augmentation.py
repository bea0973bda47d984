import gin
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_equal, losses_of

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask, trainer_lib

IMAGES = np.random.default_rng(0).random((8, 4, 4, 1), np.float32)
BATCH = IMAGES, np.arange(8, dtype=np.int32) % 2, np.ones(8, np.float32)


def classifier():
    return tl.Serial(tl.Flatten(), tl.Dense(2))


def make_loop(augmentation, batch=BATCH, rate=0.1, **options):
    loss, optimizer = tl.WeightedCategoryCrossEntropy(), optimizers.SGD(rate)
    task = TrainTask([batch], loss, optimizer, augmentation=augmentation)
    return Loop(classifier(), task, random_seed=0, **options)


def test_it_is_training_on_the_changed_batch_and_evaluating_on_the_plain_one(any_layout):
    change = tl.Fn("Change", lambda x, y: (2 * x, 1 - y), n_out=2)
    evaluation = EvalTask([BATCH], [])
    loops = [
        make_loop(change, eval_tasks=evaluation, **any_layout),
        make_loop(None, (*change(BATCH[:2]), BATCH[2]), eval_tasks=evaluation),
    ]
    for loop in loops:
        loop.run(2)
    assert_trees_close(*((x.model.weights, x.run_evals()) for x in loops), atol=1e-6)


def test_a_resumed_run_has_the_same_bits_and_the_usual_checkpoint(tmp_path):
    (whole := make_loop(tl.CutMix())).run(5)
    for n_steps in (2, 3):
        (resumed := make_loop(tl.CutMix(), output_dir=tmp_path)).run(n_steps)
    assert_trees_equal(resumed.model.weights, whole.model.weights)
    assert_trees_equal(make_loop(None, output_dir=tmp_path).model.weights, whole.model.weights)


def test_each_step_draws_anew_until_it_is_switched_off():
    loop = make_loop(mixup := tl.MixUp(1.0), rate=1e-6, eval_at=lambda step: True)
    assert np.abs(np.diff(losses_of(loop, 3))).min() > 1e-3
    mixup.mode = "eval"
    assert np.ptp(losses_of(loop, 2)) < 1e-4


def test_train_takes_it_from_gin():
    inputs = data.Inputs(lambda _: iter([BATCH] * 9))
    gin.parse_config("train.augmentation = @MixUp\nMixUp.n_in = 4")
    try:
        with pytest.raises(ValueError, match="MixUp takes 4 inputs, but the batch has 3"):
            trainer_lib.train(None, classifier(), inputs=inputs, steps=1)
    finally:
        gin.clear_config()


@pytest.mark.parametrize(
    ("layer", "message"), [(tl.Dense(1), "has weights"), (tl.Resize((2, 2)), "change shapes")]
)
def test_what_belongs_in_the_model_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        make_loop(layer).run(1)
