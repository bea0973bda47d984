import re

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy.special import softmax

from stackwise import layers as tl
from stackwise import optimizers, shapes
from stackwise.distributed import ShardFirstAxis
from stackwise.fastmath import numpy as jnp
from stackwise.supervised import EvalTask, Loop, TrainTask

RNG = np.random.default_rng(0)
X, OTHER = RNG.standard_normal((2, 8, 4), np.float32)
LABELS = RNG.integers(0, 3, 8)


def make_loop(model, batches, loss, rate=0.1, **options):
    task = TrainTask(batches, loss, optimizers.SGD(rate), sample_batch=batches[0])
    return Loop(model, task, random_seed=0, **options)


def mean_square():
    return tl.Fn("MeanSquare", lambda x: jnp.mean(x**2))


def leaves(tree):
    return jax.device_get(jax.tree.leaves(tree))


def unit(x):
    return x / (x**2).sum(-1, keepdims=True) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"n_devices": 1},
        {"n_devices": 4},
        {"mesh": {"model": 2}, "sharding": ShardFirstAxis(tl.Ensemble)},
    ],
)
def test_members_learn_as_they_would_alone_behind_a_shared_trunk(options):
    model = tl.Serial(tl.Dense(4, use_bias=False), tl.Ensemble(lambda: [tl.Dense(3)], 2))
    evaluation = EvalTask(
        [(X, LABELS)], [tl.Serial(tl.EnsembleMean(), tl.CategoryCrossEntropy(), name="joint")]
    )
    loop = make_loop(
        model,
        [(X, LABELS)],
        tl.PerMember(tl.CategoryCrossEntropy()),
        eval_tasks=evaluation,
        **options,
    )
    trunk, w, b = before = leaves(model.weights)
    assert np.abs(w[0] - w[1]).min() > 0
    chances = np.mean([softmax(X @ trunk @ w[i] + b[i], -1) for i in range(2)], 0)
    assert loop.run_evals()["eval/joint"] == pytest.approx(
        -np.log(chances[range(8), LABELS]).mean()
    )

    def loss(trunk, w, b):
        each = [
            optax.softmax_cross_entropy_with_integer_labels(X @ trunk @ w[i] + b[i], LABELS)
            for i in range(2)
        ]
        return sum(each).mean() / 2

    loop.run(1)
    for new, old, g in zip(
        leaves(model.weights), before, jax.grad(loss, (0, 1, 2))(*before), strict=True
    ):
        assert_allclose(new, old - 0.1 * g, atol=1e-6)
    assert model.weights[1][0][0].addressable_shards[0].data.shape[0] == 2 - ("mesh" in options)


def test_members_have_their_own_dropout_and_state_and_switch_modes():
    model = tl.Ensemble(lambda: [tl.Dropout(0.5), tl.BatchNorm(0, momentum=0.0)], 2)
    model.init(shapes.signature(X))
    model(X)
    means, variances = (np.asarray(x)[:, 0] for x in model.state[1][:2])
    assert np.abs(means[0] - means[1]).max() > 0.1
    assert_allclose(
        model.with_mode("eval")(X), (X[:, None] - means) / np.sqrt(variances + 1e-5), 1e-4
    )


def test_running_statistics_are_those_of_all_the_data(any_layout, tmp_path):
    batches = [
        ({"b": 1000 + RNG.standard_normal((n, 3, 2), np.float32), "a": RNG.random(n, np.float32)},)
        for n in (8, 4, 8)
    ]
    for n_steps in (1, 2):
        layer = tl.RunningNormalize()
        model = tl.Serial(layer, tl.Fn("First", lambda x: x["b"]), tl.Dense(1))
        make_loop(model, batches, mean_square(), output_dir=tmp_path, **any_layout).run(n_steps)
    a, b = (np.concatenate([batch[name] for (batch,) in batches]).astype(float) for name in "ab")
    state, found = layer.state, layer.with_mode("eval")(batches[0][0])
    assert_allclose(found["a"], (a[:8] - a.mean()) / a.std(), atol=1e-4)
    assert_allclose(found["b"], (b[:8] - b.mean((0, 1))) / b.std((0, 1)), atol=1e-3)
    assert_equal(leaves(layer.state), leaves(state))


