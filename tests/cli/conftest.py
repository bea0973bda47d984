from pathlib import Path

import gin
import pytest

from stackwise.cli import main

TINY = """\
DATA = None
train.inputs = @text_inputs
text_inputs.path = %DATA
text_inputs.length = 8
text_inputs.max_eval_batches = 2
train.model = @model/Serial
model/Serial.sublayers = [@ShiftRight(), @Embedding(), @Dropout(), @Dense()]
Embedding.vocab_size = 256
Embedding.d_feature = 16
Dropout.rate = 0.1
Dense.n_units = 256
train.optimizer = @AdamW
train.lr_schedule_fn = @constant
constant.value = 0.1
train.steps = 40
"""


@pytest.fixture
def stackwise(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has `tiny.gin`; returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.gin").write_text(TINY)
    Path("abc.txt").write_text("abcdefg " * 100)

    def run(*arguments):
        gin.clear_config()
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
