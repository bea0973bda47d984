"""`runs` saves anything that offers arrays and a header."""

import numpy as np
import pytest

from stackwise.checkpoints import formats
from stackwise.checkpoints.record import Record
from stackwise.errors import CheckpointError
from stackwise.runs.checkpoint import resume_run
from stackwise.runs.folder import RunFolder


class Counter:
    def __init__(self, step=0):
        self.step, self.values = step, np.arange(3) * step

    def template(self):
        return Record({"values": self.values}, {"step": self.step, "seed": 0})

    to_record = template

    def restore(self, record, path):
        self.step, self.values = record.step, record.trees["values"]


def test_something_that_is_no_model_is_saved_and_resumed(tmp_path):
    folder = RunFolder(tmp_path / "run")
    assert folder.latest_checkpoint() is None
    folder.save(Counter(7))
    resume_run(counter := Counter(), folder.latest_checkpoint())
    assert (counter.step, counter.values.tolist()) == (7, [0, 7, 14])


def test_a_file_without_a_run_is_refused(tmp_path):
    formats.write_checkpoint(tmp_path / "model.safetensors", Record({}, {}))
    with pytest.raises(CheckpointError, match="no training run"):
        resume_run(Counter(), tmp_path / "model.safetensors")
