"""Wrappers around wrappers."""

import numpy as np
import optax
import pytest
from helpers import assert_trees_close, leaves
from numpy.testing import assert_array_equal, assert_equal
from optimizers.wrappers.helpers import BATCH, history_under, regression_loop, regressor, trained

from stackwise import config, data
from stackwise import layers as tl
from stackwise.distributed import FullyShard
from stackwise.optimizers import (
    SGD,
    Accumulate,
    Adam,
    Graft,
    MovingAverage,
    Partition,
    Prune,
)
from stackwise.supervised import train


@pytest.mark.full_compilation
@pytest.mark.parametrize("prunes_last", [False, True])
def test_all_together_across_a_resume(prunes_last, devices, tmp_path):
    def run(n_parts, n_steps, **options):
        wrappers = [lambda x: Prune(x, 0.5, 1, 5, every=2), lambda x: MovingAverage(x, 0.8)]
        optimizer = Graft(SGD(0.1), Adam(0.1))
        optimizer = Accumulate(optimizer, n_parts) if n_parts > 1 else optimizer
        for wrap in wrappers[:: -1 if prunes_last else 1]:
            optimizer = wrap(optimizer)
        loop = regression_loop(optimizer, **options)
        loop.run(n_steps)
        return leaves(loop.model.weights) + leaves(loop.eval_model.weights)

    options = {"sharding": FullyShard(), **devices}
    run(2, 3, output_dir=tmp_path, **options)
    resumed = run(2, 4, output_dir=tmp_path, **options)
    assert_equal(resumed, run(2, 7, **options))
    assert_trees_close(resumed, run(1, 7), atol=1e-5)
    assert np.mean(resumed[0] == 0) == 0.5
    assert_array_equal(resumed[0] == 0, resumed[4] == 0)


def test_from_gin():
    config.load_config(
        bindings="""
        train.optimizer = @Accumulate()
        Accumulate.n = 2
        Accumulate.optimizer = @Partition()
        Partition.parts = {'0': @FromOptax(), '*': (@SGD(), @scaled_by_batch_size())}
        FromOptax.transformation = 'sgd'
        FromOptax.options = {'learning_rate': 0.1}
        scaled_by_batch_size.schedule = @constant()
        scaled_by_batch_size.batch_size = 16
        constant.value = 1.6
        train.steps = @steps_in_epochs()
        steps_in_epochs.epochs = 1.5
        steps_in_epochs.n_examples = 32
        steps_in_epochs.batch_size = 16
        """.replace("        ", "").splitlines()
    )
    loop = train(None, regressor(), tl.L2Loss(), data.Inputs(lambda _: [BATCH]))
    assert_trees_close(leaves(loop.model.weights), history_under(optax.sgd(0.1))[-1], atol=2e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Accumulate(SGD(), 3), "cannot split 16 rows into n=3"),
        (lambda: Accumulate(SGD, 2), "must be an instance of Optimizer"),
        (lambda: Partition({"*Conv*": SGD()}), "picks no layer"),
        (lambda: Partition({"*": SGD(), "0": SGD()}), "narrower selectors first"),
        (lambda: Partition({"*": Accumulate(SGD(), 2)}), "around the `Partition`"),
        (lambda: Graft(SGD(), MovingAverage(SGD())), "Put `MovingAverage` around it"),
        (lambda: Graft(Prune(SGD(), 0.5, 1, 2), SGD()), "Put `Prune` around it"),
        (lambda: Prune(SGD(), 90, 1, 2), "from 0 up to 1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(make())
