"""Runs each script in examples/, and checks what it learnt."""

import runpy
from pathlib import Path

import jax
import jax.flatten_util
import numpy as np
import pytest
import scipy.stats

from stackwise import fastmath, shapes
from stackwise import layers as tl

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


@pytest.mark.slow
def test_sentiment_classifier(run):
    script = run("sentiment_classifier")
    assert script["loop"].metrics["eval/Accuracy"] > 0.95
    assert script["verdicts"] == ["positive", "negative"]


@pytest.mark.slow
def test_gru_language_model(run):
    script = run("gru_language_model")
    assert script["loop"].metrics["eval/loss"] < 2.5  # Single bytes' frequencies give above 3.
    assert script["ids"].shape == (1, 80)


@pytest.mark.slow
def test_tagger(run):
    assert run("tagger")["loop"].metrics["eval/Accuracy"] > 0.98


@pytest.mark.slow
def test_siamese(run):
    assert run("siamese")["accuracy"] > 0.8


@pytest.mark.slow
def test_sequence_to_sequence(run):
    script = run("sequence_to_sequence")
    assert script["loop"].metrics["eval/SequenceAccuracy"] > 0.95
    assert script["translations"][0] == "1989-07-14"


def mlp(x, arrays, activation):
    """An MLP from its kernels and biases in turn. They may have a first axis of members."""
    for kernel, bias in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
        x = activation(x @ kernel + bias[..., None, :])
    return x @ arrays[-2] + arrays[-1][..., None, :]


@pytest.mark.slow
def test_hessian_eigenvalues(run, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "5000", "0.1"])
    script = run("hessian_eigenvalues")
    loop, (x, y, _) = script["loop"], script["batch"]
    top = np.array([loop.history.get("train", f"hessian/eigenvalue_{i}") for i in (1, 2, 3)])
    steps, sharpness = top[0].T
    assert list(steps) == [1, *range(250, 5001, 250)]
    assert sharpness[0] < 15
    np.testing.assert_allclose(sharpness[-5:], 2 / 0.1, rtol=0.05)

    point, as_arrays = jax.flatten_util.ravel_pytree(jax.tree.leaves(loop.model.weights))
    hessian = jax.hessian(lambda w: ((mlp(x, as_arrays(w), jax.numpy.tanh) - y) ** 2).mean())
    dense = np.linalg.eigvalsh(np.asarray(jax.jit(hessian)(point), np.float64))
    np.testing.assert_allclose(top[:, -1, 1], dense[::-1][:3], rtol=1e-4)


@pytest.mark.slow
def test_soft_actor_critic(run, monkeypatch):
    """Swinging up takes too long to learn, so this checks the parts after 200 updates."""
    pytest.importorskip("gymnasium")
    monkeypatch.setattr("sys.argv", ["example", "700"])
    script = run("soft_actor_critic")
    state, action, reward, goes_on, next_state = batch = script["batch"]
    parts = [script[name] for name in ("critics", "actor", "temperature")]

    def arrays(tree):
        return [np.asarray(x, np.float64) for x in jax.tree.leaves(tree)]

    def relu_mlp(x, weights):
        return mlp(x, weights, lambda x: np.maximum(x, 0))

    def q(weights, state, action):
        return relu_mlp(np.hstack([state, action]), weights)[..., 0]

    def log_prob(state, action):
        mean, log_std = relu_mlp(state, actor).T
        density = scipy.stats.norm.pdf(np.arctanh(action[:, 0]), mean, np.exp(log_std))
        return np.log(density / (1 - action[:, 0] ** 2))

    def mean_action(state):
        return np.tanh(relu_mlp(state, actor)[:, :1])

    def soft_value(weights, state):
        action = mean_action(state)
        return q(weights, state, action).min(0) - np.exp(log_alpha) * log_prob(state, action)

    critics, actor, [log_alpha] = (arrays(part.weights) for part in parts)
    targets = arrays(script["target_critics"].state)[: len(critics)]
    assert log_alpha < -0.3
    assert np.corrcoef(q(critics, state, action).mean(0), reward)[0, 1] > 0.8

    drawn, log_probs = arrays(tl.Accelerate(script["actor"])(state))
    assert np.std(drawn - mean_action(state)) > 0.1
    np.testing.assert_allclose(log_probs, log_prob(state, drawn), atol=1e-3)

    errors = q(critics, state, action) - reward - 0.99 * goes_on * soft_value(targets, next_state)
    expected = [
        np.mean(errors**2),
        -np.mean(soft_value(critics, state)),
        log_alpha * (1 - np.mean(log_prob(state, mean_action(state)))),
    ]
    without_noise = tl.Accelerate(tl.Branch(*script["losses"].values()).with_mode("eval"))
    np.testing.assert_allclose(without_noise(batch), expected, rtol=1e-4)

    for trainer, own_part in zip(script["trainers"], parts, strict=True):
        before = [arrays(part.weights) for part in parts]
        trainer.one_step(batch, script["init_key"], 200)
        for part, old in zip(parts, before, strict=True):
            assert all(map(np.array_equal, arrays(part.weights), old)) == (part is not own_part)
    moved = arrays(script["target_critics"].state)
    for new, target, critic in zip(moved, targets, critics, strict=False):
        np.testing.assert_allclose(new, 0.99 * target + 0.01 * critic, atol=1e-6)


