import jax
import numpy as np
import pytest
from helpers import leaves, make_loop
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise import shapes
from stackwise.fastmath import numpy as jnp
from stackwise.optimizers import SGD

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
