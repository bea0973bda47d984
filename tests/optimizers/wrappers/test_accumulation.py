import optax
import pytest
from helpers import assert_trees_close, fitting, leaves, make_loop
from optimizers.wrappers.helpers import SHARES, X, Y, history_under, trained

from stackwise import layers as tl
from stackwise.optimizers import (
    SGD,
    Accumulate,
    Momentum,
)


def test_accumulation_takes_the_steps_of_the_whole_batch(devices):
    found = trained(Accumulate(SGD(), 4), lr_schedule=lambda step: 0.1 * step, **devices)
    assert_trees_close(
        found, history_under(optax.sgd(lambda count: 0.1 * (count + 1)))[-1], atol=2e-6
    )


SUM = tl.Serial(tl.Fn("Squares", lambda a, b: (a - b) ** 2), tl.WeightedSum())
OTHER_WEIGHTS = tl.Serial(tl.Parallel([], [], tl.Fn("Flip", lambda w: 1 - w)), tl.SmoothL1Loss())


@pytest.mark.parametrize(
    "loss",
    [SUM, tl.Serial(tl.Branch(tl.L2Loss(), OTHER_WEIGHTS), tl.Add())],
    ids=["sum", "two means"],
)
def test_accumulation_is_exact_for_sums_and_for_several_means(loss):
    assert_trees_close(
        trained(Accumulate(SGD(), 4), loss=loss), trained(SGD(), loss=loss), atol=2e-6
    )


@pytest.mark.parametrize("options", [{}, {"n_devices": 4, "parallelism": "per_device"}])
def test_accumulation_goes_with_scanned_blocks_and_a_fused_loss(options, monkeypatch):
    monkeypatch.setattr("stackwise.rewriting.repeats.MIN_BLOCKS", 2)
    monkeypatch.setattr("stackwise.rewriting.fused_loss.MIN_LOGITS", 1)

    def weights(optimizer):
        model = tl.Serial([[tl.Dense(4), tl.Tanh()] for _ in range(3)], tl.Dense(2))
        batch = (X, Y.argmax(1), SHARES[:, 0])
        make_loop(model, [batch], optimizer=optimizer, **fitting(options)).run(2)
        return leaves(model.weights)

    assert_trees_close(weights(Accumulate(Momentum(0.1), 2)), weights(Momentum(0.1)), atol=2e-6)
