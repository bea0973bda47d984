"""Each shipped task, killed and resumed, ends with the bits of a run that never stopped."""

import signal
import subprocess
import sys
import time

import pytest
from helpers import run_python
from numpy.testing import assert_equal
from trained import tasks

from stackwise.checkpoints.record import read_record

pytestmark = pytest.mark.slow

EPOCHS = {
    "table": 300,
    "image_classifier": 150,
    "seq2seq": 100,
    "text_pairs": 15,
    "text_classifier": 400,
}


@pytest.mark.parametrize("config", EPOCHS)
def test_a_killed_run_ends_as_if_it_had_not_been(config, tmp_path):
    pytest.importorskip("tokenizers")
    train = ["-m", "stackwise", *tasks.arguments(config, tmp_path), f"--epochs={EPOCHS[config]}"]
    train += ["--gin=EarlyStopping.patience=100"]
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    run_python(*train, f"--output-dir={straight}")

    command, log = [sys.executable, *train, f"--output-dir={killed}"], killed / "metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    output = run_python(*train, f"--output-dir={killed}").stdout
    assert "Resuming from step" in output
    assert "Training " in output

    for name in ("model.safetensors", "lowest_loss.safetensors"):
        assert_equal(read_record(killed / name).trees, read_record(straight / name).trees)
