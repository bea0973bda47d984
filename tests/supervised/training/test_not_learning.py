"""Training that cannot learn says so. Warnings are errors here, so all else must be silent."""

import numpy as np
import pytest
from helpers import BATCH, X, assert_trees_equal, fitting, initialised, make_loop, mean_square

from stackwise import fastmath, optimizers
from stackwise import layers as tl
from stackwise.errors import TrainingWarning
from stackwise.rewriting import fused_loss
from stackwise.supervised import EvalTask, decoding

_, Y, WEIGHTS = BATCH
IDS = np.arange(16, dtype=np.int32)[:, None] % 5


def with_last(array, value):
    return np.concatenate([array[:-1], np.full_like(array[-1:], value)])


def later(good, bad):
    """Returns batches, of which the steps 4 and 6 get the bad one."""
    return iter([good] * 4 + [bad, good, bad] + [good] * 3)


def only_warning(loop, n_steps=8):
    with pytest.warns(TrainingWarning) as caught:
        loop.run(n_steps)
    (warning,) = caught
    return str(warning.message)


@pytest.mark.parametrize(
    ("make_table", "options"),
    [
        (lambda: tl.Embedding(5, 4), {}),
        (lambda: tl.Remat(tl.Embedding(5, 4)), {"optimizer": optimizers.Accumulate}),
        (lambda: tl.Scan(tl.Embedding(5, 4), axis=1, n_carry=0), {}),
        (lambda: tl.Ensemble(lambda: tl.Embedding(5, 4), 2), {}),
        (lambda: tl.Embedding(5, 4), {"n_devices": 2, "parallelism": "per_device"}),
    ],
)
def test_one_id_out_of_range_in_any_batch(make_table, options):
    options = fitting({"n_devices": 1, **options})
    if wrap := options.pop("optimizer", None):
        options["optimizer"] = wrap(optimizers.SGD(), 2)
    batches = later((IDS, Y, WEIGHTS), (with_last(IDS, 5), Y, WEIGHTS))
    loop = make_loop(tl.Serial(make_table(), tl.Flatten(), tl.Dense(2)), batches, **options)
    assert only_warning(loop).startswith(
        "In step 4 and 1 more so far: Embedding_5_4 got ids outside 0 to 4"
    )


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("target", [2, -1, 0.5])
def test_one_target_out_of_range_in_any_batch(target, is_fused, monkeypatch):
    monkeypatch.setattr(fused_loss, "MIN_LOGITS", 1 if is_fused else 1000)
    targets = with_last(Y.astype(type(target)), target)
    batches = later((X, targets, with_last(WEIGHTS, 0)), (X, targets, WEIGHTS))
    message = only_warning(make_loop(tl.Serial(tl.Dense(4), tl.Dense(2)), batches))
    assert message.startswith("In step 4 and 1 more so far: WeightedCategoryCrossEntropy got")


def test_targets_are_those_that_the_loss_receives():
    model = tl.Serial(tl.Select([0, 1], n_in=3), tl.Dense(2))
    make_loop(model, [(X, Y, Y + 70, WEIGHTS)]).run(1)
    model = tl.Serial(tl.Select([0, 2], n_in=3), tl.Dense(2))
    assert "got targets other" in only_warning(make_loop(model, [(X, Y, Y + 70, WEIGHTS)]))


def test_real_valued_targets_under_a_cross_entropy_are_refused():
    with pytest.raises(ValueError, match=r"real numbers, such as .* `L2Loss`"):
        make_loop(tl.Dense(1), [(X, X[:, :1], WEIGHTS)])
    with pytest.warns(TrainingWarning, match="only one category"):
        make_loop(tl.Dense(1))


def test_a_schedule_may_touch_zero_but_not_stay_there():
    loop = make_loop(tl.Dense(2), lr_schedule=lambda step: 0.1 * (step in (2, 3, 5)))
    loop.run(6)
    assert only_warning(loop, 3).startswith("In step 6 and 3 more so far: The learning rate was 0")


def test_a_rate_of_0_in_a_partition():
    loop = make_loop(optimizer=optimizers.Partition({"*": optimizers.SGD(0.0)}))
    assert "The learning rate was 0" in only_warning(loop)


