from functools import partial

import numpy as np
import pytest
from decoding.helpers import language_model, running_sum
from helpers import with_random_weights

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.decoding.text import sample_text
from stackwise.fastmath import numpy as fnp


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


def ascii_model(*layers):
    only_letters = tl.Fn("Letters", lambda x: fnp.where(abs(np.arange(256) - 109) < 13, x, -1e9))
    model = tl.Serial(tl.ShiftRight(), tl.Embedding(256, 8), layers, tl.Dense(256), only_letters)
    return with_random_weights(model, np.zeros((1, 8), np.int32)).with_mode("eval")


def likeliest_after(model, text):
    window = np.array([list(text.encode().ljust(8))], np.int32)
    return chr(model(window)[0, len(text)].argmax())


@pytest.mark.parametrize("prompt", ["", "ab", "a prompt that is too long"])
def test_text_stays_within_the_positions_of_training(prompt, on_numpy):
    model = ascii_model(tl.PositionalEncoding(max_len=99), tl.CausalAttention(8))
    text = prompt + "".join(sample_text(model, prompt, 21, 0.0, seed=0))
    start = 0 if len(prompt) < 8 else len(prompt) - 6
    for i in range(len(prompt), len(prompt) + 21):
        start = start if i - start < 8 else i - 6
        assert text[i] == likeliest_after(model, text[start:i])
    assert len(text) == len(prompt) + 21


@pytest.mark.parametrize("mixer", [running_sum, tl.Rotate, partial(tl.LocallyConnected1d, 8, 1)])
def test_text_from_a_model_that_cannot_predict_comes_from_whole_passes(mixer, on_numpy):
    model, expected = ascii_model(mixer()), "ab"
    for _ in range(12):
        expected += likeliest_after(model, expected[-7:])
    assert "ab" + "".join(sample_text(model, "ab", 12, 0.0, seed=0)) == expected


@pytest.mark.parametrize("prompt", ["ab", "a prompt that is too long"])
def test_a_next_token_model_goes_on_beyond_its_positions(prompt, on_numpy):
    only_letters = tl.Fn("Letters", lambda x: fnp.where(abs(np.arange(256) - 109) < 13, x, -1e9))
    llama = models.Llama(256, d_model=8, d_ff=8, n_layers=1, n_heads=1, max_len=8, mode="eval")
    model = with_random_weights(tl.Serial(llama, only_letters), np.zeros((1, 8), np.int32))
    text = prompt + "".join(sample_text(model, prompt, 21, 0.0, seed=0))
    start = 0
    for i in range(len(prompt), len(prompt) + 21):
        start = start if i - start <= 8 else i - 6
        assert ord(text[i]) == model(np.array([list(text[start:i].encode())]))[0, -1].argmax()
    assert len(text) == len(prompt) + 21
