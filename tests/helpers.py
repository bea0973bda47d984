"""What the tests of several packages share."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, optimizers, shapes
from stackwise import layers as tl
from stackwise.checkpoints.record import read_record
from stackwise.supervised import EvalTask, Loop, TrainTask, callbacks

# Trees of arrays.


def leaves(tree):
    """Returns the arrays of a tree, on the host."""
    return jax.device_get(jax.tree.leaves(tree))


def assert_trees_close(found, expected, **tolerances):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, **tolerances)


def assert_trees_equal(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(a, b)


# Layers.


def initialised(layer, inputs):
    layer.init(shapes.signature(inputs))
    return layer


def with_random_weights(layer, inputs, scale=1.0):
    """Initialises a layer with normal weights, so that no bias or gate is left at zero."""
    with fastmath.use_backend("numpy"):  # Which compiles nothing.
        weights, _ = layer.init(shapes.signature(inputs))
    rng = np.random.default_rng(1)
    layer.weights = jax.tree.map(
        lambda w: scale * rng.standard_normal(w.shape, np.float32), weights
    )
    return layer


def mean_square():
    """Returns a loss that needs no targets."""
    return tl.Fn("MeanSquare", lambda x: fastmath.numpy.mean(x**2))


# Training. The default task is to tell whether the first of four features is positive.

X = np.random.default_rng(0).standard_normal((16, 4), np.float32)
BATCH = (X, (X[:, 0] > 0).astype(np.int32), np.ones(16, np.float32))
TASK_OPTIONS = (
    "lr_schedule",
    "n_steps_per_checkpoint",
    "n_steps_per_permanent_checkpoint",
    "sample_batch",
    "export_prefix",
)


def small_classifier(width=8):
    """Returns a model for `BATCH` that has weights, state and randomness."""
    return tl.Serial(
        tl.Dense(width), tl.BatchNorm(axis=0, momentum=0.5), tl.Dropout(0.5), tl.Dense(2)
    )


def fitting(options):
    """Returns options for a `Loop`, or skips the test if they ask for more devices than there are.

    On a CPU there are four. On a machine with a GPU, only the GPUs count.
    """
    n_devices = options.get("n_devices", 1) * math.prod(options.get("mesh", {}).values())
    if n_devices > jax.device_count():
        pytest.skip(f"needs {n_devices} devices")
    return options


def make_loop(model=None, batches=None, loss=None, optimizer=None, *, random_seed=0, **options):
    """Returns a seeded `Loop` with one task, which gets those options that are `TASK_OPTIONS`."""
    task = TrainTask(
        itertools.repeat(BATCH) if batches is None else batches,
        loss or tl.WeightedCategoryCrossEntropy(),
        optimizer or optimizers.Adam(0.05),
        **{name: options.pop(name) for name in TASK_OPTIONS if name in options},
    )
    return Loop(model or small_classifier(), task, random_seed=random_seed, **options)


def evaluated_loop(*arguments, **options):
    """Like `make_loop`, but it also evaluates the loss and the accuracy on `BATCH`."""
    return make_loop(*arguments, eval_tasks=EvalTask([BATCH], [tl.Accuracy()]), **options)


def losses_of(loop, n_steps):
    """Runs a loop step by step, and returns the training loss of each step."""
    losses = []
    for _ in range(n_steps):
        loop.run(1)
        losses.append(loop.metrics["train/loss"])
    return losses


class Hooks(callbacks.TrainingStepCallback):
    """A callback whose methods are given by name, as functions of the loop and the step."""

    def __init__(self, **hooks):
        super().__init__()
        for name, hook in hooks.items():
            setattr(self, name, lambda *args, hook=hook: hook(self.loop, *args))


# A run's folder.


def logged(folder):
    """Returns the lines of `metrics.jsonl`, as dicts."""
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def saved_step(folder, name="model"):
    return read_record(Path(folder, f"{name}.safetensors")).header["step"]


# Other processes.


def run_command(*command, status=0, cwd=None, **environment):
    """Runs a program with more environment variables, checks its status, and returns the result."""
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
        env=os.environ | environment,
    )
    assert result.returncode == status, result.stderr
    return result


def run_python(*arguments, **options):
    return run_command(sys.executable, *arguments, **options)
