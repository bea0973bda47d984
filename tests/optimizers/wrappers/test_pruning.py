import numpy as np
import pytest
from helpers import assert_trees_close, leaves
from optimizers.wrappers.helpers import FIRST, gradients, regression_loop

from stackwise import layers as tl
from stackwise.optimizers import (
    SGD,
    Prune,
)


def test_pruning(devices):
    loop = regression_loop(
        Prune(SGD(0.1), 0.75, 2, 7, every=2, targets={"*Dense_2": 0.5}), **devices
    )
    w, masks = FIRST, [np.ones(x.shape, bool) for x in FIRST]
    for step in range(1, 10):
        w = [np.array(x - 0.1 * g) * m for x, g, m in zip(w, gradients(w), masks, strict=True)]
        for i, target in ((0, 0.75), (2, 0.5)) if step in (2, 4, 6, 7) else ():
            n_zeros = round(target * (1 - (1 - (step - 2) / 5) ** 3) * w[i].size)
            masks[i].flat[np.argsort(np.abs(w[i]), axis=None)[:n_zeros]] = False
            w[i] *= masks[i]
        loop.run(1)
        assert_trees_close(leaves(loop.model.weights), w, atol=2e-6)
    assert [np.mean(x == 0) for x in leaves(loop.model.weights)] == [0.75, 0, 0.5, 0]
    assert loop.metrics["train/sparsity"] == pytest.approx(32 / 48)


def test_pruning_leaves_the_vectors_of_an_ensemble_whole():
    model = tl.Ensemble(lambda: tl.Dense(2), 2)
    regression_loop(Prune(SGD(), 0.5, 0, 1), loss=tl.PerMember(tl.L2Loss()), model=model).run(1)
    assert [np.mean(x == 0) for x in leaves(model.weights)] == [0.5, 0]
