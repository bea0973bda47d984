"""`stackwise.load`, on the runs of a release, whose commands' output is on record."""

import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gin
import numpy as np
import pytest
from numpy.testing import assert_allclose
from release.programs import FIXTURES

import stackwise
from stackwise import layers as tl
from stackwise.cli import main

RECORDED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))["runs"]


@pytest.fixture(autouse=True)
def _among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "release"))


def test_a_classifier_evaluates_and_predicts_in_its_labels():
    evaluation, table = RECORDED["image_classifier"]["printed"]
    run = stackwise.load("runs/image_classifier")
    metrics = {name: float(x) for name, x in map(str.split, evaluation.splitlines())}
    first = run.evaluate()
    assert {name: first[name] for name in metrics} == pytest.approx(metrics, abs=1e-4)
    rows = list(csv.DictReader(io.StringIO(table)))
    predictions = run.predict("images.npz")
    assert [x["prediction"] for x in predictions] == [row["prediction"] for row in rows]
    assert run.predict(np.load("images.npz")["x"]) == predictions
    chances = [float(row["probability"]) for row in rows]
    assert_allclose([x["probability"] for x in predictions], chances, atol=1e-4)
    assert run.evaluate() == first  # The other data is forgotten.
    assert run.evaluate("images.npz") != pytest.approx(first, abs=1e-4)


def test_the_model_is_in_eval_mode():
    model, x = stackwise.load("runs/image_classifier").model, np.ones((2, 6, 6, 1), np.float32)
    assert_allclose(*(model(x, rng=stackwise.fastmath.random.get_prng(i)) for i in (0, 1)))


def test_a_language_model_continues_a_text():
    text = stackwise.load("runs/language_model").generate("the ", max_tokens=30, seed=1, top_k=9)
    assert f"the {text}\n" == RECORDED["language_model"]["printed"][1]


def test_a_run_can_be_quantized(capsys):
    wide, narrow = (stackwise.load("runs/image_classifier", quantize=x) for x in (None, "int8"))
    assert "int8" in {w.dtype.name for w in stackwise.fastmath.tree_leaves(narrow.model.weights)}
    loss = narrow.evaluate()["eval/loss"]
    assert 0 < abs(loss - wide.evaluate()["eval/loss"]) < 0.02
    assert main(["eval", "runs/image_classifier", "--quantize", "int8"]) == 0
    assert f"{loss:.4f}" in capsys.readouterr().out


def test_a_quantized_export_leaves_the_wide_one():
    assert main(["export", "runs/image_classifier", "--quantize", "int8"]) == 0
    exported = Path("runs/image_classifier").glob("*.stablehlo")
    assert [path.name for path in exported] == ["model.int8.stablehlo"]


def test_a_negative_number_of_tokens_is_refused():
    with pytest.raises(ValueError, match="must be at least 0; got -1"):
        stackwise.load("runs/language_model").generate("the ", max_tokens=-1)


def test_runs_and_the_program_keep_their_bindings_apart():
    gin.bind_parameter("trax.layers.Dense.use_bias", False)
    before = gin.config_str()
    runs = [stackwise.load(f"runs/{name}") for name in ("image_classifier", "wrapped_optimizer")]
    assert len(runs[0].model.weights[-1]) == 2  # With its bias.
    assert runs[1].summary().n_weights == 3 * 6 + 6 + 6 * 3 + 3
    assert gin.config_str() == before
    with pytest.raises(TypeError):
        tl.Dense()  # The first run binds `n_units`.


def test_runs_in_several_threads_give_their_own_results():
    names = ["image_classifier", "wrapped_optimizer"]
    expected = [float(RECORDED[name]["printed"][0].split()[1]) for name in names]
    runs = [stackwise.load(f"runs/{name}") for name in names]
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda run: run.evaluate()["eval/loss"], runs * 2))
    assert_allclose(losses, expected * 2, atol=1e-4)
    assert gin.config_str() == ""


def test_a_run_stays_open_in_another_folder_and_guards_its_files(monkeypatch):
    run = stackwise.load("runs/wrapped_optimizer")
    monkeypatch.chdir("runs")
    assert len(run.predict("../table.csv")) == 16
    with pytest.raises(ValueError, match="which a run needs"):
        run.export("wrapped_optimizer/model.safetensors")


def test_rows_in_memory_are_read_like_those_of_a_file():
    run = stackwise.load("runs/wrapped_optimizer")
    rows = csv.DictReader(io.StringIO(Path("table.csv").read_text()))
    assert run.predict(list(rows)) == run.predict("table.csv")
