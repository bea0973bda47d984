"""Trains a classifier with and without an adversary, and attacks both on the test set.

The adversary may change each pixel by `EPSILON`, and finds the worst change by projected gradient
descent (PGD). The attacks on the test set take up to ten times as many steps as that in training.

Usage: python adversarial_training.py FASHION_MNIST_FOLDER [STEPS]
"""

import sys

import numpy as np

from stackwise import data, fastmath, models, optimizers
from stackwise import layers as tl
from stackwise.fastmath import numpy as fnp
from stackwise.supervised import Loop, TrainTask, lr_schedules

inputs = data.array_inputs(sys.argv[1], batch_size=100, seed=0)
steps = int(sys.argv[2]) if sys.argv[2:] else 3000
EPSILON = 0.1  # Pixels go from 0 to 1.


class Attack(tl.Layer):
    """Maps `(images, labels)` to nearby images on which `classifier` does badly, and the labels.

    From a random start, each step moves every pixel in the direction that raises the loss, and
    then projects back: to within `EPSILON` of the image, and to between 0 and 1.
    """

    def __init__(self, classifier, n_steps, step_size):
        super().__init__(n_in=2, n_out=2)
        self._sublayers = [tl.Serial(classifier, tl.CategoryCrossEntropy())]
        self.n_steps, self.step_size = n_steps, step_size

    def init_weights_and_state(self, input_signature):
        self.sublayers[0].init(input_signature, use_cache=True)

    def forward(self, batch):
        (images, labels), (loss,) = batch, self.sublayers
        weights = fastmath.stop_gradient(loss.weights)  # Training takes the new images as given.
        gradient = fastmath.grad(lambda x: loss((x, labels), weights=weights))
        low, high = fnp.maximum(images - EPSILON, 0), fnp.minimum(images + EPSILON, 1)

        def step(_, x):
            return fnp.clip(x + self.step_size * fnp.sign(gradient(x)), low, high)

        start = fastmath.random.uniform(self.rng, images.shape, minval=low, maxval=high)
        return fastmath.fori_loop(0, self.n_steps, step, start), labels


def trained(is_adversarial):
    convolutions = [[tl.Conv(n, (4, 4), (2, 2), "SAME"), tl.Relu()] for n in (16, 32)]
    classifier = tl.Serial(convolutions, models.MLP((100, 10)))
    # This is the whole method. The classifier is used twice, and so has one set of weights.
    model = tl.Serial(Attack(classifier, 5, 0.04) if is_adversarial else [], classifier)
    schedule = lr_schedules.warmup_cosine(steps // 10, 0.003, steps)
    loss = tl.WeightedCategoryCrossEntropy()
    task = TrainTask(inputs.train_stream(1), loss, optimizers.AdamW(), schedule, steps // 3)
    Loop(model, task, random_seed=0).run(steps)
    return classifier


def accuracy(classifier, n_steps):
    """Returns the share of the test set that is right after an attack; for 0 steps, with none."""
    attack = Attack(classifier, n_steps, 0.02) if n_steps else tl.Select([0, 1])
    attacked = tl.Accelerate(tl.Serial(attack, tl.Dup(), classifier, tl.ArgMax()))
    are_right = []
    for i, (images, labels, _) in enumerate(inputs.eval_stream(1)):
        results = attacked((images, labels), rng=fastmath.random.get_prng(i))
        answers, changed, _ = map(np.asarray, results)
        assert np.abs(changed - images).max() <= EPSILON + 1e-6, "The attack left its ball."
        assert 0 <= changed.min() <= changed.max() <= 1, "The attack made no valid image."
        are_right.extend(answers == labels)
    return np.mean(are_right)


classifiers = {"plain": trained(False), "adversarial": trained(True)}
accuracies = {}
for name, classifier in classifiers.items():
    accuracies[name] = {n_steps: accuracy(classifier, n_steps) for n_steps in (0, 5, 20, 50)}
    figures = ", ".join(f"{x:.2%} after {n}" for n, x in accuracies[name].items())
    print(f"Test accuracy with {name} training, by the attack's steps: {figures}.")
