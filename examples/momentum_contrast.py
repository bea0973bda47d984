"""Learns features without labels, by MoCo and by BYOL, and tests them with a linear probe.

Usage: python momentum_contrast.py FASHION_MNIST_FOLDER [STEPS]
"""

import sys

import numpy as np

from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import lr_schedules, train

inputs = data.array_inputs(sys.argv[1], batch_size=256, seed=0)
steps = int(sys.argv[2]) if sys.argv[2:] else 4000
random = np.random.default_rng(0)


def view(images):
    """Shifts and mirrors each image, blanks a square, and changes the brightness."""
    n, size = images.shape[:2]
    pixels, each = np.arange(size), np.arange(n)[:, None, None]
    rows, columns = pixels + random.integers(0, 3, (2, n, 1))
    columns = np.where(random.random((n, 1)) < 0.5, columns, columns[:, ::-1])
    moved = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])[
        each, rows[..., None], columns[:, None]
    ]
    down, across = np.abs(pixels - random.integers(0, size, (2, n, 1))) < size // 4
    kept = ~(down[..., None] & across[:, None]) * random.uniform(0.6, 1.4, (n, 1, 1))
    return moved * kept[..., None].astype(np.float32)


def two_views(n_devices):
    return data.Map(lambda batch: (view(batch[0]), view(batch[0])))(inputs.train_stream(n_devices))


def trained(model, loss, inputs, steps, rate, **options):
    schedule = lr_schedules.warmup_cosine(steps // 20, rate, steps)
    options |= {"steps": steps, "eval_frequency": steps, "random_seed": 0}
    return train(None, model, loss, inputs, optimizers.AdamW(), schedule, **options)


def make_encoder():
    return tl.Serial(models.MLP((512, 256)), tl.Relu())


def head():
    return tl.Serial(tl.Dense(256), tl.BatchNorm(0, momentum=0.9), tl.Relu(), tl.Dense(64))


def moco(encoder):
    network = tl.Serial(encoder, head())
    return tl.Parallel(network, tl.MomentumEncoder(network, 0.99)), tl.InfoNCELoss(2048, 0.2)


def byol(encoder):
    network = tl.Serial(encoder, head())
    return tl.Parallel([network, head()], tl.MomentumEncoder(network, 0.99)), tl.CosineLoss()


def probe(encoder):
    model = tl.Serial(tl.freeze(encoder), tl.RunningNormalize(epsilon=1e-3), tl.Dense(10))
    options = {"eval_steps": None, "metrics": {"accuracy": tl.WeightedCategoryAccuracy}}
    loop = trained(model, tl.WeightedCategoryCrossEntropy(), inputs, steps // 2, 0.01, **options)
    return loop.metrics["eval/accuracy"]


accuracies = {"random": probe(make_encoder())}
for method in (moco, byol):
    encoder = make_encoder()
    trained(*method(encoder), data.Inputs(two_views), steps, 0.002)
    accuracies[method.__name__] = probe(encoder)
print("Test accuracy of the probe:", ", ".join(f"{k} {x:.1%}" for k, x in accuracies.items()))