@pytest.mark.slow
@pytest.mark.parametrize("n_groups", [1, 2, 8])
def test_batch_statistics_are_shared_in_groups(n_groups, any_layout):
    x, y = RNG.standard_normal((2, 16, 3), np.float32)
    model = tl.Serial(tl.Dense(3, use_bias=False), tl.BatchNorm(0, momentum=0.0, n_groups=n_groups))
    loop = make_loop(model, [(x, y, np.ones(16))], tl.L2Loss(), **any_layout)
    w = np.asarray(model.weights[0])

    def loss(w):
        h = (x @ w).reshape(n_groups, -1, 3)
        normalised = (h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 1e-5)
        return ((normalised.reshape(16, 3) - y) ** 2).mean()

    loop.run(1)
    assert_allclose(model.weights[0], w - 0.1 * jax.jit(jax.grad(loss))(w), atol=1e-4)
    assert_allclose(model.state[1][1][0], (x @ w).reshape(n_groups, -1, 3).var(1).mean(0), 1e-4)


def test_momentum_contrast(any_layout, tmp_path):
    def build():
        encoder = tl.Dense(3, use_bias=False)
        model = tl.Parallel(encoder, tl.MomentumEncoder(encoder, 0.75))
        return make_loop(
            model, [(X, OTHER)], tl.InfoNCELoss(12, 0.5), output_dir=tmp_path, **any_layout
        )

    loop = build()
    average = w = np.asarray(loop.model.weights[0])
    queue = np.asarray(loop.tasks[0].loss_layer.state)

    @jax.jit
    @jax.grad
    def gradient(w, keys, queue):
        queries = unit(X @ w)
        logits = jnp.concatenate([(queries * keys).sum(-1, keepdims=True), queries @ queue.T], -1)
        return -jax.nn.log_softmax(logits / 0.5)[:, 0].mean()

    for _ in range(3):
        average = 0.75 * average + 0.25 * w
        keys = unit(OTHER @ average)
        w, queue = w - 0.1 * gradient(w, keys, queue), np.concatenate([keys, queue])[:12]
    loop.run(2)
    (loop := build()).run(1)
    assert_allclose(loop.model.weights[0], w, atol=1e-5)
    assert_allclose(loop.tasks[0].loss_layer.state, queue, atol=1e-5)


def test_byols_loss():
    assert tl.CosineLoss()((X, 3 * OTHER)) == pytest.approx(
        ((unit(X) - unit(OTHER)) ** 2).sum(-1).mean()
    )


def test_two_towers_contrast_with_the_rows_of_all_devices(any_layout):
    model = tl.Parallel(*(tl.Dense(3, use_bias=False) for _ in range(2)))
    loop = make_loop(
        model,
        [(X, OTHER)],
        loss := tl.SymmetricContrastiveLoss(0.5, learns_temperature=True),
        **any_layout,
    )
    before = leaves((model.weights, loss.weights))

    def reference(a, b, log_scale):
        logits = jnp.exp(log_scale) * unit(X @ a) @ unit(OTHER @ b).T
        return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1)) / 2

    value, grads = jax.jit(jax.value_and_grad(reference, (0, 1, 2)))(*before)
    loop.run(1)
    assert (loop.metrics["train/loss"], before[2]) == pytest.approx((float(value), np.log(2)))
    for new, old, g in zip(leaves((model.weights, loss.weights)), before, grads, strict=True):
        assert_allclose(new, old - 0.1 * g, atol=1e-6)


def test_k_means(any_layout):
    x, mask = (
        RNG.standard_normal((4, 3, 2, 5), np.float32),
        np.arange(3) < np.array([[3], [1], [0], [2]]),
    )
    x[~mask] = np.nan
    layer = tl.KMeans(8, 0.75)
    model = tl.Serial(layer, tl.Parallel([], tl.AuxiliaryLoss("commitment", 2.0)), tl.Dense(1))
    loop = make_loop(model, [(x, mask)], mean_square(), **any_layout)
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


SHARDED_TABLE = {"mesh": {"model": 4}, "sharding": ShardFirstAxis("*MemoryTable")}


@pytest.mark.parametrize("options", [{"n_devices": 1}, {"n_devices": 4}, SHARDED_TABLE])
def test_memory_attention_equals_a_brute_force_search(options):
    keys, values, x = (
        RNG.standard_normal(shape, np.float32) for shape in [(256, 3), (256, 5), (4, 6, 2)]
    )
    sources, documents = (
        np.where(np.arange(256) % 100, 0, np.arange(256)),
        np.array([0, 100, 200, 7]),
    )
    positions = np.array([[0, 5], [2, -1], [3, 3], [1, 4]])
    model = tl.MemoryAttention(2, keys, values, 4, documents=sources)
    loss = tl.Serial(tl.Select([0], 3), mean_square())
    loop = make_loop(model, [(x, positions, documents)], loss, **options)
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


