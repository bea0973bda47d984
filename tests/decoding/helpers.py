"""What the tests of `stackwise.decoding` share."""

import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.fastmath import numpy as fnp
from stackwise.supervised import decoding

PROMPT = np.array([[3, 4], [9, 2]], np.int32)


def language_model(vocab_size=20, max_len=16):
    model = models.TransformerLM(vocab_size, 8, 8, 1, 2, max_len=max_len, mode="eval")
    model.init(shapes.ShapeDtype((1, max_len), np.int32))
    return model


def greedy(model, max_length=5, **options):
    return decoding.autoregressive_sample(
        model, PROMPT, 2, temperature=0.0, eos_id=-1, max_length=max_length, **options
    )


def running_sum():
    return tl.Fn("RunningSum", lambda x: fnp.cumsum(x, axis=1))
