import os

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.checkpoints import CheckpointError
from stackwise.checkpoints.record import Record, read_record, write_record

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def make_model(width=3):
    shared = tl.Dense(3)
    return tl.Serial(shared, tl.BatchNorm(axis=0, momentum=0.5), shared, tl.Dense(width))


def saved_model(path, **options):
    model = make_model()
    model.init(shapes.signature(X))
    model(X)
    model.save_to_file(path, **options)
    return model


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl.gz", "model"])
def test_a_fresh_model_loads_weights_and_state(tmp_path, name, backend):
    path = tmp_path / name
    model, twin = saved_model(path), make_model()
    twin.init_from_file(path)
    assert twin.state[1][2] == 1
    assert_array_equal(twin.with_mode("eval")(X), model.with_mode("eval")(X))


@pytest.mark.parametrize(("on_save", "on_load"), [(True, False), (False, True), (True, True)])
def test_weights_only_leaves_fresh_state(path, on_save, on_load):
    model, twin = saved_model(path, weights_only=on_save), make_model()
    twin.init_from_file(path, weights_only=on_load)
    assert twin.state[1][2] == 0
    assert_array_equal(twin(X), model(X))


def test_names_do_not_matter_and_other_tools_can_read_the_file(path):
    model = saved_model(path)
    assert_array_equal(safetensors.numpy.load_file(path)["weights/3/0"], model.weights[3][0])
    renamed = tl.Serial(make_model().sublayers, name="Renamed")
    renamed.init_from_file(path.parent)
    assert_array_equal(renamed(X), model(X))


def test_a_predict_model_loads_a_trained_one_and_starts_a_new_sequence(path):
    ids = np.array([[0, 1, 2]] * 4, np.int32)
    trained, predicting = (models.TransformerLM(5, 4, 4, 1, 2, mode=m) for m in ("eval", "predict"))
    trained.init(shapes.signature(ids))
    trained.save_to_file(path)
    for _ in range(2):
        predicting.init_from_file(path, weights_only=True)
        assert_allclose(predicting(ids[:1, :1]), trained(ids)[:1, :1], atol=1e-5)


def test_state_that_grew_while_running_is_restored(path):
    model, twin = tl.SummaryImage("image", 1, 2), tl.SummaryImage("image", 1, 2)
    model.init(shapes.signature(X))
    model(X)
    model.save_to_file(path)
    twin.init_from_file(path)
    assert_array_equal(twin.state["summary_image1"], X[1])


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (make_model(5), r"Serial/3.Dense_5 it has \(float32\[3,3\].*not \(float32\[3,5\]"),
        (tl.Serial(make_model().sublayers[:3]), "it has weights/3"),
        (tl.Serial(make_model().sublayers, tl.Dense(1)), r"Serial/4.Dense_1 it has \(\)"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(path, other, reason):
    saved_model(path)
    before, _ = other.init(shapes.signature(X))
    with pytest.raises(CheckpointError, match=reason):
        other.init_from_file(path, input_signature=shapes.signature(X))
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, before, other.weights))


def test_an_uninitialised_model_is_not_saved(path):
    with pytest.raises(ValueError, match="Call `init`"):
        make_model().save_to_file(path)


def test_trees_survive_exactly(path):
    tree = {"z": (X.T, X[::2], ()), 3: [np.ones(2, ml_dtypes.bfloat16), None, np.array(True)]}
    write_record(path, Record({"tree": tree}, {"step": 1}))
    record = read_record(path)
    assert repr(record.trees["tree"]) == repr(tree)
    assert record.header == {"step": 1}


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(path, monkeypatch):
    model = saved_model(path)
    before = path.read_bytes()

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    model(X)
    with pytest.raises(OSError, match="No space"):
        model.save_to_file(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_the_file_gets_the_usual_permissions(path):
    saved_model(path)
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode


@pytest.mark.parametrize("n_kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(path, n_kept):
    saved_model(path)
    path.write_bytes(path.read_bytes()[:n_kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged"):
        make_model().init_from_file(path)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [(None, "not one that Stackwise"), ({"stackwise_format": "3"}, "Upgrade")],
)
def test_foreign_and_newer_files_are_refused(path, metadata, reason):
    safetensors.numpy.save_file({"x": X}, path, metadata)
    with pytest.raises(CheckpointError, match=reason):
        read_record(path)