@pytest.mark.parametrize("wrap", [tl.Serial, tl.Remat], ids=["plain", "scanned"])
def test_auxiliary_losses_reach_the_gradients_from_anywhere(wrap, any_layout):
    def block():
        return wrap(
            [
                tl.Dense(4, use_bias=False),
                tl.Branch([], [mean_square(), tl.AuxiliaryLoss("size", 0.5)]),
            ]
        )

    model = tl.Serial(block(), block(), tl.SummaryScalar("level"))
    loop = make_loop(model, [(X,)], mean_square(), **any_layout)
    weights = leaves(model.weights)

    def total(a, b):
        term = 0.5 * (((X @ a) ** 2).mean() + ((X @ a @ b) ** 2).mean())
        return ((X @ a @ b) ** 2).mean() + term, (term, (X @ a @ b).mean())

    for _ in range(2):
        (loss, rest), grads = jax.value_and_grad(total, (0, 1), has_aux=True)(*weights)
        weights = [w - 0.1 * g for w, g in zip(weights, grads, strict=True)]
    loop.run(2)
    assert_allclose(leaves(model.weights), weights, atol=1e-6)
    assert_allclose(
        [loop.metrics[f"train/{x}"] for x in ("loss", "size_loss", "summary_level")],
        [loss, *rest],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tl.Ensemble(lambda: x, 3),
        lambda x: [tl.Branch(x, tl.MomentumEncoder(x)), tl.Add()],
    ],
)
def test_an_auxiliary_loss_counts_once_among_copies(build):
    part = tl.Serial(tl.Branch(tl.Dense(2), [mean_square(), tl.AuxiliaryLoss()]))
    loop = make_loop(tl.Serial(build(part)), [(X,)], mean_square())
    loop.run(2)
    assert loop.metrics["train/auxiliary_loss"] == pytest.approx(np.mean(X**2))


def test_an_ensemble_refuses_to_train_frozen_members():
    with pytest.raises(tl.LayerError, match="frozen only as a whole"):
        tl.Ensemble(lambda: [tl.freeze(tl.Dense(2)), tl.Dense(2)], 2).init(shapes.signature(X))


@pytest.mark.parametrize(
    "change", [tl.with_lora, lambda x: tl.with_replaced(x, tl.Dense, lambda: tl.Dense(5))]
)
def test_a_momentum_encoder_follows_new_layers(change):
    encoder = tl.Serial(tl.Dense(3))
    model = tl.Branch(encoder, tl.MomentumEncoder(encoder))
    model.init(shapes.signature(X))
    assert_allclose(*change(model)(X), atol=1e-6)


def test_merging_adapters_leaves_a_table_frozen():
    model = tl.MemoryAttention(4, X, OTHER, 2)
    model.init(shapes.signature((X[None], np.zeros((1, 1), int))))
    summary = tl.with_lora_merged(tl.with_lora(model)).summary()
    assert summary.n_weights - summary.n_trainable == X.size + OTHER.size


def test_an_auxiliary_loss_that_would_get_no_gradient_is_refused():
    inner = tl.Serial(tl.Dense(4), tl.Branch([], tl.AuxiliaryLoss()))
    model = tl.Serial(tl.Dup(), tl.ReversibleSerial(tl.ReversibleHalfResidual(inner)), tl.Add())
    with pytest.raises(ValueError, match="ReversibleSerial has a gradient of its own"):
        make_loop(model, [(X,)], mean_square())


@pytest.mark.slow
def test_weight_noise_is_gaussian_only_in_training_and_can_be_replayed(any_layout, tmp_path):
    def build(**options):
        model = tl.WeightNoise(
            tl.Dense(500, lambda shape, _: jnp.zeros(shape), use_bias=False), 0.3
        )
        loss = tl.Fn("HalfSquares", lambda y: jnp.mean(jnp.sum(y**2, -1)) * 4)  # Its gradient is w.
        return make_loop(
            model, [(np.eye(8, dtype=np.float32),)], loss, 1.0, **any_layout, **options
        )

    loop, noises = build(output_dir=tmp_path), []
    for _ in range(2):
        loop.run(1)
        noises.append(-np.asarray(loop.model.weights).ravel())
    assert_allclose(
        [np.mean(noises), *np.std(noises, 1), np.corrcoef(noises)[0, 1] / 3],
        [0, 0.3, 0.3, 0],
        atol=0.015,
    )
    assert_array_equal(loop.eval_model(np.eye(8, dtype=np.float32)), loop.model.weights)
    resumed, straight = build(output_dir=tmp_path), build()
    resumed.run(1)
    straight.run(3)
    assert_array_equal(resumed.model.weights, straight.model.weights)
