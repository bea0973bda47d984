"""A run notices other data, another tokenizer or other labels, and nothing else."""

import contextlib
import gzip
import json
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
from data.helpers import all_eval_rows, take
from helpers import assert_trees_equal, make_loop
from numpy.testing import assert_equal
from release.programs import FIXTURES

import stackwise
from stackwise import config, data, models, optimizers, supervised
from stackwise import layers as tl
from stackwise.checkpoints.record import read_record
from stackwise.data.run_files import RunFiles
from stackwise.errors import CheckpointError
from stackwise.supervised.training.data_positions import positions_in

ROWS = [f"{i},{i % 7},{'ab'[i % 2]}\n" for i in range(100)]
TEXT = "".join(f"line {i}\n" for i in range(200))
CONFIG = """\
DATA = 'a.csv'
train.inputs = @array_inputs
array_inputs.source = %DATA
array_inputs.batch_size = 4
train.model = @Dense
Dense.n_units = @n_labels()
train.optimizer = @SGD
train.eval_steps = 1
train.metrics = {}
train.random_seed = 0
"""
CHANGED, LEAKS = "has changed", "may include some that the run has trained on"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(ROWS)


def write_table(rows, name="a.csv"):
    Path(name).write_text("x,y,label\n" + "".join(rows))
    return name


def train(steps, *bindings, folder="run"):
    gin.clear_config()
    config.load_config(bindings=[CONFIG, f"train.steps = {steps}", *bindings])
    return supervised.train(folder)


def resumed(before, after):
    """Gives new inputs the position that older ones have reached; returns both streams."""
    old, new = before.train_stream(1), after.train_stream(1)
    take(old, 3)
    new.set_state(old.get_state())
    return old, new


def named(caught):
    return [next(x for x in (LEAKS, CHANGED) if x in str(w.message)) for w in caught]


# Streams, which is all that a `Loop` sees.


