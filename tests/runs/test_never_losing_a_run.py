import errno
import json
import random
import signal
import subprocess
import sys
import textwrap
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_equal

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.checkpoints.record import read_record
from stackwise.fastmath import numpy as jnp
from stackwise.supervised import Loop, TrainTask

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)
BATCH = (X, (X[:, 0] > 0).astype(np.int32))
BAD_BATCH = (X * np.float32("nan"), BATCH[1])

SCRIPT = """
    import sys
    import numpy as np
    import stackwise
    from stackwise import data, optimizers, layers as tl
    from stackwise.supervised import EvalTask, Loop, TrainTask

    stackwise.cache_compilations()
    np.random.seed(0)
    ids = [np.random.randint(1, 9, 2 + i % 7) for i in range(50)]
    batches = data.Serial(
        data.FromSequence([(x, x) for x in ids]),
        data.Shuffle(10),
        data.BucketByLength([4, 8], [4, 2], strict_pad_on_len=True),
        data.AddLossWeights(0),
    )
    model = tl.Serial(tl.Embedding(9, 64), tl.BatchNorm((0, 1)), tl.Dropout(0.3), tl.Dense(9))
    task = TrainTask(batches(), tl.WeightedCategoryCrossEntropy(), optimizers.Adam(0.001))
    loop = Loop(
        model,
        task,
        eval_tasks=EvalTask(batches(), []),
        output_dir=sys.argv[1],
        eval_at=lambda step: step % 2 == 0,
        checkpoint_at=lambda step: step % 3 == 0,
        random_seed=0,
    )
    loop.run(int(sys.argv[2]) - loop.step)
"""


def start(folder, n_steps):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), folder, str(n_steps)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_step(process, step):
    assert any(line.startswith("step") and int(line.split()[1]) >= step for line in process.stdout)


def run_to_the_end(folder, n_steps):
    with start(folder, n_steps) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: x for k, x in line.items() if "per_second" not in k} for line in lines]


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
    assert logged(killed) == logged(straight)
    assert list(killed.glob(".*.partial")) == []


def make_loop(folder=None, batches=(BATCH,), layers=(), rate=0.1, **options):
    model = tl.Serial(tl.Dense(3), tl.BatchNorm(axis=0), layers, tl.Dense(2))
    task = TrainTask(
        list(batches), tl.CategoryCrossEntropy(), optimizers.Momentum(rate), sample_batch=BATCH
    )
    return Loop(model, task, output_dir=folder, random_seed=0, **options)


@pytest.mark.slow
def test_a_second_run_is_refused_while_the_first_lives_and_after_it_has_moved_on(tmp_path):
    idle = make_loop(tmp_path)
    with start(tmp_path, 10**6) as first:
        try:
            wait_for_step(first, 4)
            for act in (lambda: make_loop(tmp_path), idle.run, idle.save_checkpoint):
                with pytest.raises(RuntimeError, match="Another run is using"):
                    act()
            first.terminate()
            first.stdout.read()
        except BaseException:
            first.kill()
            raise
    assert first.returncode == 128 + signal.SIGTERM
    last_logged = logged(tmp_path)[-1]["step"]
    with pytest.raises(RuntimeError, match="Another process has written"):
        idle.run()
    assert read_record(tmp_path / "model.safetensors").header["step"] - last_logged in (0, 1)


def test_a_full_disk_leaves_the_last_checkpoint_and_the_loop_can_go_on(tmp_path):
    resource = pytest.importorskip("resource")
    loop, path = make_loop(tmp_path, layers=[tl.Dense(4000)]), tmp_path / "model.safetensors"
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
    assert read_record(path).header["step"] == 5


def test_a_line_that_a_full_disk_cut_short_is_dropped(tmp_path, monkeypatch):
    loop, log = make_loop(tmp_path, eval_at=lambda _: True), tmp_path / "metrics.jsonl"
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


def test_infinite_weights_never_replace_a_checkpoint(tmp_path):
    loop = make_loop(tmp_path)
    loop.run(2)
    loop.tasks[0].optimizer.opt_params["learning_rate"] = np.float32(1e38)
    loop.model.sublayers[-1].weights = jax.tree.map(lambda w: w * -1e4, loop.model.weights[-1])
    with pytest.raises(FloatingPointError, match="weights hold inf after step 3"):
        loop.run(1)
    assert read_record(tmp_path / "model.safetensors").header["step"] == 2


@pytest.mark.parametrize("n_devices", [1, 2])
def test_skipped_steps_change_nothing_and_are_counted(n_devices, capsys):
    options = {"on_non_finite": "skip", "n_devices": n_devices}
    loop = make_loop(
        None, [BATCH, BAD_BATCH, BAD_BATCH, BATCH], eval_at=lambda s: s == 4, **options
    )
    clean = make_loop(eval_at=lambda step: step == 2, **options)
    loop.run(4)
    clean.run(2)

    def results(loop):
        loss = loop.history.get("train", "training/loss")[0][1]
        return jax.device_get(
            (loop.model.weights, loop.model.state, loop.tasks[0].optimizer.slots, loss)
        )

    assert_equal(results(loop), results(clean))
    assert loop.history.get("train", "metrics/skipped_steps") == [(4, 2)]
    assert capsys.readouterr().out.count("Skipped step 2, where the loss became nan.") == 1


def log():
    return tl.Fn("Log", lambda x: jnp.log(x))


def root():
    return tl.Fn("Root", lambda x: jnp.sqrt(x * 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "batches", "message"),
    [
        (log, [BATCH], r"loss became nan at step 1\. The first nan comes from Serial/2\.Log\."),
        (lambda: tl.Remat(tl.Residual(log())), [BATCH], r"comes from Serial/2\.Remat/.*\.Log\."),
        (
            lambda: tl.Fn("Blow", lambda x: jnp.exp(1e3 * x)),
            [BATCH],
            r"first inf comes from Serial/2\.Blow\. The first nan comes from Serial/3\.Dense_2",
        ),
        (root, [BATCH], r"gradients became nan.* in the gradient of Serial/2\.Root\."),
        (list, [BATCH, BAD_BATCH], r"at step 2\. The batch holds nan\. No checkpoint"),
    ],
)
def test_debugging_names_the_first_layer(layers, batches, message):
    loop = make_loop(None, batches, layers(), on_non_finite="debug")
    with pytest.raises(FloatingPointError, match=message):
        loop.run(3)
    assert all(np.isfinite(w).all() for w in jax.tree.leaves(loop.model.weights))
