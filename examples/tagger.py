"""A tagger that finds the strings and comments in lines of Python, character by character.

It learns from a module of the standard library, labelled by Python's own tokenizer.
"""

import argparse
import inspect
import io
import itertools
import tokenize

import numpy as np

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask

TAGS = " .SC"  # Padding, code, string, comment.
TAG_OF_TOKEN = {tokenize.STRING: TAGS.index("S"), tokenize.COMMENT: TAGS.index("C")}


def encode(line):
    return np.array(list(line.encode("ascii", "replace")), np.int32)


def tagged_lines(source):
    lines = source.splitlines()
    tags = [np.full(len(line), TAGS.index("."), np.int32) for line in lines]
    left_out = set()
    for kind, _, (row, start), (last_row, end), _ in tokenize.generate_tokens(
        io.StringIO(source).readline
    ):
        if last_row > row:  # One line of a long string does not show what it is.
            left_out.update(range(row - 1, last_row))
        elif kind in TAG_OF_TOKEN:
            tags[row - 1][start:end] = TAG_OF_TOKEN[kind]
    return [(encode(line), tags[i]) for i, line in enumerate(lines) if line and i not in left_out]


examples = tagged_lines(inspect.getsource(argparse))
np.random.default_rng(0).shuffle(examples)
batches = data.Serial(
    data.FilterByLength(80),
    data.PadToLength({0: 80, 1: 80}),
    data.Batch(32),
    data.AddLossWeights(id_to_mask=0),
)

model = tl.Serial(
    tl.Branch(tl.Embedding(128, 16), []),  # The ids go on as the mask, since padding has id 0.
    tl.Bidirectional(tl.LSTM(16, takes_mask=True)),  # Backwards, it starts at the line's real end.
    tl.Dense(len(TAGS)),
    tl.LogSoftmax(),
)
loop = Loop(
    model,
    TrainTask(
        batches(itertools.cycle(examples[300:])), tl.CrossEntropyLoss(), optimizers.Adam(0.02)
    ),
    eval_tasks=EvalTask(list(batches(examples[:300])), [tl.Accuracy()], n_eval_batches=None),
    random_seed=0,
)
loop.run(300)

line = "greet('the world', times=2)  # say it twice"
tags = loop.eval_model(encode(line)[None])[0].argmax(-1)
print(line, "".join(TAGS[tag] for tag in tags), sep="\n")
