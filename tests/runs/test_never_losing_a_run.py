import errno
import random
import signal
import time

import pytest
from helpers import logged, make_loop, saved_step, small_classifier
from numpy.testing import assert_equal
from runs.helpers import start, wait_for_step

from stackwise.checkpoints.record import read_record


def run_to_the_end(folder, n_steps):
    with start(folder, n_steps) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output


def logged_without_speeds(folder):
    return [{k: x for k, x in line.items() if "per_second" not in k} for line in logged(folder)]


@pytest.mark.slow
def test_a_run_that_is_killed_twenty_times_ends_as_if_it_had_not_been(tmp_path):
    straight, killed, rng = tmp_path / "straight", tmp_path / "killed", random.Random(0)
    run_to_the_end(straight, 900)
    for step in sorted(rng.sample(range(600), 20)):
        with start(killed, 900) as process:
            wait_for_step(process, step)
            time.sleep(rng.uniform(0, 0.03))  # Much of that time goes to writing.
            process.kill()
        assert process.returncode == -signal.SIGKILL
    run_to_the_end(killed, 900)

    ours, theirs = (read_record(folder / "model.safetensors") for folder in (killed, straight))
    assert_equal(ours.trees, theirs.trees)
    assert [line["step"] for line in logged(killed)] == list(range(2, 901, 2))
    assert logged_without_speeds(killed) == logged_without_speeds(straight)
    assert list(killed.glob(".*.partial")) == []


def test_a_full_disk_leaves_the_last_checkpoint_and_the_loop_can_go_on(tmp_path):
    resource = pytest.importorskip("resource")
    loop, path = (
        make_loop(small_classifier(4000), output_dir=tmp_path),
        tmp_path / "model.safetensors",
    )
    loop.run(2)
    good, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
    try:
        with pytest.raises((OSError, ValueError), match=r"model.safetensors, which is unchanged"):
            loop.run(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(tmp_path.glob(".*.partial"))) == (good, [])
    loop.run(1)
    assert saved_step(tmp_path) == 5


def test_a_line_that_a_full_disk_cut_short_is_dropped(tmp_path, monkeypatch):
    loop, log = make_loop(output_dir=tmp_path, eval_at=lambda _: True), tmp_path / "metrics.jsonl"
    loop.run(1)

    def fail_once(_):
        monkeypatch.undo()
        log.write_bytes(log.read_bytes()[:-9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_once)
    with pytest.raises(OSError, match="No space"):
        loop.run(1)
    loop.run(1)
    assert [line["step"] for line in logged(tmp_path)] == [1, 3]