def test_the_same_rows_in_another_file_and_format_go_on_as_they_were():
    cells = (row.strip().split(",") for row in ROWS)
    lines = [json.dumps({"x": float(x), "y": int(y), "label": z}) for x, y, z in cells]
    Path("b.jsonl.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    old, new = resumed(data.array_inputs("a.csv"), data.array_inputs("b.jsonl.gz"))
    assert_equal(take(new, 5), take(old, 5))


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (ROWS[::-1], {}, [CHANGED]),
        (["0,0,b\n", *ROWS[1:]], {}, [CHANGED]),
        (ROWS[:20], {}, [CHANGED]),
        ([row.replace(",", ".01,", 1) for row in ROWS], {}, [CHANGED, LEAKS]),
        (
            [row.replace(",", ".01,", i % 4 == 0) for i, row in enumerate(ROWS)],
            {},
            [CHANGED, LEAKS],
        ),
        (ROWS, {"held_out": 0.5}, [CHANGED, LEAKS]),
        (ROWS, {"held_out": 0.01}, [CHANGED]),
    ],
    ids=[
        "sorted",
        "relabelled",
        "cut",
        "all edited",
        "some edited",
        "more held out",
        "fewer held out",
    ],
)
def test_a_change_of_rows_is_named(rows, options, expected):
    saved = data.array_inputs("a.csv").train_stream(1).get_state()
    stream = data.array_inputs(write_table(rows), **options).train_stream(1)
    # With another number of rows, the place in the pass is lost too, which `Loop` says.
    fits = saved["kind"] == stream.get_state()["kind"]
    losing = contextlib.nullcontext() if fits else pytest.raises(ValueError, match="saved from")
    with pytest.warns(UserWarning, match=CHANGED + "|" + LEAKS) as caught, losing:
        stream.set_state(saved)
    assert named(caught) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEXT + "more\n" * 20, [CHANGED]),
        (TEXT[:-100], [CHANGED, LEAKS]),
        (TEXT[500:] + TEXT[:500], [CHANGED, LEAKS]),
    ],
    ids=["appended", "cut", "reordered"],
)
def test_a_change_of_text_is_named_and_so_is_a_leak(text, expected):
    Path("a.txt").write_text(TEXT)
    before = data.text_inputs("a.txt")
    Path("b.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    resumed(before, data.text_inputs("b.txt", encoding="utf-16"))
    Path("a.txt").write_text(text)
    with pytest.warns(UserWarning, match=CHANGED + "|" + LEAKS) as caught:
        _, stream = resumed(before, data.text_inputs("a.txt"))
    assert named(caught) == expected
    if LEAKS in expected:
        with pytest.warns(UserWarning, match=LEAKS):
            data.text_inputs("a.txt").train_stream(1).set_state(stream.get_state())


def test_a_loop_refuses_other_labels_and_keeps_its_weights():
    def loop(**options):
        batches = data.array_inputs("a.csv", batch_size=4).train_stream(1)
        return make_loop(tl.Dense(2), batches, optimizer=optimizers.SGD(), **options)

    loop(output_dir="run").run(1)
    write_table(row.replace("a", "c") for row in ROWS)  # Now "b" has the id 0.
    other = loop()
    weights = other.model.weights
    with pytest.warns(UserWarning, match=CHANGED), pytest.raises(CheckpointError, match="labels"):
        other.load_checkpoint("run")
    assert_trees_equal(other.model.weights, weights)


def test_the_position_of_an_old_run_brings_back_its_split_and_its_tokenizer():
    pytest.importorskip("tokenizers")
    run, table = FIXTURES / "runs/text_classifier", FIXTURES / "reviews.csv"
    inputs = data.text_classification_inputs(table, vocab_size=270, length=32, held_out=0.25)
    stream, batches = inputs.train_stream(1), inputs.eval_stream(1)
    stream.set_state(positions_in(read_record(run / "model.safetensors"))["data/train0"][0])
    tokenizer = json.loads((run / "tokenizer.json").read_text("utf-8"))
    assert json.loads(inputs.tokenizer.to_str())["model"]["vocab"] == tokenizer["model"]["vocab"]
    _, held_out = data.split(data.read_table(table, ["text"]), 0.25)
    ((ids, _, _),) = batches
    texts = [inputs.tokenizer.decode(row[row > 0].tolist()).strip() for row in ids]
    assert texts == [text.lower() for (text,) in held_out]
    assert stream.get_state()["fingerprint"]["split"] == "place"  # For the next resume.


# Run folders.


def test_a_run_follows_its_data():
    train(1)
    metrics = stackwise.load("run").evaluate()
    write_table(ROWS[::-1])
    assert stackwise.load("run").evaluate() == pytest.approx(metrics)
    train(2, f"DATA = {write_table(ROWS, 'moved.csv')!r}")

    write_table([*ROWS, "100,2,a\n"], "moved.csv")
    with pytest.warns(UserWarning, match="moved.csv has changed") as caught:
        stackwise.load("run").evaluate()
    with pytest.warns(UserWarning, match="moved.csv has changed") as caught_again:
        train(3, "DATA = 'moved.csv'")
    assert named(caught) == named(caught_again) == [CHANGED]
    stackwise.load("run").evaluate()  # It has been trained on this data now.


@pytest.mark.parametrize("name", ["labels.json", "columns.json"])
def test_a_missing_or_replaced_file_is_refused(name):
    train(0).save_checkpoint()
    path = Path("run", name)
    names = json.loads(path.read_text())
    path.write_text(json.dumps(names, indent=4), encoding="utf-16")
    stackwise.load("run")
    for change, problem in [
        (lambda: path.write_text(json.dumps(names[::-1])), f"{name} has changed"),
        (path.unlink, f"lacks its {name}"),
    ]:
        change()
        for use in (lambda: train(1), lambda: stackwise.load("run")):
            with pytest.raises((ValueError, FileNotFoundError), match=problem):
                use()


def test_the_checkpoint_of_a_run_with_other_labels_is_refused():
    train(1)
    other = write_table((row.replace("a", "c") for row in ROWS), "b.csv")
    train(1, f"DATA = {other!r}", folder="other")
    shutil.copy("other/model.safetensors", "run")
    run = stackwise.load("run")
    for use in (run.evaluate, lambda: run.predict("a.csv")):
        with pytest.raises(CheckpointError, match=r"labels\.json that the checkpoint was trained"):
            use()


def test_input_columns_may_be_renamed_but_not_moved():
    def train_on(steps, columns, path="a.csv"):
        macros = f"DATA = {path!r}", f"INPUT_COLUMNS = {columns}"
        train(steps, *macros, "array_inputs.input_columns = %INPUT_COLUMNS")

    train_on(1, ["x", "y"])
    run, problem = stackwise.load("run"), "trained on the input columns 'x', 'y'"
    Path("b.csv").write_text("x,z,label\n" + "".join(ROWS))
    assert run.predict("b.csv", input_columns=["x", "z"]) == run.predict("a.csv")
    for use in (run.evaluate, run.predict):
        with pytest.raises(CheckpointError, match=problem):
            use("a.csv", input_columns=["y", "x"])
    with pytest.raises(CheckpointError, match=problem):
        train_on(2, ["y", "x"])
    with pytest.warns(UserWarning, match="INPUT_COLUMNS"):
        train_on(2, ["x", "z"], "b.csv")


def test_without_its_record_a_run_has_the_split_of_its_checkpoint():
    expected = train(0)
    expected.save_checkpoint()
    metrics, record = stackwise.load("run").evaluate(), Path("run/origin.json").read_text()
    Path("run/origin.json").unlink()
    assert stackwise.load("run").evaluate() == metrics
    assert_equal(
        list(train(0).eval_tasks[0].labeled_data), list(expected.eval_tasks[0].labeled_data)
    )
    assert Path("run/origin.json").read_text() == record


def test_inputs_that_are_made_of_several_sources_are_each_compared_with_their_own():
    def inputs():
        first, second = data.array_inputs("a.csv"), data.array_inputs("b.csv")
        return data.Inputs(lambda n: (x for x in first.train_stream(n)), second.eval_stream)

    def run():
        return supervised.train("run", tl.Dense(2), inputs=inputs, steps=0)

    write_table(ROWS[:50], "b.csv")
    run().save_checkpoint()
    run()
    write_table(ROWS[:60], "b.csv")
    with pytest.warns(UserWarning, match="b.csv has changed"):
        run()


def test_first_weights_that_had_other_labels_are_named():
    train(0).save_checkpoint()
    train(0, "train.init_checkpoint = 'run'", folder="same")
    write_table(row.replace("a", "c") for row in ROWS)
    with pytest.warns(UserWarning, match=r"init_checkpoint comes with run.labels\.json"):
        train(0, "train.init_checkpoint = 'run'", folder="other")


def test_odd_labels_are_read_back():
    labels = ["İ", "ß\x00", "\ufeffa", '"\\', "日本", "x" * 100_000]
    inputs = data.array_inputs([([float(i)], labels[i % 6]) for i in range(60)])
    inputs.save_to("run")
    names = RunFiles.saved_in(Path("run")).value("labels.json")
    assert names == inputs.label_names == sorted(labels, key=str.casefold)


# Runs of the release.


@pytest.fixture
def _among_old_runs(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, "release"))


