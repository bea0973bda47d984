"""A sentiment classifier on subwords. The reviews are made up here; put your own in their place."""

import itertools
import random

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask

OPENINGS = ["The film was", "I found the acting", "Honestly, the story is", "That ending felt"]
ADVERBS = ["", "really ", "rather ", "very ", "so "]
ADJECTIVES = {
    0: ["dull", "awful", "tedious", "clumsy", "predictable", "bad"],
    1: ["moving", "wonderful", "gripping", "clever", "funny", "good"],
}
reviews = [
    (f"{opening} {'not ' * is_negated}{adverb}{adjective}.", label ^ is_negated)
    for label, adjectives in ADJECTIVES.items()
    for opening, is_negated, adverb, adjective in itertools.product(
        OPENINGS, (0, 1), ADVERBS, adjectives
    )
]
random.Random(0).shuffle(reviews)
held_out, training = reviews[:96], reviews[96:]

VOCABULARY = "reviews.subword"
vocab_size = data.build_subword_vocab([text for text, _ in training], VOCABULARY, target_size=128)
batches = data.Serial(
    data.Tokenize(keys=[0], vocab_file=VOCABULARY),
    data.Shuffle(),
    data.FilterByLength(max_length=32, length_keys=[0]),
    data.BucketByLength(boundaries=[32], batch_sizes=[32], length_keys=[0]),
    data.AddLossWeights(),
)

model = tl.Serial(
    tl.Embedding(vocab_size, 16),
    tl.Conv1d(32, kernel_size=3, padding="SAME"),
    tl.Max(axis=1),
    tl.Dense(32),
    tl.Relu(),
    tl.Dense(2),
    tl.LogSoftmax(),
)
loop = Loop(
    model,
    TrainTask(batches(itertools.cycle(training)), tl.CrossEntropyLoss(), optimizers.Adam(0.01)),
    eval_tasks=EvalTask(batches(itertools.cycle(held_out)), [tl.Accuracy()], n_eval_batches=3),
    random_seed=0,
)
loop.run(300)

texts = ["The story is very clever.", "The film was not so good."]
verdicts = []
for text, ids in zip(texts, data.tokenize(texts, vocab_file=VOCABULARY), strict=True):
    verdicts.append("positive" if loop.eval_model(ids[None]).argmax() else "negative")
    print(f"{text} -> {verdicts[-1]}")
