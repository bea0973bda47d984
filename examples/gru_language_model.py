"""A GRU language model on the bytes of the Python manual, which then continues a prompt."""

import numpy as np

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask, decoding

model = tl.Serial(
    tl.ShiftRight(),  # Each byte is predicted from those before it.
    tl.Embedding(256, 32),
    tl.GRU(96),
    tl.Dense(256),
    tl.LogSoftmax(),
)

text = data.text_inputs(length=32, batch_size=32, seed=0)
loop = Loop(
    model,
    TrainTask(text.train_stream(1), tl.CrossEntropyLoss(), optimizers.Adam(0.01)),
    eval_tasks=EvalTask(text.eval_stream(1), [tl.Accuracy()], n_eval_batches=8),
    random_seed=0,
)
loop.run(300)

prompt = b"The function "
ids = decoding.autoregressive_sample(
    model.with_mode("predict"), np.array([list(prompt)]), temperature=0.5, max_length=80
)
print((prompt + bytes(ids[0].tolist())).decode(errors="replace"))
