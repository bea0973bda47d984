"""Every model gives the same numbers step by step as on the whole sequence, and in any view."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import with_random_weights
from numpy.testing import assert_allclose

from stackwise import fastmath, models, shapes
from stackwise import layers as tl

SOURCE = np.array([[3, 1, 4, 1], [2, 6, 0, 0]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5, 2], [2, 6, 5, 3, 5, 1]], np.int32)
KEY = np.array([0, 5], np.uint32)

SIZES = {"d_model": 4, "d_ff": 6, "n_heads": 2, "max_len": 8}
ONE = {"vocab_size": 7, "n_layers": 1, **SIZES}
TWO = {**ONE, "n_layers": 2}
PAIR = {"input_vocab_size": 7, "n_encoder_layers": 1, "n_decoder_layers": 1, **SIZES}
REFORMER = {**TWO, "d_attention_key": 3, "d_attention_value": 2}
CHUNKS = {"attention_chunk_size": 1, "ff_chunk_size": 2, "ff_use_sru": (1, 3)}
AXIAL = {"pos_type": "axial", "pos_axial_shape": (2, 4), "pos_d_axial_embs": (1, 3)}
LOCAL = partial(tl.SelfAttention, chunk_len=2, n_chunks_before=1)
LSH = partial(tl.LSHSelfAttention, chunk_len=3, predict_mem_len=8)

MODELS = {
    "GPT2": partial(models.GPT2, **ONE),
    "Llama": partial(models.Llama, **ONE, n_kv_heads=1),
    "modern Llama": partial(models.Llama, **TWO, has_value_residual=True, convolution_size=3),
    "RNNLM": partial(models.RNNLM, 7, 4),
    "RNNLM of GRUs": partial(models.RNNLM, 7, 4, 1, tl.GRUCell, 1),
    "GRULM": partial(models.GRULM, 7, 4, 2),
    "LSTMSeq2SeqAttn": partial(models.LSTMSeq2SeqAttn, 7, 7, 4, 1, 1),
    "TransformerLM": partial(models.TransformerLM, **ONE),
    "TransformerDecoder": partial(models.TransformerDecoder, **ONE),
    "Transformer": partial(models.Transformer, **PAIR),
    "ReZeroTransformerLM": partial(models.ReZeroTransformerLM, **ONE),
    "ReZeroTransformerDecoder": partial(models.ReZeroTransformerDecoder, **ONE),
    "ReZeroTransformer": partial(models.ReZeroTransformer, **PAIR),
    "SkippingTransformerLM": partial(models.SkippingTransformerLM, **TWO),
    "LayerDropTransformerLM": partial(models.LayerDropTransformerLM, **TWO),
    "EveryOtherLayerDropTransformerLM": partial(
        models.EveryOtherLayerDropTransformerLM, **TWO, eval_skip_fraction=0.5
    ),
    "ConfigurableTransformerLM": partial(
        models.ConfigurableTransformerLM, **ONE, **CHUNKS, pos_type="sin-cos"
    ),
    "ConfigurableTransformer": partial(models.ConfigurableTransformer, **PAIR, **CHUNKS),
    "ConfigurableTransformer in chunks": partial(
        models.ConfigurableTransformer,
        **PAIR,
        encoder_attention_type=LSH,
        encoder_decoder_attention_type=LOCAL,
    ),
    "ReformerLM": partial(models.ReformerLM, **{**REFORMER, "n_layers": 1}),
    "ReformerLM with LSH": partial(
        models.ReformerLM, **REFORMER, **CHUNKS, **AXIAL, attention_type=[LOCAL, LSH]
    ),
    "Reformer": partial(models.Reformer, **PAIR, **AXIAL, exact_cross_attention=True),
}


def inputs_for(model, ids):
    return (SOURCE, ids) if model.n_in == 2 else ids


def ready(name, mode):
    model = MODELS[name](mode=mode)
    return with_random_weights(model, inputs_for(model, IDS))


def outputs_of(model, pieces, transform=lambda f: f):
    step, state, outputs = transform(model.pure_fn), model.state, []
    for ids in pieces:
        result, state = step(inputs_for(model, ids), model.weights, state, KEY)
        outputs.append(jax.tree.leaves(result)[0])
    return np.concatenate(outputs, axis=1)


def as_fed(name):
    """In predict mode the caller does the shifting, for the models that have any."""
    return (
        IDS
        if name.endswith(("Decoder", "GPT2", "Llama"))
        else np.pad(IDS, [(0, 0), (1, 0)])[:, :-1]
    )


def check_predicting(name, by_view, transform):
    model = ready(name, "train")
    with fastmath.use_backend("numpy"):
        expected = outputs_of(model.with_mode("eval"), [IDS])
    predicting = model.with_mode("predict") if by_view else ready(name, "predict")
    got = outputs_of(predicting, np.split(as_fed(name), [4, 5], axis=1), transform)
    assert_allclose(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("by_view", [True, False], ids=["view", "built"])
@pytest.mark.parametrize("name", MODELS)
def test_steps_match_the_whole_sequence(name, by_view):
    with fastmath.use_backend("numpy"):
        check_predicting(name, by_view, lambda f: f)


@pytest.mark.parametrize("by_view", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_compiled_steps_match_the_whole_sequence(name, by_view):
    check_predicting(name, by_view, jax.jit)


@pytest.mark.parametrize("name", MODELS)
def test_an_eval_view_equals_a_model_built_in_eval_mode(name):
    with fastmath.use_backend("numpy"):
        viewed = outputs_of(ready(name, "train").with_mode("eval"), [IDS])
        assert_allclose(viewed, outputs_of(ready(name, "eval"), [IDS]), atol=1e-6)


@pytest.mark.parametrize("name", [name for name in MODELS if "LM" in name])
def test_the_first_axis_of_every_cache_starts_with_the_batch(name):
    def swap_examples(cache):
        return np.roll(cache, len(cache) // 2, axis=0) if np.ndim(cache) else cache

    with fastmath.use_backend("numpy"):
        model, ids = ready(name, "predict"), as_fed(name)
        model(ids[:, :5])
        swapped = jax.tree.map(swap_examples, model.state)
        expected = model(ids[:, 5:])[::-1]
        assert_allclose(model(ids[::-1, 5:], state=swapped), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Transformer", "ReZeroTransformer", "Reformer"])
def test_an_eval_view_of_a_predicting_model_remembers_no_source(name):
    with fastmath.use_backend("numpy"):
        view = ready(name, "predict").with_mode("eval")
        view((SOURCE[::-1], IDS))
        assert_allclose(outputs_of(view, [IDS]), outputs_of(ready(name, "eval"), [IDS]), atol=1e-6)


def test_every_model_that_can_predict_is_covered():
    names = {name for name in models.__all__ if name[0].isupper() and "Encoder" not in name}
    for_images = {"DINOv2", "ImageClassifier", "ImageFeatures", "ResNet", "ViT"}
    others = {
        "T5",  # tests/interop/test_t5.py compares its steps with the whole pass.
        "BagOfTokens",
        "EmbeddingClassifier",
        "MLP",
        "NeuralGPU",
        "Resnet50",
        "TableModel",
        "WideResnet",
    }
    assert names - set(MODELS) == for_images | others


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("make", [models.Transformer, models.Transformer2])
@pytest.mark.parametrize("modes", [("eval", "predict"), ("predict", "predict")])
def test_an_encoder_decoder_in_predict_mode_loads_what_was_saved(make, modes, tmp_path):
    ids = np.array([[3, 1, 2]]), np.array([[0]])
    saved, loaded = (make(5, None, 4, 4, 1, 1, 2, max_len=8, mode=mode) for mode in modes)
    saved.init(shapes.signature(ids))
    saved.save_to_file(tmp_path / "model.safetensors")
    loaded.init_from_file(tmp_path / "model.safetensors", weights_only=True)
    assert_allclose(loaded(ids)[0], saved(ids)[0], atol=1e-6)
