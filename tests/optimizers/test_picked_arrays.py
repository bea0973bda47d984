"""Selectors of arrays in training: frozen ones, those without decay, and parts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise.errors import CheckpointError
from stackwise.optimizers import SGD, AdamW, Momentum, Partition
from stackwise.rewriting import Rewritten
from tests.helpers import Hooks, X, assert_trees_equal, make_loop, with_random_weights


@pytest.fixture(autouse=True)
def _scan_few_blocks(monkeypatch):
    monkeypatch.setattr("stackwise.rewriting.repeats.MIN_BLOCKS", 2)


def blocks(n):
    return with_random_weights(tl.Serial([tl.Dense(4) for _ in range(n)]), X, scale=0.5)


def on_host(model):
    return {name: np.asarray(w) for name, w in model.named_weights().items()}


def changed(model, before):
    return [name for name, w in on_host(model).items() if (w != before[name]).any()]


def test_frozen_arrays_keep_their_bits_and_have_no_slots_in_scans():
    model = tl.freeze(blocks(4), ["0/bias", "1/bias", "2/kernel", "3/kernel"])
    assert Rewritten(model).has_scans
    before, loop = on_host(model), make_loop(model, optimizer=Momentum(0.1))
    loop.run(2)
    trained = list(model.named_weights(["0/kernel", "1/kernel", "2/bias", "3/bias"]))
    assert changed(model, before) == trained
    slots = loop.tasks[0].optimizer.slots
    assert [name for name, x in zip(before, slots, strict=True) if len(x)] == trained


def test_what_a_callback_freezes_and_assigns_survives_a_resume(tmp_path):
    def edit(loop, step):
        if step == 2:
            tl.freeze(loop.model, "*/bias").named_weights()["*/bias"] = np.arange(4)

    def loop_in(folder):
        options = {"output_dir": tmp_path / folder, "callbacks": [Hooks(on_step_end=edit)]}
        return make_loop(blocks(1), optimizer=Momentum(0.1), **options)

    whole = loop_in("whole")
    whole.run(5)
    loop_in("parts").run(3)
    resumed = loop_in("parts")
    resumed.run(2)
    assert_array_equal(resumed.model.weights[0][1], np.arange(4))
    assert_trees_equal(resumed.model.weights, whole.model.weights)


def test_a_run_does_not_resume_with_other_arrays_frozen(tmp_path):
    def loop_with(frozen):
        return make_loop(tl.freeze(blocks(1), frozen), optimizer=Momentum(0.1), output_dir=tmp_path)

    loop_with("*/bias").run(1)
    assert loop_with("*/bias").step == 1
    with pytest.raises(CheckpointError, match="trained other weights"):
        loop_with("*/kernel")


def test_the_biases_of_a_quantized_model_can_be_trained():
    model = tl.unfreeze(tl.with_quantized(blocks(1)), "*/bias")
    before = on_host(model)
    make_loop(model, optimizer=SGD(0.1)).run(1)
    assert changed(model, before) == ["Serial/0.Dense_4/bias"]


@pytest.mark.parametrize("no_decay", ["*/bias", ["0/bias", "1"]])
def test_arrays_are_spared_from_decay(no_decay):
    model = blocks(2)
    before, spared = on_host(model), model.named_weights(no_decay)
    optimizer = AdamW(0.5, weight_decay=0.2, eps=1e30, no_decay=no_decay)  # Only decay is left.
    make_loop(model, optimizer=optimizer).run(2)
    for name, w in on_host(model).items():
        assert_allclose(w, before[name] * (1 if name in spared else 0.81), rtol=1e-6)


def test_sparing_arrays_needs_their_names():
    optimizer = AdamW(no_decay="*/bias")
    with pytest.raises(ValueError, match="needs the model's paths"):
        optimizer.tree_update(0, X, X, *optimizer.tree_init(X))


def test_a_partition_divides_a_layers_arrays():
    model = blocks(2)
    before = on_host(model)
    make_loop(model, optimizer=Partition({"*/bias": SGD(0.1), "1": Momentum(0.1)})).run(1)
    assert changed(model, before) == list(before)[1:]
