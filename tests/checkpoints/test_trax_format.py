import gzip
import io
import itertools
import json
import os
import pickle
import pickletools
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_trees_equal
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import models, optimizers, shapes
from stackwise.checkpoints import CheckpointError, formats
from stackwise.supervised import Loop, TrainTask

TRAX = Path(__file__).parents[1] / "fixtures" / "trax" / "checkpoints"
X = np.arange(12, dtype=np.float32).reshape(2, 6) / 10


def recorded(name):
    """Returns what Trax's run in a folder was trained with, and an input."""
    expected = json.loads((TRAX / name / "expected.json").read_text())
    model, optimizer = (eval(expected[key]) for key in ("train_expr", "optimizer"))
    x = np.array(expected["input"]["data"], expected["input"]["dtype"])
    return model, optimizer, x.reshape(expected["input"]["shape"])


def side_file(path):
    with gzip.open(path) as file:
        return [np.load(file) for _ in iter(lambda: file.peek(1), b"")]


def loop_on(folder, model, optimizer, x):
    loss = tl.Fn("Loss", lambda y: (y**2).mean())
    return Loop(model, TrainTask(itertools.repeat((x,)), loss, optimizer), output_dir=folder)


def unpickle_as_trax_would(path):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            is_signature = (module, name) == ("trax.shapes", "ShapeDtype")
            return shapes.ShapeDtype if is_signature else super().find_class(module, name)

    return Unpickler(io.BytesIO(gzip.decompress(path.read_bytes()))).load()


def test_bfloat16_weights_from_trax_are_read_as_such():
    expected = json.loads((TRAX / "dense_bf16" / "expected.json").read_text())
    model = eval(expected["expr"], {"tl": tl})
    model.init_from_file(TRAX / "dense_bf16" / "model.pkl.gz")
    x, y = (np.reshape(expected[k]["data"], expected[k]["shape"]) for k in ("input", "output"))
    assert_allclose(model(x), y, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("widths", "reason"),
    [
        ((5, 3), r"Serial/1.Dense_5 .*\[6,4\].*\[6,5\]"),
        ((4, 7, 3), r"4 arrays of weights, not 6; for Serial/3.Dense_7 .*\[4,3\].*\[4,7\]"),
        ((4, 3, 2), r"for Serial/5.Dense_2 it has nothing, not float32\[3,2\]"),
        ((4,), r"no layer takes its float32\[4,3\]"),
    ],
)
def test_a_trax_file_that_does_not_fit_is_refused_and_changes_nothing(widths, reason):
    model = models.MLP(widths)
    before, _ = model.init(shapes.signature(X))
    with pytest.raises(CheckpointError, match=reason):
        model.init_from_file(TRAX / "mlp" / "model.pkl.gz")
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, before, model.weights))


def test_a_truncated_side_file_of_trax_is_detected(tmp_path):
    folder = shutil.copytree(TRAX / "mlp", tmp_path / "run")
    side_file = folder / "model.weights.npy.gz"
    side_file.write_bytes(side_file.read_bytes()[:-20])
    with pytest.raises(CheckpointError, match="damaged"):
        models.MLP((4, 3)).init_from_file(folder / "model.pkl.gz")


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(MakesAFolder())))
    with pytest.raises(CheckpointError, match="mkdir"):
        tl.Dense(1).init_from_file(tmp_path / "model.pkl.gz")
    assert not (tmp_path / "made").exists()


def test_a_missing_side_file_is_named_and_slots_are_needed_only_for_training(tmp_path):
    folder = shutil.copytree(TRAX / "mlp", tmp_path / "run")
    (folder / "model.opt_slots0.npy.gz").unlink()
    assert models.MLP((4, 3)).init_from_file(folder)[0][1][0].shape == (6, 4)
    with pytest.raises(CheckpointError, match=r"model\.opt_slots0\.npy\.gz, which is missing"):
        loop_on(folder, *recorded("mlp"))


