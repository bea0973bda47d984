"""The parts of `Loop` that code written for Trax leans on."""

import itertools
from unittest import mock

import numpy as np
import pytest
from helpers import make_loop

from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask

IDS = np.array([[1, 2, 3, 4]] * 2, np.int32)
BATCH = (IDS, IDS, np.ones((2, 4), np.float32))


def test_logits_where_log_probabilities_belong_get_a_warning():
    task = TrainTask([BATCH], tl.CrossEntropyLoss(), optimizers.SGD())
    with pytest.warns(UserWarning, match="not log-probabilities.*LogSoftmax"):
        Loop(models.TransformerLM(5, 4, 4, 1, 1), task)


@pytest.mark.parametrize("last", [tl.LogSoftmax(), tl.Fn("Mine", lambda x: tl.log_softmax(x))])
def test_log_probabilities_get_no_warning(last):
    loop = make_loop(tl.Serial(tl.Embedding(5, 5), last), [BATCH], tl.CrossEntropyLoss())
    loop.run(1)
    assert loop.metrics["train/loss"] > 0


def test_summaries_reach_the_history_and_a_given_writer():
    loop, writer = (
        make_loop(tl.Embedding(5, 5), [BATCH], eval_tasks=EvalTask([BATCH], [])),
        mock.Mock(),
    )
    loss = loop.run_evals([writer])["eval/loss"]
    loop.log_summary({"bleu": np.float32(0.5)}, writer, "metrics/", "eval")
    assert loop.history.get("eval", "metrics/bleu") == [(0, 0.5)]
    assert writer.scalar.call_args_list == [
        mock.call("metrics/loss", loss, 0),
        mock.call("metrics/bleu", 0.5, 0),
    ]


def test_a_checkpoint_is_loaded_by_its_name_with_or_without_the_suffix(tmp_path):
    loop = make_loop(
        tl.Embedding(5, 5), [BATCH], output_dir=tmp_path, permanent_checkpoint_at=lambda step: True
    )
    with pytest.warns(UserWarning, match="nothing was loaded"):
        loop.load_checkpoint()
    loop.run(3)
    for filename, step in [("model_1", 1), ("model_2.safetensors", 2), (None, 3)]:
        loop.load_checkpoint(filename=filename)
        assert loop.step == step
    with pytest.raises(FileNotFoundError, match="model_4"):
        loop.load_checkpoint(filename="model_4")


def test_counted_data_resumes_where_it_stopped(tmp_path, monkeypatch):
    def run(n_steps):
        monkeypatch.setattr(data.counting, "data_counters", {})  # As in a new process.
        stream = data.CountAndSkip("numbers")((np.float32([[i]]),) for i in itertools.count())
        model = tl.Serial(tl.SummaryScalar("number"), tl.Dense(1))
        loop = make_loop(model, stream, tl.Sum(), optimizers.SGD(), output_dir=tmp_path)
        loop.run(n_steps)
        return loop.metrics["train/summary_number"]

    assert [run(3), run(1)] == [3, 4]


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclass_may_override_run_evals(calls_super):
    class Mine(Loop):
        def run_evals(self, summary_writers=None):
            steps.append(self.step)
            if calls_super:
                super().run_evals(summary_writers)

    steps, task = [], TrainTask([BATCH], tl.Accuracy(tl.Mean()), optimizers.SGD(), None, 2)
    loop = Mine(tl.Embedding(5, 5), task, eval_tasks=EvalTask([BATCH], []))
    loop.run(4)
    assert [step for step, _ in loop.history.get("train", "training/loss")] == steps == [1, 2, 4]
    assert len(loop.history.get("eval", "metrics/loss")) == 3 * calls_super
