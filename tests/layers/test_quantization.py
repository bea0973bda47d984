"""Weights in 8 bits, against the same model with its matrices rounded by hand."""

import pickle

import numpy as np
import pytest
from helpers import assert_trees_equal, leaves, losses_of, make_loop, with_random_weights
from numpy.testing import assert_allclose

from stackwise import fastmath, models, optimizers, shapes
from stackwise import layers as tl

IDS = np.arange(18, dtype=np.int32).reshape(2, 9) % 11


def gpt():
    return models.GPT2(11, d_model=8, d_ff=12, n_layers=1, n_heads=2, max_len=9)


def rounded(w, axis):
    step = np.abs(w).max(axis, keepdims=True) / 127
    return np.round(w / step) * step


def test_it_computes_with_each_matrix_rounded(backend):
    model, reference = (with_random_weights(gpt(), IDS) for _ in range(2))
    before, quantized = leaves(model.weights), tl.with_quantized(model)
    for layer in tl.find_layers(reference, tl.Dense).values():
        layer.weights = rounded(layer.weights[0], 0), layer.weights[1]
    reference.sublayers[0].weights = rounded(reference.sublayers[0].weights, 1)

    assert_allclose(quantized(IDS), reference(IDS), atol=1e-3)
    assert np.abs(np.asarray(quantized(IDS)) - np.asarray(model(IDS))).max() > 1e-2
    assert_trees_equal(model.weights, before)
    narrow = [np.asarray(w) for w in fastmath.tree_leaves(quantized.weights)]
    # The tied table is there once, and only the positions' table is still wide.
    assert [w.shape for w in narrow if w.ndim == 2 and w.dtype != np.int8] == [(9, 8)]
    assert [w.shape for w in narrow].count((11, 8)) == 1


def test_a_unit_of_zeros_stays_zero_and_nan_stays_nan():
    layer = tl.Dense(3, use_bias=False)
    layer.weights = np.float32([[0, 1, np.nan], [0, -0.5, 1]])
    assert_allclose(tl.with_quantized(layer)(np.ones((1, 2), "f")), [[0, 0.5, np.nan]], atol=0.01)


def test_a_summary_says_which_layers_are_narrow():
    model = tl.with_quantized(tl.Serial(tl.Dense(3), tl.LayerNorm()))
    dense, norm = str(model.summary(shapes.ShapeDtype((1, 2)))).splitlines()[-4:-2]
    assert "Dense_3 (int8, frozen)" in dense
    assert "LayerNorm  " in norm


def test_it_can_be_saved_loaded_and_pickled(tmp_path):
    model = tl.with_quantized(with_random_weights(gpt(), IDS))
    model.save_to_file(tmp_path / "model.safetensors")
    loaded = tl.with_quantized(gpt())
    loaded.init_from_file(tmp_path / "model.safetensors", input_signature=shapes.signature(IDS))
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert_trees_equal(other(IDS), model(IDS))


def test_adapters_train_around_it_and_it_keeps_its_bits():
    model = tl.with_lora(tl.with_quantized(with_random_weights(gpt(), IDS, 0.3)), rank=2)
    integers = [w for w in leaves(model.weights) if w.dtype == np.int8]
    loop = make_loop(model, [(IDS[:, :-1], IDS[:, 1:])], tl.CategoryCrossEntropy())
    losses = losses_of(loop, 10)
    assert losses[-1] < losses[0] - 0.1
    assert_trees_equal([w for w in leaves(model.weights) if w.dtype == np.int8], integers)
    with pytest.raises(ValueError, match="cannot be merged into quantized weights"):
        tl.with_lora_merged(model)


def test_its_integers_cannot_be_trained():
    model = tl.unfreeze(tl.with_quantized(with_random_weights(gpt(), IDS)))
    with pytest.raises(ValueError, match=r"Embedding_11_8 has int8 weights.*Freeze"):
        make_loop(model, [(IDS, IDS + 1)], tl.CategoryCrossEntropy(), optimizers.SGD())


def test_another_quantization_is_refused():
    with pytest.raises(ValueError, match="quantize must be 'int8'; got 'int4'"):
        tl.with_quantized(gpt(), "int4")