def test_arrays_survive_a_stream_and_no_truncation_goes_unnoticed(tmp_path):
    path, arrays = tmp_path / "arrays.npy.gz", [X.T, np.int32(3), np.zeros((0, 2))]
    tl.np_to_file(arrays, path, compresslevel=0)
    for read in (side_file(path), tl.np_from_file(path, compresslevel=0)):
        assert [(x.dtype, x.tolist()) for x in read] == [(x.dtype, x.tolist()) for x in arrays]
    content = path.read_bytes()
    for n_kept in range(len(content)):
        path.write_bytes(content[:n_kept])
        with pytest.raises(CheckpointError, match="damaged"):
            tl.np_from_file(path, compresslevel=0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_written_file_has_the_layout_of_trax_and_only_public_globals(tmp_path, weights_only):
    shared = tl.Dense(6, use_bfloat16=True)
    model = tl.Serial(shared, tl.Dropout(0.25), shared)
    model.init(shapes.signature(X))
    model.save_to_file(path := tmp_path / "x.pkl.gz", weights_only=weights_only)

    content = unpickle_as_trax_would(path)
    assert [w.dtype for w in content["flat_weights"]] == [ml_dtypes.bfloat16] * 2
    assert_array_equal(content["flat_weights"][0], shared.weights[0])
    assert content["flat_state"] == ([] if weights_only else [0.25])
    assert content["input_signature"] == shapes.signature(X)
    words = [str(word) for _, word, _ in pickletools.genops(gzip.decompress(path.read_bytes()))]
    assert [word for word in words if word.startswith(("numpy.", "jax", "stackwise."))] == []


def test_edits_to_the_flat_weights_of_a_written_file_are_heeded(tmp_path):
    layer = tl.Dense(1)
    layer.init(shapes.signature(X))
    layer.save_to_file(path := tmp_path / "x.pkl.gz")
    content = {**unpickle_as_trax_would(path), "input_signature": None}
    content["flat_weights"][1] = np.array([5.0], np.float32)
    path.write_bytes(gzip.compress(pickle.dumps(content)))
    assert layer.init_from_file(path)[0][1].tolist() == [5.0]


@pytest.mark.parametrize("name", ["mlp", "transformer_lm", "dense_bf16"])
def test_a_loop_takes_over_the_step_slots_and_history_of_trax(tmp_path, name):
    folder = shutil.copytree(TRAX / name, tmp_path / "run")
    model, optimizer, x = recorded(name)
    loop = loop_on(folder, model, optimizer, x)
    assert loop.step == json.loads((folder / "expected.json").read_text())["step"]
    slots = side_file(folder / "model.opt_slots0.npy.gz")
    assert_trees_equal(optimizer.slots, slots)
    assert loop.history.get("train", "training/loss")[0][0] == 1

    loop.run(2)
    assert loop_on(folder, *recorded(name)).step == loop.step
    assert (folder / "model.pkl.gz").read_bytes() == (TRAX / name / "model.pkl.gz").read_bytes()


def test_the_step_after_the_last_of_trax_is_adams_seventh(tmp_path):
    folder = shutil.copytree(TRAX / "mlp", tmp_path / "run")
    model, optimizer, x = recorded("mlp")
    loop = loop_on(folder, model, optimizer, x)
    g = 2 * np.asarray(model(x)).sum(0) / 12  # For the last bias, whose slots come last.
    m, v = side_file(folder / "model.opt_slots0.npy.gz")[-2:]
    m, v = (0.9 * m + 0.1 * g) / (1 - 0.9**8), (0.999 * v + 0.001 * g**2) / (1 - 0.999**8)
    bias = side_file(folder / "model.weights.npy.gz")[-1]
    loop.run(1)
    assert_allclose(model.weights[3][1], (1 - 1e-5) * bias - 0.05 * m / (v**0.5 + 1e-5), atol=1e-5)


@pytest.mark.parametrize("optimizer", [optimizers.Momentum(), optimizers.SGD()])
def test_the_slots_of_another_optimizer_are_refused(tmp_path, optimizer):
    folder = shutil.copytree(TRAX / "mlp", tmp_path / "run")
    with pytest.raises(CheckpointError, match="8 arrays of slots"):
        loop_on(folder, models.MLP((4, 3)), optimizer, X)


def test_the_file_of_trax_s_trainer_resumes_with_the_old_positional_table(tmp_path):
    table = np.arange(8, dtype=np.float32).reshape(1, 4, 2)
    content = {"step": 9, "flat_weights": [table], "flat_state": [], "slots": [(table, 2 * table)]}
    (tmp_path / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(content, protocol=3)))
    layer, optimizer = tl.PositionalEncoding(4), optimizers.Adam()
    assert loop_on(tmp_path, layer, optimizer, table).step == 9
    assert_array_equal([layer.weights, *optimizer.slots[0]], [table[0], table[0], 2 * table[0]])


def test_going_on_in_the_format_of_trax_leaves_one_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "default_suffix", ".pkl.gz")
    folder = shutil.copytree(TRAX / "mlp", tmp_path / "run")
    loop = loop_on(folder, *recorded("mlp"))
    loop.run(1)
    assert [path.name for path in folder.glob("model*")] == ["model.pkl.gz"]
    content = unpickle_as_trax_would(folder / "model.pkl.gz")
    assert content["step"] == 7
    assert_array_equal(content["slots_per_task"][0][3], loop.tasks[0].optimizer.slots[3])


def test_the_name_of_trax_finds_what_a_loop_wrote(tmp_path):
    loop = loop_on(tmp_path, tl.Dense(2), optimizers.SGD(), X)
    loop.run(1)
    weights, _ = tl.Dense(2).init_from_file(tmp_path / "model.pkl.gz")
    assert_array_equal(weights[0], loop.model.weights[0])
