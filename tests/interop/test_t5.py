"""T5, against transformers: live if it is installed, and always through one recorded model."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from stackwise import interop
from stackwise import layers as tl
from stackwise.decoding.best_sequences import best_sequences
from stackwise.errors import CheckpointError
from stackwise.supervised import decoding

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers" / "t5"
SOURCE, TARGET = np.random.default_rng(0).integers(2, 16, (2, 2, 14), np.int32)
SOURCE[0, 9:] = TARGET[1, 11:] = 0
SMALL = {"vocab_size": 16, "d_model": 8, "d_kv": 3, "d_ff": 6, "num_heads": 2, "num_layers": 2}
SMALL |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


def random_reference(has_own_head=False, **settings):
    """Returns a model of transformers. `RECORDED` is the one without arguments."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.T5Config(decoder_start_token_id=0, **SMALL | settings)
    model = transformers.T5ForConditionalGeneration(config)
    if has_own_head:
        model.lm_head = torch.nn.Linear(8, 16, bias=False)
    for weights in model.eval().requires_grad_(False).parameters():
        weights.normal_(0, 0.7)
    return model


def loaded_reference(folder, kind="T5ForConditionalGeneration"):
    model = getattr(pytest.importorskip("transformers"), kind).from_pretrained(folder)
    return model.eval().requires_grad_(False)


def inputs_for(source):
    ids = pytest.importorskip("torch").tensor(source).long()
    return {"input_ids": ids, "attention_mask": ids != 0}


def logits_of(reference, source=SOURCE, target=TARGET):
    labels = pytest.importorskip("torch").tensor(target).long()
    return reference(**inputs_for(source), labels=labels).logits.numpy()


def test_the_recorded_model_gives_its_logits_and_is_saved_as_it_came(tmp_path):
    model = pickle.loads(pickle.dumps(interop.from_pretrained(RECORDED)))
    logits, targets = tl.Accelerate(model)((SOURCE, TARGET))
    assert_allclose(logits, np.load(RECORDED / "logits.npy"), atol=1e-4)
    assert_array_equal(targets, TARGET)
    interop.save_pretrained(model, tmp_path)
    assert_equal(
        *(safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path, RECORDED))
    )


@pytest.mark.slow
def test_copies_of_the_table_must_be_equal(tmp_path):
    path = shutil.copytree(RECORDED, tmp_path / "t5") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    other = {"decoder.embed_tokens.weight": tensors["shared.weight"] + 1}
    safetensors.numpy.save_file(tensors | other, path)
    with pytest.raises(CheckpointError, match=r"different values for .*embed_tokens"):
        interop.from_pretrained(path.parent)


def test_each_search_agrees_with_the_whole_pass():
    model = interop.from_pretrained(RECORDED)
    whole = tl.Accelerate(model)
    greedy = decoding.generate(model, SOURCE, max_new_tokens=14, temperature=0, eos_id=None)
    assert_array_equal(whole((SOURCE, greedy))[0].argmax(-1), greedy)
    view = model.with_mode("predict")
    stepwise = decoding.beam_search(view, SOURCE, 2, 3, eos_id=99, max_length=14)[0]
    for ids, scores in (stepwise, best_sequences(model, SOURCE, 3, 14, eos_id=99)):
        log_probs = np.asarray(tl.LogSoftmax()(whole((SOURCE, ids))[0]))
        assert_allclose(np.take_along_axis(log_probs, ids[..., None], -1).sum((1, 2)), scores, 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the files hold different values")
@pytest.mark.parametrize(
    ("settings", "is_old"),
    [
        ({"feed_forward_proj": "gelu", "has_own_head": True}, False),
        ({"feed_forward_proj": "gated-silu", "tie_word_embeddings": False}, False),
        ({"feed_forward_proj": "gated-gelu", "has_own_head": True, "num_decoder_layers": 2}, True),
    ],
)
def test_heads_are_tied_and_scaled_as_in_transformers(settings, is_old, tmp_path):
    random_reference(num_layers=1, **settings).save_pretrained(tmp_path)
    if is_old:  # Like Flan-T5's.
        config = json.loads((path := tmp_path / "config.json").read_text())
        for key in ("scale_decoder_outputs", "dense_act_fn", "is_gated_act"):
            del config[key]
        path.write_text(json.dumps(config | {"tie_word_embeddings": False}))
    model, expected = interop.from_pretrained(tmp_path), logits_of(loaded_reference(tmp_path))
    assert_allclose(tl.Accelerate(model)((SOURCE, TARGET))[0], expected, atol=1e-4)
    interop.save_pretrained(model, tmp_path / "ours")
    assert_allclose(logits_of(loaded_reference(tmp_path / "ours")), expected, atol=1e-6)


@pytest.mark.slow
def test_the_encoder_stands_alone(tmp_path):
    interop.save_pretrained(model := interop.from_pretrained(RECORDED, head="embedding"), tmp_path)
    reference = loaded_reference(tmp_path, "T5EncoderModel")
    expected = reference(**inputs_for(SOURCE)).last_hidden_state.numpy()
    assert_allclose(interop.from_pretrained(tmp_path)(SOURCE), expected, atol=1e-4)
    assert_allclose(model(SOURCE), expected.mean(1, where=SOURCE[..., None] != 0), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_distances_fall_into_the_buckets_of_transformers(is_causal):
    torch = pytest.importorskip("torch")
    attention = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention
    for n_buckets, reach in [(32, 128), (32, 64), (64, 256), (128, 1024), (12, 81), (7, 20)]:
        layer = tl.DistanceBiases(1, n_buckets, reach, is_causal=is_causal)
        layer.weights = np.arange(n_buckets, dtype=np.float32)[:, None]
        offsets = torch.arange(-reach, 1 if is_causal else reach + 1)
        expected = attention._relative_position_bucket(offsets, not is_causal, n_buckets, reach)
        assert_array_equal(np.asarray(layer(()))[0, : len(offsets)], expected)


@pytest.mark.parametrize("key", ["pad_token_id", "decoder_start_token_id", "dense_act_fn"])
def test_other_settings_are_refused_by_name(key, tmp_path):
    path = shutil.copytree(RECORDED, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 3}))
    with pytest.raises(NotImplementedError, match=f"{key} is 3"):
        interop.from_pretrained(path.parent)
