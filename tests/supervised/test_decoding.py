import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.supervised import decoding
from stackwise.supervised.text_sampling import sample_text

PROMPT = np.array([[3, 4], [9, 2]], np.int32)


def language_model(vocab_size=20, max_len=16):
    model = models.TransformerLM(vocab_size, 8, 8, 1, 2, max_len=max_len, mode="eval")
    model.init(shapes.ShapeDtype((1, max_len), np.int32))
    return model


def greedy(model, max_length=5, **options):
    return decoding.autoregressive_sample(
        model, PROMPT, 2, temperature=0.0, eos_id=-1, max_length=max_length, **options
    )


def test_decoding_repeats_and_agrees_with_whole_forward_passes():
    model = language_model()
    view = model.with_mode("predict")
    ids = greedy(view)
    assert_array_equal(model(np.concatenate([PROMPT, ids], axis=1)).argmax(-1)[:, 2:], ids)
    assert_array_equal(greedy(view), ids)
    assert_array_equal(greedy(model, eval_mode=True, eval_min_length=8), ids)


def test_a_compiled_model_still_says_when_it_runs_out_of_positions():
    with pytest.raises(tl.LayerError, match="max_len=4"):
        greedy(language_model(max_len=4).with_mode("predict"))


def test_decoding_outside_predict_mode_warns():
    with pytest.warns(UserWarning, match="with_mode"):
        greedy(language_model(), max_length=1)


def test_a_prompt_must_match_the_batch_size():
    with pytest.raises(ValueError, match="batch_size"):
        decoding.autoregressive_sample(tl.Relu(), PROMPT)


def test_text_goes_on_beyond_the_context_and_decodes_split_characters():
    cycle = "aé€".encode()
    following = np.zeros(256, np.int32)
    following[list(cycle)] = list(cycle[1:] + cycle[:1])
    table = 50 * np.eye(256, dtype=np.float32)[following]
    model = tl.Serial(tl.ShiftRight(), tl.Embedding(256, 256, kernel_initializer=lambda *_: table))
    model.init(shapes.ShapeDtype((2, 4), np.int32))
    assert "".join(sample_text(model, "long prompt a", 12, 1.0, seed=0)) == "é€aé€a"


def test_text_needs_a_byte_level_model():
    with pytest.raises(ValueError, match=r"maps int32\[1,16\] to float32\[1,16,20\]"):
        sample_text(language_model(), "", 1, 1.0, seed=0)
