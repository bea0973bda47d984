import functools
import itertools

import gin
import numpy as np
import pytest

from stackwise import config, data, models, optimizers
from stackwise import layers as tl
from stackwise.supervised import lr_schedules, train, trainer_lib

BATCH = (np.eye(4, dtype=np.float32), np.arange(4), np.ones(4, np.float32))
INPUTS = data.Inputs(lambda _: itertools.repeat(BATCH))
MODEL = functools.partial(models.MLP, (8, 4))


def test_the_defaults_are_those_of_trax():
    loop = train(None, MODEL, inputs=INPUTS, steps=3)
    assert isinstance(loop.tasks[0].optimizer, optimizers.Adafactor)
    assert [step for step, _ in loop.history.get("eval", "metrics/accuracy")] == [1, 3]
    assert loop.metrics["eval/neg_log_perplexity"] == pytest.approx(-loop.metrics["eval/loss"])
    assert loop.metrics["eval/weights_per_batch_per_core"] == 4
    assert loop.metrics["train/learning_rate"] == pytest.approx(lr_schedules.multifactor()(3))


@pytest.mark.parametrize("schedule", [lr_schedules.constant(0.5), lambda: lambda n: 0.5, None])
def test_parts_may_be_given_ready_made(schedule):
    loop = train(
        None,
        MODEL(),
        tl.CrossEntropyLossWithLogSoftmax(),
        INPUTS,
        optimizers.SGD(0.5),
        schedule,
        steps=1,
    )
    assert loop.metrics["train/learning_rate"] == 0.5


def test_a_new_run_can_start_from_a_checkpoint_and_measure_more_streams(tmp_path):
    first = train(tmp_path, MODEL, inputs=INPUTS, steps=2)
    second = train(
        None,
        MODEL,
        inputs=INPUTS,
        steps=0,
        init_checkpoint=tmp_path,
        additional_eval_streams=[trainer_lib.NamedStream("other", [BATCH])],
    )
    assert second.run_evals()["eval/other/loss"] == first.metrics["eval/loss"]


def test_settings_that_the_saved_config_lacks_are_named(tmp_path):
    config.load_config(bindings=["train.model = @MLP", "train.steps = 0"])
    gin.bind_parameter("train.optimizer", lambda: optimizers.SGD())
    with pytest.warns(UserWarning, match="config.gin will lack") as caught:
        train(tmp_path, inputs=INPUTS)
    lost = [str(warning.message).split()[3] for warning in caught]
    assert lost == ["train.inputs,", "train.optimizer,"]
