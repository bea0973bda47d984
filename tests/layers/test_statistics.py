"""Layers that keep statistics of their inputs, on one device and on several."""

import jax
import numpy as np
import pytest
from helpers import leaves, make_loop, mean_square
from numpy.testing import assert_allclose, assert_equal

from stackwise import layers as tl
from stackwise.fastmath import numpy as jnp
from stackwise.optimizers import SGD


def test_running_statistics_are_those_of_all_the_data(any_layout, tmp_path):
    rng = np.random.default_rng(0)
    batches = [
        ({"b": 1000 + rng.standard_normal((n, 3, 2), np.float32), "a": rng.random(n, np.float32)},)
        for n in (8, 4, 8)
    ]
    for n_steps in (1, 2):
        layer = tl.RunningNormalize()
        model = tl.Serial(layer, tl.Fn("First", lambda x: x["b"]), tl.Dense(1))
        options = {"sample_batch": batches[0], "output_dir": tmp_path, **any_layout}
        make_loop(model, batches, mean_square(), SGD(0.1), **options).run(n_steps)
    a, b = (np.concatenate([batch[name] for (batch,) in batches]).astype(float) for name in "ab")
    state, found = layer.state, layer.with_mode("eval")(batches[0][0])
    assert_allclose(found["a"], (a[:8] - a.mean()) / a.std(), atol=1e-4)
    assert_allclose(found["b"], (b[:8] - b.mean((0, 1))) / b.std((0, 1)), atol=1e-3)
    assert_equal(leaves(layer.state), leaves(state))


@pytest.mark.parametrize("n_groups", [1, 2, 8])
def test_batch_statistics_are_shared_in_groups(n_groups, any_layout):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 16, 3), np.float32)
    model = tl.Serial(tl.Dense(3, use_bias=False), tl.BatchNorm(0, momentum=0.0, n_groups=n_groups))
    loop = make_loop(model, [(x, y, np.ones(16))], tl.L2Loss(), SGD(0.1), **any_layout)
    w = np.asarray(model.weights[0])

    def loss(w):
        h = (x @ w).reshape(n_groups, -1, 3)
        normalised = (h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 1e-5)
        return ((normalised.reshape(16, 3) - y) ** 2).mean()

    loop.run(1)
    assert_allclose(model.weights[0], w - 0.1 * jax.jit(jax.grad(loss))(w), atol=1e-4)
    assert_allclose(model.state[1][1][0], (x @ w).reshape(n_groups, -1, 3).var(1).mean(0), 1e-4)


def test_k_means(any_layout):
    rng = np.random.default_rng(0)
    x, mask = (
        rng.standard_normal((4, 3, 2, 5), np.float32),
        np.arange(3) < np.array([[3], [1], [0], [2]]),
    )
    x[~mask] = np.nan
    layer = tl.KMeans(8, 0.75)
    model = tl.Serial(layer, tl.Parallel([], tl.AuxiliaryLoss("commitment", 2.0)), tl.Dense(1))
    loop = make_loop(model, [(x, mask)], mean_square(), SGD(0.1), **any_layout)
    centroids = np.array(layer.state)
    points = (x[mask] - x[mask].mean(-1, keepdims=True)) / x[mask].std(-1, keepdims=True)
    distances = ((points[:, :, None] - centroids) ** 2).sum(-1)
    assert_allclose(np.asarray(layer.with_mode("eval")((x, mask))[0])[mask], distances, atol=1e-4)
    for head, cluster in np.ndindex(2, 8):  # There are more clusters than points.
        if len(own := points[distances[:, head].argmin(-1) == cluster, head]):
            centroids[head, cluster] = 0.75 * centroids[head, cluster] + 0.25 * own.mean(0)
    loop.run(1)
    assert_allclose(layer.state, centroids, atol=1e-5)
    assert loop.metrics["train/commitment_loss"] == pytest.approx(
        2 * distances.min(-1).mean() / 5, 1e-4
    )
