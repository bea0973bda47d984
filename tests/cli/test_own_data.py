import csv
import io
import json
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import logged
from numpy.testing import assert_allclose

pytestmark = pytest.mark.filterwarnings("always::UserWarning", "always::UnicodeWarning")

WORDS = {"Good": ["fine", "great", "lovely"], "Bad": ["dull", "awful", "poor"]}
TABLE = """\
DATA = None
train.inputs = @array_inputs
array_inputs.source = %DATA
array_inputs.regression = True
train.model = @Dense
Dense.n_units = 1
train.loss_fn = @L2Loss
train.optimizer = @SGD
train.lr_schedule_fn = @constant
constant.value = 0.2
train.steps = 100
"""


def write_reviews(path, header, n, labels=WORDS):
    draw = random.Random(n)
    rows = [
        (f"It was {draw.choice(labels[x])}, really", x) for x in draw.choices(list(labels), k=n)
    ]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *(row[: len(header)] for row in rows)])
    return [label for _, label in rows]


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        (["text", "label"], []),
        (["Review", "mood"], ["--input-column", "review", "--label-column", "mood"]),
    ],
)
def test_from_a_table_to_predictions(stackwise, header, flags):
    pytest.importorskip("tokenizers")
    write_reviews("reviews.csv", header, 100)
    train = ["train", "text_classifier", "--data", "reviews.csv", "--output-dir", "run", *flags]
    assert stackwise(*train, "--steps", "80")[::2] == (0, "")
    assert json.loads(Path("run/labels.json").read_text()) == ["Bad", "Good"]
    last = logged("run")[-1]
    assert stackwise("eval", "run")[1].split()[:2] == ["eval/loss", f"{last['eval/loss']:.4f}"]

    write_reviews("reviews.csv", header, 100, WORDS | {"Meh": ["so-so"]})
    status, _, errors = stackwise(*train, "--steps", "90")
    assert (status, "the label 'Meh' is not among those of the run" in errors) == (1, True)

    Path("reviews.csv").unlink()
    expected = write_reviews("new.csv", header[:1], 35)
    status, output, errors = stackwise("predict", "run", "--data", "new.csv")
    assert (status, errors, [row["prediction"] for row in table(output)]) == (0, "", expected)
    write_reviews("new.csv", header, 35, {"good": WORDS["Good"]})
    assert stackwise("eval", "run", "--data", "new.csv")[1].split()[2:4] == [
        "eval/accuracy",
        "1.0000",
    ]
    assert "512,130 weights" in stackwise("summary", "run", "--diagram", "model.svg")[1]
    assert "MeanOverTokens" in Path("model.svg").read_text()


@pytest.fixture
def regression(stackwise):
    Path("table.gin").write_text(TABLE)
    x = np.random.default_rng(0).standard_normal((50, 2))
    np.savetxt("a.csv", np.c_[x, x @ [2, -1]], delimiter=",", header="a,b,label", comments="")
    assert stackwise("train", "table.gin", "--data", "a.csv", "--output-dir", "run")[::2] == (0, "")


def test_columns_are_matched_by_name(stackwise, regression):
    Path("new.csv").write_text("id;B;a\nfirst;1;3\n")
    assert stackwise("predict", "run", "--data", "new.csv", "-o", "out.csv")[0] == 0
    assert "will hold CSV" in stackwise("predict", "run", "--data", "new.csv", "-o", "a.xlsx")[2]
    (row,) = table(Path("out.csv").read_text())
    assert (row["id"], float(row["prediction"])) == ("first", pytest.approx(5, abs=1e-3))
    assert (
        "would replace the data"
        in stackwise("predict", "run", "--data", "new.csv", "-o", "new.csv")[2]
    )


def test_export(stackwise, regression):
    pytest.importorskip("flatbuffers")
    assert "which a run needs" in stackwise("export", "run", "-o", "run/model.safetensors")[2]
    assert stackwise("export", "run")[0] == 0
    model = jax.export.deserialize(bytearray(Path("run/model.stablehlo").read_bytes()))
    assert_allclose(model.call(np.float32([[3, 1]])), [[5]], atol=1e-3)


