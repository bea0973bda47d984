"""Real processes on this machine, each with two CPU devices."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
from helpers import logged, run_python, saved_step
from numpy.testing import assert_allclose, assert_equal

from stackwise import cli, distributed
from stackwise.checkpoints import CheckpointError
from stackwise.checkpoints.record import read_record

CONFIG = """
    train.inputs = @text_inputs
    text_inputs.length = 8
    text_inputs.batch_size = 8
    text_inputs.max_eval_batches = 2
    train.model = @TransformerLM
    TransformerLM.vocab_size = 256
    TransformerLM.d_model = 8
    TransformerLM.d_ff = 16
    TransformerLM.n_layers = 1
    TransformerLM.n_heads = 2
    TransformerLM.max_len = 8
    train.optimizer = @Adam
    train.lr_schedule_fn = @constant
    constant.value = 0.01
    train.metrics = {}
    train.eval_frequency = 1
    train.eval_steps = None
    train.checkpoints_at = [5]
    train.random_seed = 0
"""
FULL = ["--gin", "train.sharding = @FullyShard()"]
TENSOR = ["--gin", "train.sharding = @TensorParallel()", "--gin", "train.mesh = {'model': 4}"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.gin"
    path.write_text(textwrap.dedent(CONFIG))
    return path


@pytest.fixture
def start(tmp_path):
    """Starts two processes, from a function of the coordinator and the id to Python's arguments."""
    started = []

    def start_both(arguments):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{free.getsockname()[1]}"
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        for i in range(2):
            log = tmp_path / f"{len(started)}.log"
            with log.open("w") as file:
                command = [sys.executable, *map(str, arguments(coordinator, i))]
                started.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
            started[-1].output = log.read_text
        return started[-2:]

    yield start_both
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def train(start, config, tmp_path):
    def start_training(steps, *options):
        return start(
            lambda coordinator, i: [
                *("-m", "stackwise", "train", config, "--output-dir", tmp_path / "run"),
                *("--coordinator", coordinator, "--num-processes", 2, "--process-id", i),
                *("--steps", steps, *options),
            ]
        )

    return start_training


def finish(processes, status=0):
    assert [p.wait(240) for p in processes] == [status] * 2, [p.output() for p in processes]
    return [p.output() for p in processes]


def losses(folder):
    return [[line["step"], line["train/loss"], line["eval/loss"]] for line in logged(folder)]


def train_alone(config, folder, steps):
    command = ["-m", "stackwise", "train", config, "--output-dir", folder, "--steps", str(steps)]
    run_python(*command, JAX_NUM_CPU_DEVICES="1", JAX_PLATFORMS="cpu")


@pytest.fixture(scope="module")
def on_one_device(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train_alone(config, folder, 22)
    return losses(folder)


def wait_for(text, process):
    deadline = time.monotonic() + 240
    while text not in process.output():
        assert process.poll() is None, process.output()
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], FULL, TENSOR], ids=["data", "full", "tensor"])
def test_two_processes_give_the_losses_of_one(options, train, config, on_one_device, tmp_path):
    if options:
        pytest.importorskip("orbax.checkpoint")
    sample = ["--gin", "train.callbacks = [@PrintSample]", "--gin", "PrintSample.max_tokens = 4"]
    chief, other = finish(train(20, *options, *sample * (options is FULL)))
    assert "4 devices (cpu, 2 processes)" in chief
    assert "Each process reads its own 4 rows" in chief
    assert "train/loss" not in other
    assert len(list((tmp_path / "run").glob("*.shards"))) == bool(options)
    train_alone(config, tmp_path / "run", 22)  # As on a laptop.
    assert_allclose(losses(tmp_path / "run"), on_one_device, rtol=0, atol=1e-5)
    assert list((tmp_path / "run").glob("*.shards")) == []


