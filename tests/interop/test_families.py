"""Tests the registry and the mappings with a family of image classifiers that is defined here."""

import json
import random

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from stackwise import interop, shapes
from stackwise import layers as tl
from stackwise.distributed import to_host
from stackwise.errors import CheckpointError
from stackwise.interop.families import FAMILIES
from stackwise.interop.families.family import Family
from stackwise.interop.families.mapping import TRANSPOSED, Entry, Part, Tensor, Transform, linear

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 5, 5, 3)).astype(np.float32)
SHAPES = {
    "net.conv.weight": (4, 3, 1, 1),
    "net.norm.weight": (4,),
    "net.norm.bias": (4,),
    "net.norm.running_mean": (4,),
    "net.norm.running_var": (4,),
    "net.fused.weight": (8, 4),
    "head.weight": (4, 4),
    "head.bias": (4,),
}
TENSORS = {name: RNG.uniform(0.5, 2, shape).astype(np.float32) for name, shape in SHAPES.items()}
TENSORS["net.norm.num_batches_tracked"] = np.array(7, np.int64)

KERNEL = Transform(lambda x: x.transpose(2, 3, 1, 0), lambda x: x.transpose(3, 2, 0, 1))
STATISTIC = Transform(lambda x: x.reshape(1, 1, 1, -1), np.ravel)
COUNT = Transform(np.asarray, lambda x: x.astype(np.int64))
ENTRIES = {
    "conv": Entry("Tiny/0.Conv", Tensor("net.conv.weight", KERNEL)),
    "norm": Entry(
        "Tiny/1.BatchNorm",
        weights=(Tensor("net.norm.bias"), Tensor("net.norm.weight")),
        state=(
            Tensor("net.norm.running_mean", STATISTIC),
            Tensor("net.norm.running_var", STATISTIC),
            Tensor("net.norm.num_batches_tracked", COUNT),
        ),
    ),
    # The first layer has the tensor's second half, so that no order can stand in for the paths.
    "first": Entry("Tiny/3.Dense_4", Tensor("net.fused.weight", TRANSPOSED, Part(1, 2, axis=0))),
    "second": Entry("Tiny/4.Dense_4", Tensor("net.fused.weight", TRANSPOSED, Part(0, 2, axis=0))),
    "head": Entry("Tiny/5.Dense_*", linear("head", has_bias=True)),
}


class TinyFamily(Family):
    optional_prefix = "net."
    ignored_tensors = ("*.position_ids",)
    entries = tuple(ENTRIES.values())

    @property
    def has_head(self):
        return self.config["architectures"] == ["TinyClassifier"]

    def build(self, dropout):
        return tl.Serial(
            tl.Conv(4, (1, 1), use_bias=False),
            tl.BatchNorm(),
            tl.Mean(axis=(1, 2)),
            [tl.Dense(4, use_bias=False) for _ in range(2)],
            tl.Dense(4) if self.has_head else [],
            tl.Dropout(dropout),
            name="Tiny",
        )

    def input_signature(self):
        return shapes.ShapeDtype((1, 1, 1, self.config["num_channels"]))

    def mapping(self):
        return [entry for entry in self.entries if self.has_head or entry != ENTRIES["head"]]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "tiny", TinyFamily)