@pytest.fixture
def on_images(run, monkeypatch):
    """Runs an example for a few steps, on noisy images whose class is the height of a bar."""
    random, arrays = np.random.default_rng(0), {}
    for part, n in (("train", 1000), ("test", 1000)):
        labels = arrays[f"y_{part}"] = np.arange(n) % 10
        bars = np.arange(28)[:, None] < 4 + 2 * labels[:, None, None]
        arrays[f"x_{part}"] = (50 * bars + random.integers(0, 200, (n, 28, 28))).astype(np.uint8)
    np.savez("images.npz", **arrays)
    monkeypatch.setattr("sys.argv", ["example", "images.npz", "300"])
    return run


@pytest.mark.slow
def test_pruning(on_images):
    pruned = on_images("pruning")["pruned"]
    assert pruned["train/sparsity"] == pytest.approx(0.9, abs=1e-4)
    assert pruned["eval/accuracy"] > 0.5


@pytest.mark.slow
def test_ensemble(on_images):
    script = on_images("ensemble")
    assert script["together"] > script["members"] > 0.5


@pytest.mark.slow
def test_momentum_contrast(on_images):
    accuracies = on_images("momentum_contrast")["accuracies"]
    assert min(accuracies["moco"], accuracies["byol"]) > accuracies["random"]


@pytest.mark.slow
def test_nerf(run, monkeypatch):
    image = pytest.importorskip("PIL.Image")
    monkeypatch.setattr("sys.argv", ["example", "80", "16"])
    script = run("nerf")
    truth, psnr = script["truth"], script["loop"].metrics["eval/fine"]
    assert psnr == pytest.approx(-10 * np.log10(np.mean((script["rendered"] - truth) ** 2)), 1e-4)
    assert psnr > 2 - 10 * np.log10(np.mean((script["training"][1].mean(0) - truth) ** 2))
    with image.open("nerf.png") as picture:
        np.testing.assert_allclose(
            np.array(picture)[:16, :16].reshape(-1, 3), 255 * truth[0], atol=1
        )

    random = np.random.default_rng(0)
    depths, quantiles = np.sort(random.random((2, 1, 6)))
    densities, colours = random.random((1, 6, 1)) / 5, random.random((1, 6, 3))
    expected = np.ones(3)  # Paints the samples over the background, from back to front.
    for i, length in reversed(list(enumerate(np.diff(depths[0], append=1)))):
        expected += (1 - np.exp(-30 * densities[0, i] * length)) * (colours[0, i] - expected)
    with fastmath.use_backend("numpy"):
        colour, shares = script["composited"](densities, colours, depths)
        merged = script["resampled"](quantiles, shares, depths)
    np.testing.assert_allclose(colour[0], expected, 1e-5)
    odds = np.cumsum([0, *(shares[0] + [*shares[0, 1:], 0] + 1e-3)])
    added = np.interp(quantiles[0], odds / odds[-1], np.linspace(0, 1, 7))
    np.testing.assert_allclose(merged[0], np.sort([*depths[0], *added]), 1e-5)


@pytest.mark.slow
def test_adversarial_training(run, monkeypatch):
    """A faint pattern always tells the class, and a bright bar does so for four images in five."""
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the cost.
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    shown = labels ^ (random.random(600) < 0.2)
    bars = np.arange(12)[:, None] == 3 + 5 * shown[:, None, None]
    images = (60 + 20 * random.integers(0, 2, (2, 12, 12))[labels] + 150 * bars).astype(np.uint8)
    train = {"x_train": images[100:], "y_train": labels[100:]}
    np.savez("images.npz", **train, x_test=images[:100], y_test=labels[:100])
    monkeypatch.setattr("sys.argv", ["example", "images.npz", "90"])
    script = run("adversarial_training")
    plain, adversarial = script["accuracies"].values()
    assert plain[0] > 0.95
    assert plain[50] < 0.3 < 0.7 < adversarial[50]
    for by_steps in (plain, adversarial):
        assert by_steps[0] >= by_steps[5] >= by_steps[20] >= by_steps[50]

    # Against a linear classifier, the worst image is a known corner of the ball.
    linear, x, y = tl.Dense(2), random.random((8, 5), np.float32), labels[:8]
    attack = tl.Accelerate(script["Attack"](linear, 10, 0.03))
    attack.init(shapes.signature((x, y)))
    w = np.asarray(linear.weights[0]).T
    worst = np.clip(x + 0.1 * np.sign(w[1 - y] - w[y]), 0, 1)
    np.testing.assert_allclose(attack((x, y))[0], worst, atol=1e-6)
