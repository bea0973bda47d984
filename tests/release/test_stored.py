"""The runs and the pickles that release 11cc20f wrote open, predict and train on as they did."""

import gzip
import json
import pickle
import re
import shutil

import pytest
from numpy.testing import assert_allclose
from release import programs
from release.programs import FIXTURES

from stackwise import fastmath, shapes
from stackwise import layers as tl

EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
NEEDS = {"text_classifier": "tokenizers", "optax": "optax"}
FRACTION = r"-?\d+\.\d+"


@pytest.fixture
def among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "release"))


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads(gzip.decompress((FIXTURES / "pickles.pkl.gz").read_bytes()))


def assert_same_metrics(lines, expected):
    for line, old in zip(lines, expected, strict=True):
        assert {name: line[name] for name in old} == pytest.approx(old, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", programs.USES)
def test_a_run_predicts_and_trains_on(name, among_the_runs):
    pytest.importorskip(NEEDS.get(name, "stackwise"))
    expected = EXPECTED["runs"][name]
    for text, old in zip(programs.use_run(name), expected["printed"], strict=True):
        if text.startswith("eval/"):  # The scores of its task follow the run's own metrics.
            text = "".join(" ".join(x.split()) + "\n" for x in text.splitlines()[: old.count("\n")])
            old = re.sub(" +", " ", old)
        assert re.sub(FRACTION, "", text) == re.sub(FRACTION, "", old)
        numbers, old_numbers = ([float(x) for x in re.findall(FRACTION, t)] for t in (text, old))
        assert_allclose(numbers, old_numbers, atol=1.5e-4)  # The last digit that is printed.
    lines, old_lines = programs.train_run(name, 8), expected["metrics"]
    if name == "optax":  # The release logged 1.0, whatever the rate was.
        assert "train/learning_rate" not in lines[-1]
        old_lines = [{k: x for k, x in old.items() if "_rate" not in k} for old in old_lines]
    assert_same_metrics(lines, old_lines)


def test_a_run_from_under_the_trax_alias_predicts_and_trains_on(among_the_runs):
    expected = EXPECTED["runs"]["alias"]
    assert_allclose(programs.run_trax_script(), expected["outputs"], atol=1e-5)
    assert_same_metrics(programs.metrics_in("runs/alias"), expected["metrics"])


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_a_pickled_model_predicts_and_trains_on(name, pickled):
    results = programs.use_pickled(*pickled["models"][name])
    for kind, old in EXPECTED["pickles"][name].items():
        assert_allclose(results[kind], old, atol=1e-4, err_msg=kind)


def test_pickled_layers_of_every_kind_compute_what_trax_does(pickled):
    players = programs.trax_cases()
    assert len(pickled["layers"]) > 150
    for name, layer in pickled["layers"].items():
        case = players[name].case
        with fastmath.use_backend("numpy"):
            layer.init(shapes.signature(case["inputs"]))
            layer.weights, layer.state = case["weights"], case.get("set_state", layer.state)
            players[name].check(layer(case["inputs"]), case["outputs"], name)


def test_pickled_layers_get_the_traits_of_new_ones(pickled):
    def traits(model):
        return [(path, comparable(x)) for path, x in tl.find_layers(model).items()]

    def comparable(layer):
        """An old RNNLM's stack of cells is a plain `Serial`, which is scanned step by step."""
        scans_itself = layer.traits.scans_itself and not isinstance(layer, tl.Serial)
        has_loss = bool(layer.traits.loss_per_position)
        return layer.traits.replace(loss_per_position=has_loss, scans_itself=scans_itself)

    new = programs.make_layers() | {k: tl.Serial(x[:2]) for k, x in programs.make_pickled().items()}
    old = pickled["layers"] | {k: tl.Serial(x[:2]) for k, x in pickled["models"].items()}
    for name, layer in old.items():
        assert traits(layer) == traits(new[name]), name
