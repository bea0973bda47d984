"""Trains five MLPs at once, and compares their joint answer with their own.

Usage: python ensemble.py FASHION_MNIST_FOLDER [STEPS]
"""

import sys

from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import lr_schedules, train

steps = int(sys.argv[2]) if sys.argv[2:] else 6000
loop = train(
    None,
    tl.Ensemble(lambda: models.MLP((128, 64, 10)), 5),
    tl.PerMember(tl.WeightedCategoryCrossEntropy()),
    data.array_inputs(sys.argv[1], batch_size=128),
    optimizers.AdamW(),
    lr_schedules.warmup_cosine(steps // 50, 0.003, steps),
    steps=steps,
    eval_frequency=steps // 3,
    eval_steps=None,
    metrics={
        "members": tl.PerMember(tl.WeightedCategoryAccuracy()),
        "together": tl.Serial(tl.EnsembleMean(), tl.WeightedCategoryAccuracy()),
    },
    random_seed=0,
)
members, together = loop.metrics["eval/members"], loop.metrics["eval/together"]
print(f"Test accuracy: {members:.1%} for the mean member, and {together:.1%} together.")