@pytest.mark.usefixtures("_among_old_runs")
def test_rows_added_to_an_old_runs_data_are_named_as_a_leak():
    table = Path("table.csv").read_text()
    Path("table.csv").write_text(table + "".join(table.splitlines(keepends=True)[1:3]))
    with pytest.warns(UserWarning, match=CHANGED + "|" + LEAKS) as caught:
        stackwise.load("runs/wrapped_optimizer").evaluate()
    assert named(caught) == [CHANGED, LEAKS]


@pytest.mark.usefixtures("_among_old_runs")
def test_ready_made_inputs_take_the_split_of_an_old_run():
    inputs = data.array_inputs("table.csv", batch_size=4, held_out=0.25)
    pruned = optimizers.Prune(optimizers.Adam(), 0.5, first_step=1, last_step=7, every=1)
    optimizer = optimizers.Accumulate(optimizers.MovingAverage(pruned, 0.8), 2)
    with pytest.warns(UserWarning, match="other settings"):
        supervised.train(
            "runs/wrapped_optimizer",
            models.MLP((6, 3)),
            inputs=inputs,
            optimizer=optimizer,
            steps=4,
        )
    _, held_out = data.split(data.read_table("table.csv", inputs.files.value("columns.json")), 0.25)
    assert_equal(all_eval_rows(inputs)[0], np.float32(list(held_out)))


@pytest.mark.usefixtures("_among_old_runs")
def test_an_old_language_model_without_its_tokenizer_is_not_taken_for_one_of_bytes():
    with Path("runs/language_model/config.gin").open("a") as file:
        file.write("text_inputs.vocab_size = 300\n")
    with pytest.raises(FileNotFoundError, match=r"lacks its tokenizer\.json"):
        stackwise.load("runs/language_model")
