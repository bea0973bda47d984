import jax
import numpy as np
import pytest
from helpers import leaves, make_loop
from numpy.testing import assert_allclose

from stackwise import errors, fastmath, shapes
from stackwise import layers as tl
from stackwise.fastmath import numpy as jnp
from stackwise.optimizers import SGD
from stackwise.supervised import EvalTask

X, OTHER = np.random.default_rng(0).standard_normal((2, 8, 4), np.float32)


def unit(x):
    return x / (x**2).sum(-1, keepdims=True) ** 0.5


def test_momentum_contrast(any_layout, tmp_path):
    def build():
        encoder = tl.Dense(3, use_bias=False)
        model = tl.Parallel(encoder, tl.MomentumEncoder(encoder, 0.75))
        return make_loop(
            model,
            [(X, OTHER)],
            tl.InfoNCELoss(12, 0.5),
            SGD(0.1),
            output_dir=tmp_path,
            **any_layout,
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


@pytest.mark.parametrize(
    "change", [tl.with_lora, lambda x: tl.with_replaced(x, tl.Dense, lambda: tl.Dense(5))]
)
def test_a_momentum_encoder_follows_new_layers(change):
    encoder = tl.Serial(tl.Dense(3))
    model = tl.Branch(encoder, tl.MomentumEncoder(encoder))
    model.init(shapes.signature(X))
    assert_allclose(*change(model)(X), atol=1e-6)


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
        SGD(0.1),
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


# Two items in each row. Of four devices, the second has only padding. The third's items have no
# positive once their own group is left out.
ITEMS = np.random.default_rng(1).standard_normal((8, 2, 4), np.float32)
IDS = np.int32([[1, 1], [2, 1], [0, 0], [0, 0], [3, 3], [4, 0], [2, 1], [2, 5]])
GROUPS = np.int32([0, 1, 2, 3, 4, 5, 6, 1])


def supervised_losses(embeddings, ids, groups=None):
    """Returns the loss of each item that has a positive, at a temperature of 0.5."""
    z, ids = unit(np.float64(embeddings).reshape(ids.size, -1)), ids.ravel()
    groups = np.arange(len(z)) if groups is None else np.repeat(groups, len(z) // len(groups))
    losses = []
    for i in np.flatnonzero(ids):
        scores = {
            j: np.exp(z[i] @ z[j] / 0.5) for j in np.flatnonzero(ids) if groups[j] != groups[i]
        }
        if positives := [score for j, score in scores.items() if ids[j] == ids[i]]:
            losses.append(-np.mean(np.log(np.array(positives) / sum(scores.values()))))
    return losses


@pytest.mark.parametrize("groups", [[], [GROUPS], [np.arange(16).reshape(8, 2) % 3]])
def test_the_supervised_loss(groups):
    loss = tl.SupervisedContrastiveLoss(0.5, takes_groups=bool(groups))
    expected = np.mean(supervised_losses(ITEMS, IDS, *(x.ravel() for x in groups)))
    with fastmath.use_backend("numpy"):
        found = loss((np.where(IDS[..., None] == 0, np.nan, ITEMS), IDS, *groups))
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_supervised_loss_trains_and_evaluates_alike_on_any_devices(any_layout):
    model, loss = tl.Dense(3, use_bias=False), tl.SupervisedContrastiveLoss(0.5, takes_groups=True)
    batch = ITEMS, IDS, GROUPS
    # The second has fewer rows than there are devices; in the third, no item has a positive.
    batches = [batch, tuple(x[[0, 1, 6]] for x in batch), tuple(x[2:6] for x in batch)]
    evaluation = EvalTask(batches, [], n_eval_batches=None)
    loop = make_loop(model, [batch], loss, SGD(1.0), eval_tasks=evaluation, **any_layout)
    w = np.float64(model.weights)

    def reference(w, batches=(batch,)):
        return np.mean([x for items, *rest in batches for x in supervised_losses(items @ w, *rest)])

    nudges = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    gradient = [(reference(w + d) - reference(w - d)) / 2e-6 for d in nudges]
    loop.run(1)
    assert loop.metrics["train/loss"] == pytest.approx(reference(w), rel=1e-5)
    assert_allclose(np.ravel(w - model.weights), gradient, atol=1e-5)
    assert loop.metrics["eval/loss"] == pytest.approx(reference(model.weights, batches), rel=1e-5)


def test_without_positives_the_supervised_loss_and_its_gradient_are_zero():
    loss = tl.SupervisedContrastiveLoss()
    value_and_grad = jax.jit(jax.value_and_grad(lambda x, ids: loss((x, ids))))
    for ids in (np.arange(8), np.zeros(8), np.eye(8)[0]):
        value, gradient = value_and_grad(X, np.int32(ids))
        assert (value, np.abs(gradient).max()) == (0, 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((ITEMS, IDS, np.ones((8, 2), np.float32)), "groups must be integers.*no loss weights"),
        ((ITEMS, IDS[:, 0], GROUPS), r"ids must be integers of the shape \[8, 2\]"),
        ((ITEMS, IDS), "takes 3 input"),
    ],
)
def test_the_supervised_loss_refuses_other_inputs(inputs, message):
    with pytest.raises(errors.LayerError, match=message):
        tl.SupervisedContrastiveLoss(takes_groups=True)(inputs)