def test_an_optax_schedule_that_has_ended():
    optax = pytest.importorskip("optax")
    make_loop(optimizer=optax.MultiSteps(optax.sgd(0.1), 20).gradient_transformation()).run(15)
    loop = make_loop(optimizer=optax.sgd(optax.linear_schedule(0.1, 0.0, 3)))
    assert only_warning(loop, 14).startswith(
        "In step 4 and 10 more so far: The updates of an optax"
    )


def test_loss_weights_that_are_all_0():
    batch = X, Y, 0 * WEIGHTS
    assert "All gradients were 0" in only_warning(make_loop(batches=[batch]), 10)
    loop = make_loop(eval_tasks=EvalTask([batch], []))
    assert "all the weights of a mean were 0" in only_warning(loop, 1)


@pytest.mark.parametrize("wrap", [lambda x: x, optimizers.MovingAverage])
def test_updates_that_bfloat16_rounds_away(wrap):
    def loop_at(rate):
        model = tl.Dense(1, lambda shape, _: np.ones(shape, "f"), use_bias=False, use_bfloat16=True)
        return make_loop(model, [(X * 0 + 1,)], mean_square(), wrap(optimizers.Adam(rate)))

    loop_at(0.02).run(12)
    assert "bfloat16 or float16 weights was lost" in only_warning(loop_at(0.001), 12)


@pytest.mark.parametrize("loss", [tl.BinaryCrossEntropy, tl.BinaryCrossEntropyLoss])
def test_binary_targets_outside_0_to_1(loss):
    batches = later(*[(X, y, WEIGHTS)[: loss().n_in] for y in (Y / 2, Y + 1)])
    loop = make_loop(tl.Serial(tl.Dense(1), tl.Sigmoid()), batches, loss())
    assert "got targets outside 0 to 1" in only_warning(loop)


def test_a_target_out_of_range_in_any_batch_of_an_evaluation():
    task = EvalTask([BATCH, (X, with_last(Y, 2), WEIGHTS)], [], n_eval_batches=None)
    loop = make_loop(tl.Dense(2), eval_tasks=task, eval_at=lambda step: True)
    assert only_warning(loop, 2).startswith("In evaluation: WeightedCategoryCrossEntropy got")


def test_a_trainer_warns_by_itself_and_returns_only_its_metrics():
    model = initialised(tl.Serial(tl.Dense(2), tl.CategoryCrossEntropy()), (X, Y))
    trainer, key = optimizers.Trainer(model, optimizers.SGD()), fastmath.random.get_prng(0)
    loss, metrics = trainer.one_step((X, Y + 1), key, 1)
    assert sorted(metrics) == ["gradients_l2", "loss", "weights_l2"]
    assert loss > 0
    with pytest.warns(TrainingWarning, match="In step 1: CategoryCrossEntropy got targets"):
        trainer.one_step((X, Y), key, 2)


@pytest.mark.parametrize("make_norm", [lambda: tl.BatchNorm(0, momentum=0.5), tl.RunningNormalize])
def test_frozen_statistics_stay_or_are_named(make_norm):
    model = initialised(tl.Serial(norm := make_norm(), tl.Dense(2)), X)
    with pytest.warns(TrainingWarning, match=r"Serial/0\..* is frozen.*statistics=True"):
        make_loop(tl.freeze(model, "0"))
    before = norm.state
    (loop := make_loop(tl.freeze(model, "0", statistics=True))).run(2)
    assert_trees_equal(norm.state, before)
    tl.unfreeze(model)
    loop.run(1)
    assert np.any(norm.state[1] != before[1])


@pytest.mark.parametrize(
    "decode",
    [
        lambda model, ids: decoding.generate(model, ids, max_new_tokens=2),
        lambda model, ids: list(decoding.generate_stream(model, ids, max_new_tokens=2)),
        lambda model, ids: decoding.autoregressive_sample(model, ids, max_length=2),
        lambda model, ids: decoding.beam_search(model, ids, max_length=2),
    ],
)
@pytest.mark.parametrize("prompt", [[5, 1], [1, 5]])
def test_an_id_out_of_range_in_a_prompt(decode, prompt):
    model = initialised(tl.Serial(tl.Embedding(5, 4), tl.Dense(5)), IDS[:1])
    decode(model, np.array([[4, 1]]))
    with pytest.warns(UserWarning, match="Embedding_5_4 got ids outside 0 to 4") as caught:
        decode(model, np.array([prompt]))
    assert len(caught) == 1
