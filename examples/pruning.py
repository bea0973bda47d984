"""Prunes an MLP to 90% zeros, and compares it with the dense one.

Usage: python pruning.py FASHION_MNIST_FOLDER [STEPS]
"""

import sys

from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import lr_schedules, train

inputs = data.array_inputs(sys.argv[1], batch_size=128, seed=0)
steps = int(sys.argv[2]) if sys.argv[2:] else 6000


def trained(optimizer):
    loop = train(
        None,
        models.MLP((300, 100, 10)),
        inputs=inputs,
        optimizer=optimizer,
        lr_schedule_fn=lr_schedules.warmup_cosine(steps // 50, 0.002, steps),
        steps=steps,
        eval_frequency=steps // 3,
        eval_steps=None,
        metrics={"accuracy": tl.WeightedCategoryAccuracy},
        random_seed=0,
    )
    return loop.metrics


dense = trained(optimizers.AdamW())
pruned = trained(
    optimizers.Prune(optimizers.AdamW(), 0.9, steps // 10, steps // 2, every=steps // 60)
)
print(
    f"Test accuracy: {dense['eval/accuracy']:.1%} dense, and {pruned['eval/accuracy']:.1%} with "
    f"{pruned['train/sparsity']:.1%} zeros."
)