def write_model(folder, tensors=TENSORS, architecture="TinyClassifier"):
    folder.mkdir(exist_ok=True)
    config = {"model_type": "tiny", "num_channels": 3, "architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def saved_tensors(model, folder):
    interop.save_pretrained(model, folder)
    return safetensors.numpy.load_file(folder / "model.safetensors")


def expected_features():
    net = {name.removeprefix("net."): x for name, x in TENSORS.items()}
    x = IMAGES @ net["conv.weight"][:, :, 0, 0].T
    x = (x - net["norm.running_mean"]) / np.sqrt(net["norm.running_var"] + 1e-5)
    x = (x * net["norm.weight"] + net["norm.bias"]).mean(axis=(1, 2))
    return x @ net["fused.weight"][4:].T @ net["fused.weight"][:4].T


@pytest.mark.parametrize("seed", range(3))
def test_a_new_family_loads_and_round_trips_with_its_entries_in_any_order(
    seed, tmp_path, monkeypatch
):
    entries = random.Random(seed).sample(TinyFamily.entries, len(ENTRIES))
    monkeypatch.setattr(TinyFamily, "entries", entries)
    model = interop.from_pretrained(write_model(tmp_path / "theirs"))
    expected = expected_features() @ TENSORS["head.weight"].T + TENSORS["head.bias"]
    assert_allclose(model.with_mode("eval")(IMAGES), expected, rtol=1e-5)
    saved = saved_tensors(model, tmp_path / "ours")
    assert saved.keys() == TENSORS.keys()
    for name, tensor in TENSORS.items():
        assert_array_equal(saved[name], tensor, strict=True)


def test_saving_keeps_the_statistics_that_training_changed(tmp_path):
    model = interop.from_pretrained(write_model(tmp_path / "theirs"))
    model(IMAGES)
    assert saved_tensors(model, tmp_path / "ours")["net.norm.num_batches_tracked"] == 8
    assert_equal(to_host(interop.from_pretrained(tmp_path / "ours").state), to_host(model.state))


def test_the_config_chooses_the_head_and_files_may_lack_the_prefix_or_have_ignored_tensors(
    tmp_path,
):
    body = {name.removeprefix("net."): x for name, x in TENSORS.items() if "head" not in name}
    write_model(tmp_path, body | {"conv.position_ids": np.arange(3)}, "TinyModel")
    model = interop.from_pretrained(tmp_path)
    assert_allclose(model.with_mode("eval")(IMAGES), expected_features(), rtol=1e-5)


FAULTY_MAPPINGS = {
    "missing layer": ({"conv": None}, "no tensor for weights of Tiny/0.Conv"),
    "missing array": (
        {"head": Entry("Tiny/5.Dense_4", (Tensor("head.weight"),))},
        r"no tensor for weights\[1\] of Tiny/5.Dense_4",
    ),
    "missing state": (
        {"norm": ENTRIES["norm"]._replace(state=())},
        r"no tensor for state\[0\] of Tiny/1.BatchNorm",
    ),
    "doubled": (
        {"again": Entry("*.Conv", Tensor("other"))},
        "two tensors for weights of Tiny/0.Conv: net.conv.weight and other",
    ),
    "misspelt": (
        {"conv": ENTRIES["conv"]._replace(path="Tiny/0.Cnov")},
        "'Tiny/0.Cnov' matches no layer",
    ),
    "layer without arrays": (
        {"mean": Entry("Tiny/2.Mean", Tensor("other"))},
        "'Tiny/2.Mean' matches no layer that has arrays",
    ),
    "ambiguous": (
        {"first": ENTRIES["first"]._replace(path="*.Dense_4")},
        "matches both Tiny/3.Dense_4 and Tiny/4.Dense_4",
    ),
    "no such array": (
        {"head": Entry("Tiny/5.Dense_4", linear("head", has_bias=False))},
        r"gives head.weight to weights of Tiny/5.Dense_4, .* only weights\[0\], weights\[1\]",
    ),
    "tensor used twice": (
        {"conv": Entry("Tiny/0.Conv", Tensor("head.weight"))},
        "all of head.weight exactly once, .* Tiny/0.Conv; .* Tiny/5.Dense_4",
    ),
    "part used twice": (
        {"second": ENTRIES["first"]._replace(path="Tiny/4.Dense_4")},
        "all of net.fused.weight exactly once",
    ),
    "part unused": (
        {"second": Entry("Tiny/4.Dense_4", Tensor("other"))},
        "all of net.fused.weight exactly once",
    ),
}


@pytest.mark.parametrize(("changes", "message"), FAULTY_MAPPINGS.values(), ids=FAULTY_MAPPINGS)
def test_a_faulty_mapping_is_refused(changes, message, tmp_path, monkeypatch):
    entries = [entry for entry in (ENTRIES | changes).values() if entry is not None]
    monkeypatch.setattr(TinyFamily, "entries", entries)
    with pytest.raises(ValueError, match=message):
        interop.from_pretrained(write_model(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("head.bias", np.zeros(4, np.int8), r"head.bias gives int8\[4\], .* floats \[4\]"),
        ("net.norm.num_batches_tracked", np.array(0.5), r"needs integers \[\]"),
    ],
)
def test_a_tensor_with_the_wrong_kind_of_number_is_refused(name, tensor, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        interop.from_pretrained(write_model(tmp_path, TENSORS | {name: tensor}))
