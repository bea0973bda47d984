"""A Siamese network that matches misspelt words to the right ones, with a triplet loss."""

import re
from pydoc_data.topics import topics

import numpy as np

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.supervised import EvalTask, Loop, TrainTask

rng = np.random.default_rng(0)
words = sorted(set(re.findall(r"\b[a-z]{6,12}\b", " ".join(topics.values()))))
rng.shuffle(words)
held_out, training = words[:200], words[200:]


def misspelt(word):
    """Puts one wrong letter in the place of two."""
    i = rng.integers(len(word) - 1)
    return word[:i] + chr(rng.integers(ord("a"), ord("z") + 1)) + word[i + 2 :]


def encode(words):
    return np.array([list(word.encode().ljust(12, b"\0")) for word in words], np.int32)


def pairs(words):
    while True:
        chosen = rng.choice(words, 64, replace=False)  # The other rows are a row's negatives.
        yield encode(map(misspelt, chosen)), encode(chosen)


tower = tl.Serial(tl.Embedding(128, 32), tl.LSTM(48), tl.Mean(axis=1), tl.L2Normalize())
model = tl.Parallel(tower, tower)  # One layer, used twice, has one set of weights.
loop = Loop(
    model,
    TrainTask(pairs(training), tl.TripletLoss(), optimizers.Adam(0.01)),
    eval_tasks=EvalTask(pairs(held_out), []),
    random_seed=0,
)
loop.run(300)

typos = [misspelt(word) for word in held_out]
queries, candidates = loop.eval_model((encode(typos), encode(held_out)))
matches = np.array(held_out)[(queries @ candidates.T).argmax(axis=1)]
accuracy = np.mean(matches == held_out)
print(*(f"{typo} -> {match}" for typo, match in zip(typos[:3], matches, strict=False)), sep="\n")
print(f"{accuracy:.0%} of the misspellings find their word among {len(held_out)} unseen ones.")
