"""Runs each script in examples/, and checks what it learnt."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_sentiment_classifier(run):
    script = run("sentiment_classifier")
    assert script["loop"].metrics["eval/Accuracy"] > 0.95
    assert script["verdicts"] == ["positive", "negative"]


def test_gru_language_model(run):
    script = run("gru_language_model")
    assert script["loop"].metrics["eval/loss"] < 2.5  # Single bytes' frequencies give above 3.
    assert script["ids"].shape == (1, 80)


def test_tagger(run):
    assert run("tagger")["loop"].metrics["eval/Accuracy"] > 0.98


def test_siamese(run):
    assert run("siamese")["accuracy"] > 0.8


def test_sequence_to_sequence(run):
    script = run("sequence_to_sequence")
    assert script["loop"].metrics["eval/SequenceAccuracy"] > 0.95
    assert script["translations"][0] == "1989-07-14"
