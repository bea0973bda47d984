"""An encoder and a decoder with attention, which turn '3 March 1999' into '1999-03-03'."""

import datetime

import numpy as np

from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask, decoding, lr_schedules

EOS = 1
rng = np.random.default_rng(0)


def encode(text):
    return np.array([*text.encode(), EOS], np.int32)


def dates(_=None):
    while True:
        day = datetime.date(1950, 1, 1) + datetime.timedelta(int(rng.integers(30_000)))
        yield encode(f"{day.day} {day:%B %Y}"), encode(day.isoformat())


batches = data.Serial(dates, data.PadToLength({0: 18}), data.Batch(32), data.AddLossWeights())
model = models.Transformer(
    128,
    d_model=32,
    d_ff=64,
    n_encoder_layers=1,
    n_decoder_layers=1,
    n_heads=4,
    max_len=32,
    dropout=0.0,
)
schedule = lr_schedules.warmup_cosine(50, 0.01, total_steps=600)
loop = Loop(
    model,
    TrainTask(batches(), tl.WeightedCategoryCrossEntropy(), optimizers.Adam(), schedule),
    eval_tasks=EvalTask(batches(), [tl.SequenceAccuracy()], n_eval_batches=4),
    random_seed=0,
)
loop.run(600)

source = "14 July 1989"
beams = decoding.beam_search(
    model.with_mode("predict"), encode(source)[None], eos_id=EOS, max_length=11
)
translations = [bytes(ids[0].tolist()).decode().rstrip(chr(EOS)) for ids, _ in beams]
for translation, (_, score) in zip(translations, beams, strict=True):
    print(f"{source} -> {translation}, with probability {np.exp(score[0]):.3f}")
