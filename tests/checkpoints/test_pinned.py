"""Format 2, which leaves out the frozen weights of a pinned pretrained model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from chats import publish
from helpers import assert_trees_equal
from numpy.testing import assert_equal

from stackwise import distributed, fastmath, interop, optimizers, shapes
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError, formats
from stackwise.checkpoints.pinned import pin
from stackwise.checkpoints.record import read_record
from stackwise.supervised import Loop, TrainTask

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers" / "llama"
REFUSAL = r"leaves out the frozen weights of me/base, but .*revision='abc'"


def body(scale=1.0):
    """Returns two layers as a loader gives them."""
    model = tl.Serial(tl.Dense(4), tl.Dense(4))
    model.init(shapes.signature(X), fastmath.random.get_prng(0))
    model.weights = fastmath.nested_map(lambda w: w * scale, model.weights)
    pin(fastmath.tree_leaves(model.weights), "me/base", "abc")
    return model


def with_head(body):
    return tl.Serial(tl.freeze(body), tl.Dense(4))


def loop_of(model, folder, optimizer=None, **options):
    task = TrainTask([(X, X, np.ones_like(X))], tl.L2Loss(), optimizer or optimizers.Adam(0.1))
    return Loop(model, task, output_dir=folder, random_seed=0, **options)


def saved(folder):
    """Returns the file's format, and the layers whose weights it holds."""
    with safetensors.safe_open(folder / "model.safetensors", "np") as file:
        names = [name.split("/")[1] for name in file.keys() if name.startswith("weights/")]  # noqa: SIM118
        return file.metadata()["stackwise_format"], sorted(set(names))


@pytest.fixture
def trained(tmp_path):
    loop = loop_of(with_head(body()), tmp_path, optimizers.MovingAverage(optimizers.Adam(0.1)))
    loop.run(2)
    return loop


def test_the_base_is_named_and_comes_from_the_model(trained, tmp_path):
    assert saved(tmp_path) == ("2", ["1"])
    base = read_record(tmp_path / "model.safetensors").base
    assert base.models == [{"name": "me/base", "revision": "abc"}]
    for averaged, expected in [(False, trained.model), (True, trained.eval_model)]:
        model = with_head(body())
        model.init_from_file(tmp_path, input_signature=X, averaged=averaged)
        assert_trees_equal(model.weights, expected.weights)


def test_other_weights_or_none_are_refused_and_the_run_stays(trained, tmp_path):
    content = (tmp_path / "model.safetensors").read_bytes()
    for make in (lambda: body(-1.0), lambda: tl.Serial(tl.Dense(4), tl.Dense(4))):
        for load in (lambda x: x.init_from_file(tmp_path), lambda x: loop_of(x, tmp_path)):
            before = (model := with_head(make())).weights
            with pytest.raises(CheckpointError, match=REFUSAL):
                load(model)
            assert_trees_equal(model.weights, before)
    with pytest.raises(CheckpointError, match=r"Dense_4 has other weights"):
        with_head(body(-1.0)).init_from_file(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == content


@pytest.mark.parametrize("options", [{}, {"n_devices": 2, "sharding": distributed.FullyShard()}])
def test_resuming_has_the_same_bits(options, tmp_path):
    loop_of(with_head(body()), tmp_path / "straight", **options).run(3)
    (first := loop_of(with_head(body()), tmp_path / "resumed", **options)).run(1)
    loop_of(first.model, tmp_path / "resumed", **options).run(1)
    assert saved(tmp_path / "resumed") == ("2", ["1"])
    loop_of(with_head(body()), tmp_path / "resumed", **options).run(1)
    one, other = (read_record(tmp_path / x / "model.safetensors") for x in ("straight", "resumed"))
    assert_equal(one.trees, other.trees)
    assert one.base == other.base


def test_frozen_weights_that_were_changed_are_kept(tmp_path):
    model = with_head(body())
    first, second = model.sublayers[0].sublayers
    first.weights = fastmath.nested_map(lambda w: w + 1, first.weights)
    (loop := loop_of(model, tmp_path)).run(1)
    assert saved(tmp_path) == ("2", ["0.0", "1"])
    tl.unfreeze(second)
    loop.run(1)
    tl.freeze(second)
    loop.run(1)
    assert saved(tmp_path) == ("1", ["0.0", "0.1", "1"])


def test_a_models_own_file_and_traxs_format_have_everything(trained, tmp_path, monkeypatch):
    trained.model.save_to_file(tmp_path / "whole.safetensors")
    monkeypatch.setattr(formats, "default_suffix", ".pkl.gz")
    trained.save_checkpoint("whole")
    for name in ("whole.safetensors", "whole.pkl.gz"):
        model = tl.Serial(tl.Serial(tl.Dense(4), tl.Dense(4)), tl.Dense(4))
        model.init_from_file(tmp_path / name)
        assert_trees_equal(model.weights, trained.model.weights)


@pytest.mark.parametrize(
    "narrow",
    [
        {},
        pytest.param({"quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_only_a_model_from_the_hub_is_left_out(narrow, tmp_path, monkeypatch):
    publish(monkeypatch, folder := shutil.copytree(RECORDED, tmp_path / ("a" * 40)))
    ids = np.arange(8, dtype=np.int32).reshape(2, 4)
    for source, version in [("me/llama", "2"), (folder, "1")]:
        model = tl.with_lora(interop.from_pretrained(source, **narrow), "*.Queries", rank=1)
        task = TrainTask([(ids, ids + 1)], tl.CategoryCrossEntropy(), optimizers.SGD())
        Loop(model, task, output_dir=tmp_path / version).save_checkpoint()
        found, layers = saved(tmp_path / version)
        assert (found, len(layers) == 4) == (version, version == "2")
