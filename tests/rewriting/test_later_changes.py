"""Whatever changes between calls, optimised code gives what the layers give as they are now."""

import jax
import numpy as np
import pytest
from helpers import BATCH, Hooks, X, assert_trees_close, make_loop, with_random_weights
from numpy.testing import assert_allclose

from stackwise import fastmath, optimizers
from stackwise import layers as tl
from stackwise.rewriting import fused_loss, repeats
from stackwise.supervised import EvalTask, decoding

RATE, LOSS = 0.1, tl.WeightedCategoryCrossEntropy()


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(repeats, "MIN_BLOCKS", 2)
    monkeypatch.setattr(fused_loss, "MIN_LOGITS", 1)


class Affine(tl.Layer):
    traits = tl.Traits(is_pure=True)

    def __init__(self):
        super().__init__()
        self.factor, self.offsets = 1.0, [0.0]

    def forward(self, x):
        return self.factor * x + sum(self.offsets) * np.arange(x.shape[-1])


def random_blocks(rng, with_statistics):
    makers = [tl.Tanh, tl.LayerNorm] + [lambda: tl.BatchNorm(0, momentum=0.5)] * 2 * with_statistics
    make = makers[rng.integers(len(makers))]
    return [tl.Residual(tl.Dense(4), make(), Affine()) for _ in range(rng.integers(2, 5))]


def change_at_random(rng, model):
    def one_of(kind):
        layers = list(tl.find_layers(model, kind).values())
        return layers[rng.integers(len(layers))]

    match rng.integers(3 + bool(tl.find_layers(model, tl.BatchNorm))):
        case 0:
            one_of(Affine).factor = float(rng.normal())
        case 1:
            one_of(Affine).offsets.append(float(rng.normal()))
        case 2:
            for layer in tl.find_layers(model, Affine).values():
                layer.factor = 0.5
        case 3:
            norm = one_of(tl.BatchNorm)
            norm.mode = "eval" if norm.mode == "train" else "train"


def plain_step(model, weights, state):
    """Takes a step of SGD with JAX alone, on the model as it is now."""

    def loss(weights):
        logits, new_state = model.pure_fn(X, weights, state, None)
        return LOSS((logits, *BATCH[1:])), new_state

    grads, state = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(lambda w, g: w - RATE * g, weights, grads), state


@pytest.mark.parametrize("seed", range(4))
def test_training_and_evaluation_follow_random_changes(seed):
    rng = np.random.default_rng(seed)
    model = tl.Serial(random_blocks(rng, with_statistics=True), tl.Dense(2))
    expected = []

    def before_a_step(loop, step):
        if step in (4, 7):  # Steps wait in the queue then.
            change_at_random(rng, model)
        expected[:] = plain_step(model, *expected)

    loop = make_loop(
        model,
        optimizer=optimizers.SGD(RATE),
        eval_tasks=EvalTask([BATCH], []),
        callbacks=[Hooks(on_step_begin=before_a_step)],
    )
    expected += [model.weights, model.state]
    change_at_random(rng, model)
    loop.run(8)
    assert_trees_close([model.weights, model.state], expected, atol=1e-4)
    plain_loss = LOSS((model.with_mode("eval")(X), *BATCH[1:]))
    assert_allclose(loop.run_evals()["eval/loss"], plain_loss, rtol=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_decoding_follows_random_changes(seed):
    rng, prompt = np.random.default_rng(seed), np.arange(1, 7)[:, None]
    model = tl.Serial(tl.Embedding(9, 4), random_blocks(rng, with_statistics=False), tl.Dense(9))
    with_random_weights(model, prompt)
    for _ in range(3):
        ids = [prompt]
        for _ in range(3):
            ids.append(np.argmax(model(ids[-1]), axis=-1))
        found = decoding.generate(model, prompt, max_new_tokens=3, temperature=0)
        assert found.tolist() == np.hstack(ids[1:]).tolist()
        change_at_random(rng, model)


def test_only_a_new_value_compiles_again_and_it_is_named(capsys):
    model = tl.Serial(layer := Affine(), tl.Dense(2))
    hooks = Hooks(on_step_begin=lambda loop, step: setattr(layer, "factor", 1.0 + step // 5))
    make_loop(model, callbacks=[hooks]).run(8)
    output = capsys.readouterr().out
    assert output.count("Compiling the training step") == 2
    assert output.count("`factor` of Affine has changed.") == 1


def test_a_step_that_calls_the_host_sees_it_as_it_is_at_that_step():
    now, seen = [0], []

    def on_the_host(x):
        seen.append(now[0])
        return x

    def through_the_host(x):
        return jax.pure_callback(on_the_host, jax.typeof(x), fastmath.stop_gradient(x))

    hooks = Hooks(on_step_begin=lambda loop, step: now.__setitem__(0, step))
    make_loop(tl.Serial(tl.Fn("Host", through_the_host), tl.Dense(2)), callbacks=[hooks]).run(6)
    assert seen == [1, 2, 3, 4, 5, 6]
