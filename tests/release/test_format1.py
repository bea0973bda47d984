"""`fixtures/format1` is what `make_loop(folder).run(3)` wrote. It must never be written anew."""

import json
import shutil
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1"
X = np.sin(np.arange(60, dtype=np.float32)).reshape(20, 3)
Y = (X[:, 0] > 0).astype(np.int32)


def make_model():
    shared = tl.Dense(4)
    return tl.Serial(tl.Dense(4), tl.BatchNorm(axis=0), shared, tl.Tanh(), shared, tl.Dense(2))


def make_loop(folder):
    source = data.FromSequence(list(zip(X, Y, strict=True)), shuffle=False)
    batches = data.Serial(source, data.Shuffle(6), data.Batch(4))()
    task = TrainTask(batches, tl.CategoryCrossEntropy(), optimizers.Momentum(0.1))
    evaluation = EvalTask([(X, Y)], [])
    return Loop(make_model(), task, None, evaluation, folder, eval_at=lambda step: step % 2 == 0)


def expected(name):
    """Returns what the model gave at step 3, or had the run gone on, its losses."""
    return json.loads((FIXTURE / "expected.json").read_text())[name]


def test_its_model_loads():
    model = make_model().with_mode("eval")
    model.init_from_file(FIXTURE / "model.safetensors")
    assert_allclose(model(X[:2]), expected("outputs"), atol=1e-6)


def test_its_run_goes_on_as_if_it_had_never_stopped(tmp_path):
    loop = make_loop(shutil.copytree(FIXTURE, tmp_path / "run"))
    assert loop.step == 3
    loop.run(5)
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [[line["step"], line["train/loss"], line["eval/loss"]] for line in lines]
    assert_allclose(losses, expected("losses"), atol=1e-5)
