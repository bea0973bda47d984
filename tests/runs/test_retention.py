import numpy as np
import pytest
from helpers import X, evaluated_loop, make_loop, saved_step

from stackwise import layers as tl
from stackwise.supervised import EvalTask


def test_permanent_and_best_checkpoints(tmp_path):
    values = [0, 5, 2, 3, 1.5, 4]
    batches = iter([(X, np.full(16, value, np.float32)) for value in values])
    loop = make_loop(
        n_steps_per_permanent_checkpoint=4,
        eval_tasks=EvalTask(batches, [tl.Fn("Score", lambda outputs, score: score.mean())]),
        output_dir=tmp_path,
        eval_at=lambda step: True,
        checkpoint_low_metric="Score",
        checkpoint_high_metric="eval/Score",
    )
    loop.run(5)
    steps = {path.stem: saved_step(tmp_path, path.stem) for path in tmp_path.glob("*.safetensors")}
    assert steps == {"model": 5, "model_1": 1, "model_4": 4, "lowest_Score": 4, "highest_Score": 1}
    with pytest.raises(ValueError, match="Choose from"):
        evaluated_loop(checkpoint_low_metric="Acuracy")
