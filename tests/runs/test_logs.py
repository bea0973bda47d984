"""What a run writes to its folder and prints."""

import struct

import pytest
from helpers import BATCH, X, evaluated_loop, logged, make_loop, saved_step
from numpy.testing import assert_allclose
from tensorboardX.proto.event_pb2 import Event

from stackwise.supervised import EvalTask


def test_a_run_learns_and_fills_its_folder(tmp_path, capsys):
    loop = evaluated_loop(n_steps_per_checkpoint=20, output_dir=tmp_path)
    loop.run(45)
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [1, 20, 40]
    assert rows[-1]["eval/loss"] < 0.2 < rows[0]["eval/loss"]
    assert rows[-1]["eval/Accuracy"] > 0.9
    assert loop.history.get("train", "training/loss") == [
        (r["step"], r["train/loss"]) for r in rows
    ]
    assert len(loop.history.get("train", "metrics/WeightedCategoryCrossEntropy")) == 3
    assert saved_step(tmp_path) == 45
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {
        ".lock",
        ".writer",
        "config.gin",
        "eval",
        "metrics.jsonl",
        "model.safetensors",
        "train",
    }
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["Using", "Compiling", "Compiling"]
    assert [line.split()[:3] for line in lines[3:]] == [
        ["step", s, "train/loss"] for s in ("1", "20", "40", "45")
    ]


def events_in(folder):
    (path,) = folder.iterdir()
    content, values = path.read_bytes(), {}
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        values |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    return values


def test_tensorboard_gets_the_same_numbers(tmp_path):
    evaluated_loop(output_dir=tmp_path).run(1)
    loss = events_in(tmp_path / "eval")[1, "metrics/loss"]
    assert_allclose(loss, logged(tmp_path)[0]["eval/loss"], rtol=1e-6)


@pytest.mark.slow
def test_tensorflow_reads_the_events_and_their_checksums(tmp_path):
    tf = pytest.importorskip("tensorflow")
    for _ in range(2):
        evaluated_loop(output_dir=tmp_path, eval_at=lambda _: True).run(2)
    records = tf.data.TFRecordDataset(str(max((tmp_path / "eval").iterdir())))
    version, restart, *rest = map(Event.FromString, records.as_numpy_iterator())
    assert version.file_version == "brain.Event:2"
    assert (restart.step, restart.session_log.status) == (3, restart.session_log.START)
    assert [event.step for event in rest] == [3, 3, 4, 4]


def test_each_of_several_tasks_has_its_own_events(tmp_path):
    contrary = (X, 1 - BATCH[1], BATCH[2])
    tasks = [EvalTask([BATCH], []), EvalTask([contrary], [], export_prefix="contrary")]
    make_loop(export_prefix="only", eval_tasks=tasks, output_dir=tmp_path).run(1)
    (row,) = logged(tmp_path)
    for folder, tag, name in [
        ("0/eval", "metrics/loss", "eval/loss"),
        ("contrary/eval", "metrics/loss", "eval/contrary/loss"),
        ("train", "training/loss", "train/loss"),
    ]:
        assert_allclose(events_in(tmp_path / folder)[1, tag], row[name], rtol=1e-6)


def test_log_lines_that_no_checkpoint_kept_are_dropped(tmp_path):
    evaluated_loop(output_dir=tmp_path, eval_at=lambda step: True).run(2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "train/loss": 9}\n{"step": 4, "tra')
    evaluated_loop(output_dir=tmp_path, eval_at=lambda step: True).run(1)
    assert [(row["step"], "eval/loss" in row) for row in logged(tmp_path)] == [
        (step, True) for step in (1, 2, 3)
    ]
