"""Runs each script in examples/, and checks what it learnt."""

import runpy
from pathlib import Path

import numpy as np
import pytest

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
