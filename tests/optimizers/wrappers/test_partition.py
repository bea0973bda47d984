import jax
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, leaves
from optimizers.wrappers.helpers import (
    BATCH,
    FIRST,
    gradients,
    history_under,
    regression_loop,
    regressor,
)

from stackwise import layers as tl
from stackwise.optimizers import (
    SGD,
    AdamW,
    Momentum,
    Partition,
)
from stackwise.supervised import Loop, TrainTask


def test_parts_have_their_own_optimizers_schedules_and_norms(devices):
    parts = {"*Dense_2": (SGD(), lambda step: 0.1 * step), "*": AdamW(0.02, weight_decay=0.0)}
    reference = optax.partition(
        {"a": optax.adam(0.02), "b": optax.sgd(lambda i: 0.1 * (i + 1))}, list("aabb")
    )
    *_, before, after = history_under(reference)
    loop = regression_loop(Partition(parts), **devices)
    loop.run(3)
    assert_trees_close(leaves(loop.model.weights), after, atol=2e-6)
    norm = np.linalg.norm(np.concatenate([np.ravel(g) for g in gradients(before)[2:]]))
    assert loop.metrics["train/part0/gradients_l2"] == pytest.approx(norm, rel=1e-5)
    assert loop.metrics["train/part0/learning_rate"] == pytest.approx(0.3)


def test_tasks_own_their_weights(devices):
    tasks = [TrainTask([BATCH], tl.L2Loss(), Partition({x: Momentum(0.1)})) for x in ("0", "2")]
    loop = Loop(regressor(), tasks, **devices)
    loop.run(1)
    first = leaves(loop.model.weights)
    loop.run(1)
    assert list(map(np.array_equal, FIRST, first)) == [False, False, True, True]
    assert list(map(np.array_equal, first, leaves(loop.model.weights))) == [
        True,
        True,
        False,
        False,
    ]
    assert [len(jax.tree.leaves(task.optimizer.slots)) for task in tasks] == [2, 2]
