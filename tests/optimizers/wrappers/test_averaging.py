import numpy as np
import optax
import pytest
from helpers import assert_trees_close, leaves
from numpy.testing import assert_allclose
from optimizers.wrappers.helpers import BATCH, history_under, plain_loss, regression_loop, regressor

from stackwise import layers as tl
from stackwise.optimizers import (
    SGD,
    MovingAverage,
    Partition,
)
from stackwise.supervised import EvalTask, Loop, TrainTask


def test_the_average_is_evaluated_and_saved(devices, tmp_path):
    history = history_under(optax.sgd(0.1))[1:]
    expected = [
        np.average(each, axis=0, weights=[0.25, 0.5, 1]) for each in zip(*history, strict=True)
    ]
    options = {"eval_tasks": EvalTask([BATCH], []), "output_dir": tmp_path, **devices}
    loop = regression_loop(MovingAverage(SGD(0.1), 0.5), **options)
    loop.run(3)
    assert_trees_close(leaves(loop.model.weights), history[-1], atol=2e-6)
    assert_trees_close(leaves(loop.eval_model.weights), expected, atol=2e-6)
    assert loop.run_evals()["eval/loss"] == pytest.approx(float(plain_loss(expected)), rel=1e-5)
    (model := regressor()).init_from_file(tmp_path, averaged=True)
    assert_trees_close(leaves(model.weights), expected, atol=2e-6)


def test_no_task_trains_what_another_averages():
    tasks = [TrainTask([BATCH], tl.L2Loss(), x) for x in (SGD(), MovingAverage(SGD()))]
    with pytest.raises(ValueError, match="averages or prunes weights that another trains"):
        Loop(regressor(), tasks)


def test_weights_that_are_unfrozen_later_are_averaged():
    model = tl.freeze(regressor(), "0")
    loop = regression_loop(Partition({"0": MovingAverage(SGD(0.1), 0.5), "*": SGD()}), model=model)
    tl.unfreeze(model)
    first, second = (loop.run(1) or leaves(model.weights)[0] for _ in range(2))
    assert_allclose(leaves(loop.eval_model.weights)[0], (first + 2 * second) / 3, atol=1e-6)