@pytest.mark.slow
# Orbax closes its event loop at the first damaged array, while other reads may still report to it.
@pytest.mark.filterwarnings(
    "ignore:(?s).*Event loop is closed:pytest.PytestUnraisableExceptionWarning"
)
def test_a_signal_to_one_saves_all_and_shards_resume(train, config, on_one_device, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    path = tmp_path / "run" / "model.safetensors"
    train_alone(config, path.parent, 2)
    finish(train(10, *FULL))
    processes = train(10**6, *TENSOR)
    wait_for("step     22", processes[0])
    processes[1].send_signal(signal.SIGTERM)
    finish(processes, 128 + signal.SIGTERM)
    found = losses(path.parent)
    assert_allclose(found[:22], on_one_device, rtol=0, atol=1e-5)
    assert saved_step(path.parent) == len(found)

    # Orbax's files also hold bytes that nothing reads.
    largest = max(path.parent.glob("*.shards/ocdbt*/d/*"), key=lambda file: file.stat().st_size)
    content, saved, errors = largest.read_bytes(), read_record(path).trees, []
    for i in range(0, len(content), len(content) // 10):
        largest.write_bytes(content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :])
        try:
            assert_equal(read_record(path).trees, saved)
        except CheckpointError as error:
            errors.append(str(error))
    assert errors
    assert all("shards is damaged" in error for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_when_one_process_is_lost_the_other_fails(train, victim, how, tmp_path):
    processes = train(10**6, "--peer-timeout", 10)
    wait_for("step      7", processes[0])
    processes[victim].send_signal(how)
    assert processes[1 - victim].wait(10 + 15) != 0
    assert saved_step(tmp_path / "run") == 5


SCRIPT = """
    import sys
    import numpy as np
    from stackwise import data, distributed, fastmath, optimizers, layers as tl
    from stackwise.supervised import EvalTask, Loop, TrainTask

    coordinator, i, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    distributed.initialize(coordinator, 2, i)
    x = np.random.default_rng(0).standard_normal((23, 4), np.float32)
    y = (x[:, 0] > 0).astype(np.int32)
    loss = tl.CategoryCrossEntropy()

    def make_loop(folder=None, model=None):
        source = data.FromSequence(list(zip(x, y)), seed=i, per_process=True)
        batches = data.Serial(source, data.Shuffle(5), data.Batch(4))()
        task = TrainTask(batches, loss, optimizers.SGD())
        parts = [slice(8), slice(8, 11)] if i == 0 else [slice(11, 23)]
        evaluation = EvalTask([(x[part], y[part]) for part in parts], [], n_eval_batches=None)
        return Loop(model or tl.Dense(2), task, None, evaluation, folder, random_seed=3)

    np.random.seed(i)
    straight = make_loop()
    straight.run(6)
    np.random.seed(i)
    make_loop(folder).run(3)
    resumed = make_loop(folder)
    resumed.run(3)
    w, b = distributed.to_host(resumed.model.weights)
    assert (w == distributed.to_host(straight.model.weights)[0]).all()
    assert abs(resumed.run_evals()["eval/loss"] - loss((x @ w + b, y))) < 1e-6

    def refused(act):
        try:
            act()
        except ValueError as error:
            print(error)

    own = tl.Dense(2)
    own.init(x, rng=fastmath.random.get_prng(i))
    refused(lambda: make_loop(model=own))
    task = TrainTask([(x[: 4 + 4 * i], y[: 4 + 4 * i])], loss, optimizers.SGD())
    refused(Loop(tl.Dense(2), task).run)
    Loop(tl.Dense(2), TrainTask([(x[:8], y[:8])], loss, optimizers.SGD())).run(1)
"""


@pytest.mark.slow
def test_processes_with_data_of_their_own(start, tmp_path):
    script = textwrap.dedent(SCRIPT)
    chief, _ = finish(
        start(lambda coordinator, i: ["-c", script, coordinator, i, tmp_path / "run"])
    )
    assert re.search("(?s)different weights.*different shapes.*the same batches", chief)


@pytest.mark.parametrize(
    ("flags", "arguments", "detection"),
    [
        ("--distributed", (None, None, None), None),
        (
            "--coordinator 127.0.0.1:9 --num-processes 2 --process-id 1",
            ("127.0.0.1:9", 2, 1),
            "deactivate",
        ),
    ],
)
def test_only_the_flag_turns_cluster_detection_on(flags, arguments, detection, monkeypatch, config):
    initialize = mock.Mock(side_effect=RuntimeError("no cluster"))
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert cli.main(["train", str(config), *flags.split()]) == 1
    assert initialize.call_args.args == arguments
    assert initialize.call_args.kwargs["cluster_detection_method"] == detection


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_NODES": "2"}
SLURM |= {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
OPEN_MPI = {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:9", "OMPI_COMM_WORLD_SIZE": "4"}
OPEN_MPI |= {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (SLURM, "all"),
        (SLURM | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}, "1"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (SLURM | OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "0"),
    ],
)
def test_a_process_that_is_alone_on_its_machine_sees_all_gpus(environment, gpus, monkeypatch):
    """JAX's own detection reads the variables. Its service, client and settings are mocks."""
    from jax._src import distributed as internals

    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(internals, "_jax", mock.Mock())
    monkeypatch.setattr(internals, "config", mock.Mock(update=settings.__setitem__))
    monkeypatch.setattr(jax.distributed, "initialize", internals.State().initialize)
    with mock.patch.dict(os.environ, environment, clear=True):
        distributed.initialize()
    assert settings["jax_cuda_visible_devices"] == gpus


@pytest.mark.slow
def test_sharded_weights_go_to_a_bucket_as_one_file(start, config, on_one_device, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    pytest.importorskip("upath")
    script = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
import buckets, gin, stackwise.cli
buckets.stand_in_for_gcs({str(tmp_path / "gcs")!r})
train = ["train", {str(config)!r}, "--output-dir", "gs://b/run", *{FULL!r}, "--steps"]
assert stackwise.cli.main([*train, "2", "--num-processes", "2", *sys.argv[1:]]) == 0
gin.clear_config()
assert stackwise.cli.main([*train, "4"]) == 0
"""
    chief, _ = finish(start(lambda at, i: ["-c", script, "--coordinator", at, "--process-id", i]))
    assert "Resuming from step 2 of gs://b/run" in chief
    folder = tmp_path / "gcs" / "b" / "run"
    assert (saved_step(folder), list(folder.glob("*.shards"))) == (4, [])
    assert_allclose(losses(folder), on_one_device[:4], rtol=0, atol=1e-5)
