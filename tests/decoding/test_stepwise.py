import numpy as np
import pytest
from decoding.helpers import PROMPT, greedy, language_model
from numpy.testing import assert_array_equal

from stackwise import layers as tl
from stackwise.supervised import decoding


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