def test_plot(stackwise, regression):
    pytest.importorskip("matplotlib")
    assert stackwise("plot", "run", "run/", "-o", "curves.svg")[::2] == (0, "")
    assert "eval, run/" in Path("curves.svg").read_text()
    assert "Choose from" in stackwise("plot", "run", "--metric", "acc")[2]


def test_the_summary_of_a_config(stackwise):
    assert stackwise("summary", "tiny.gin", "--gin", "Embedding.d_feature = 2")[1].endswith(
        "1,280 weights.\n"
    )


def test_a_language_model_keeps_its_tokenizer(stackwise):
    pytest.importorskip("tokenizers")
    Path("abc.txt").write_text("one two three " * 100)
    sizes = [
        f"--gin={x} = 270"
        for x in ("text_inputs.vocab_size", "Embedding.vocab_size", "Dense.n_units")
    ]
    assert stackwise("train", "tiny.gin", "--data", "abc.txt", *sizes)[::2] == (0, "")
    Path("abc.txt").unlink()
    options = ["--prompt", " two", "--max-tokens", "10", "--top-p", "0.5"]
    assert (
        stackwise("generate", "runs/tiny-abc", *options)[1]
        == " two" + " three one two" * 3 + " three\n"
    )


def test_predictions_and_messages_stay_text(stackwise, regression):
    Path("new.csv").write_text("=id,a,b,note,note\n@SUM(A1),-3,-1,\x1b[2J,007\n")
    status, output, _ = stackwise("predict", "run", "--data", "new.csv")
    header, (*cells, prediction) = csv.reader(io.StringIO(output))
    assert (status, header) == (0, ["'=id", "a", "b", "note", "note.1", "prediction"])
    assert cells == ["'@SUM(A1)", "-3", "-1", "\\x1b[2J", "007"]
    assert float(prediction) == pytest.approx(-5, abs=1e-3)
    assert "\\x1b[2J.csv does not exist" in stackwise("eval", "run", "--data", "\x1b[2J.csv")[2]


def test_an_encoding_holds_for_the_file_that_it_is_given_with(stackwise):
    Path("table.gin").write_text(TABLE)
    text = "длина,label\n" + "".join(f"{i / 10},{i / 5}\n" for i in range(10))
    Path("old.csv").write_text(text, "cp1251")
    Path("new.csv").write_text(text, "utf-8")
    old = "--data", "old.csv", "--encoding", "cp1251"
    assert stackwise("summary", "table.gin", *old)[::2] == (0, "")
    assert stackwise("train", "table.gin", *old, "--output-dir", "run")[::2] == (0, "")
    assert stackwise("eval", "run")[::2] == (0, "")
    for command in ("eval", "predict"):
        result = stackwise(command, "run", *old)
        assert (result, result[::2]) == (stackwise(command, "run", "--data", "new.csv"), (0, ""))
    assert "old.csv:1: the file is not UTF-8" in stackwise("predict", "run", *old[:2])[2]


def test_the_advice_for_numeric_labels_works(stackwise):
    pytest.importorskip("tokenizers")
    rows = (f"{'good' if i % 2 else 'bad'},{i % 2 * 2 - 1 + i / 1e4}\n" for i in range(60))
    Path("a.csv").write_text("text,label\n" + "".join(rows))
    train = (
        "train",
        "text_classifier",
        "--data",
        "a.csv",
        "--output-dir",
        "run",
        "--gin=VOCAB_SIZE=300",
    )
    train += (
        "--steps=150",
        "--gin=text_classification_inputs.length=4",
        "--gin=BagOfTokens.dropout=0",
    )
    assert "`regression=True`" in stackwise(*train, "--task=classification")[2]
    bindings = [
        "--gin=text_classification_inputs.regression = True",
        "--gin=BagOfTokens.n_classes = 1",
        "--gin=train.loss_fn = @L2Loss",
        "--gin=train.metrics = {}",
    ]
    assert stackwise(*train, *bindings)[::2] == (0, "")
    predictions = table(stackwise("predict", "run", "--data", "a.csv")[1])[:2]
    assert [float(x["prediction"]) for x in predictions] == pytest.approx([-1, 1], abs=0.2)


def test_a_full_disk_is_not_blamed_on_the_config(stackwise, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("stackwise.data.streams.spooling._Spool.write", fail)
    assert stackwise("train", "tiny.gin")[2] == "error: [Errno 28] No space left on device\n"
