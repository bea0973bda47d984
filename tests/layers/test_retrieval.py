import re

import numpy as np
import pytest
from helpers import fitting, leaves, make_loop, mean_square
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from stackwise import layers as tl
from stackwise import shapes
from stackwise.distributed import ShardFirstAxis
from stackwise.optimizers import SGD

X, OTHER = np.random.default_rng(0).standard_normal((2, 8, 4), np.float32)


SHARDED_TABLE = {"mesh": {"model": 4}, "sharding": ShardFirstAxis("*MemoryTable")}


@pytest.mark.full_compilation
@pytest.mark.parametrize("options", [{"n_devices": 1}, {"n_devices": 4}, SHARDED_TABLE])
def test_memory_attention_equals_a_brute_force_search(options):
    rng = np.random.default_rng(0)
    keys, values, x = (
        rng.standard_normal(shape, np.float32) for shape in [(256, 3), (256, 5), (4, 6, 2)]
    )
    sources, documents = (
        np.where(np.arange(256) % 100, 0, np.arange(256)),
        np.array([0, 100, 200, 7]),
    )
    positions = np.array([[0, 5], [2, -1], [3, 3], [1, 4]])
    model = tl.MemoryAttention(2, keys, values, 4, documents=sources)
    loss = tl.Serial(tl.Select([0], 3), mean_square())
    loop = make_loop(model, [(x, positions, documents)], loss, SGD(0.1), **fitting(options))
    w, b, _, _, out = leaves(model.weights)
    y, ids, weights = x.copy(), np.full((4, 2, 4), -1), np.zeros((4, 2, 4))
    for (i, j), position in np.ndenumerate(positions):
        if position >= 0:
            scores = keys @ (x[i, position] @ w + b) / np.sqrt(3)
            best = [row for row in np.argsort(-scores) if sources[row] != documents[i]][:4]
            ids[i, j, : len(best)], weights[i, j, : len(best)] = best, softmax(scores[best])
            y[i, position] += softmax(scores[best]) @ values[best] @ out
    for found, expected in zip(model((x, positions, documents)), (y, ids, weights), strict=True):
        assert_allclose(found, expected, atol=1e-5)
    loop.run(1)
    assert loop.metrics["train/loss"] == pytest.approx(np.mean(y**2), 1e-5)
    assert_array_equal(model.weights[1][0], keys)
    assert not np.array_equal(model.weights[0][0], w)
    if options is SHARDED_TABLE:  # No device ever has the whole table, or all its scores.
        program = loop.trainers[0].lower((x, positions, documents)).compile().as_text()
        assert re.findall(r"f32\[(?:256,\d|4,2,256|8,256|4,2,32,8|8,32,8)\]", program) == []


def test_merging_adapters_leaves_a_table_frozen():
    model = tl.MemoryAttention(4, X, OTHER, 2)
    model.init(shapes.signature((X[None], np.zeros((1, 1), int))))
    summary = tl.with_lora_merged(tl.with_lora(model)).summary()
    assert summary.n_weights - summary.n_trainable == X.size + OTHER.size
