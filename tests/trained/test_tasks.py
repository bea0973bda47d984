"""Each shipped task, from one `train` to predictions in the user's own terms."""

import csv
import functools
import io
import json
import shutil
from pathlib import Path

import gin
import jax
import numpy as np
import pytest
from helpers import logged
from numpy.testing import assert_allclose, assert_equal
from trained import tasks

import stackwise
from stackwise import data, models, optimizers
from stackwise import layers as tl
from stackwise.cli import main
from stackwise.errors import ConfigError
from stackwise.supervised import Loop, TrainTask
from stackwise.trained import matching, pictures

pytest.importorskip("tokenizers")

MORE = {
    "table": ["--epochs=80", "--gin=train.permanent_checkpoints_at=[25]"],
    "image_classifier": ["--epochs=20"],
    "seq2seq": ["--epochs=25"],
    "text_pairs": ["--epochs=2"],
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def trained(config):
        folder = tmp_path_factory.mktemp(config)
        command(*tasks.arguments(config, folder), *MORE[config], f"--output-dir={folder / 'run'}")
        return stackwise.load(folder / "run")

    return trained


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    gin.clear_config()
    assert main([*map(str, arguments), "--traceback"]) == 0
    gin.clear_config()


def printed_rows(capsys, *arguments):
    capsys.readouterr()
    command(*arguments)
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_a_table_predicts_in_its_unit_from_any_kind_of_rows(run_of, capsys):
    run, rows = run_of("table"), tasks.houses(20, seed=1)
    prices = np.array([row["price"] for row in rows])
    predictions = run.predict(rows)
    errors = [x["prediction"] for x in predictions] - prices
    assert np.abs(errors).mean() < 5000
    scores = run.evaluate(rows)
    assert scores["eval/mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["eval/r2"] == pytest.approx(1 - np.mean(errors**2) / prices.var(), abs=1e-4)

    tasks.write_csv("new.csv", rows)
    assert run.predict("new.csv") == run.predict(iter(rows)) == predictions
    assert run.predict(pytest.importorskip("pandas").DataFrame(rows)) == predictions
    assert run.predict(rows[0]) == [pytest.approx(predictions[0], rel=1e-5)]
    first = printed_rows(capsys, "predict", run.folder, "--data=new.csv")[0]
    assert float(first["prediction"]) == pytest.approx(predictions[0]["prediction"])


def test_the_best_checkpoint_is_the_default_and_others_can_be_chosen(run_of):
    run = run_of("table")
    losses = {line["step"]: line["eval/loss"] for line in logged(run.folder)}
    assert run.evaluate()["eval/loss"] == pytest.approx(min(losses.values()), rel=1e-4)
    early = stackwise.load(run.folder, checkpoint=25)
    assert early.evaluate()["eval/loss"] == pytest.approx(losses[25], rel=1e-4)
    for checkpoint in ("last", max(losses)):
        assert stackwise.load(run.folder, checkpoint=checkpoint).checkpoint.stem == "model"
    with pytest.raises(FileNotFoundError, match=r"no checkpoint of step 3, only of \[25, "):
        stackwise.load(run.folder, checkpoint=3)


def test_the_vectors_are_what_the_last_layer_gets(run_of):
    run, rows = run_of("table"), tasks.houses(20, seed=1)
    tasks.write_csv("new.csv", rows)
    command("embed", run.folder, "--data=new.csv", "-o", "vectors.npy")
    members = np.load("vectors.npy").reshape(20, 2, -1)
    kernel, bias = run.model.sublayers[-2].weights
    assert_allclose(members.mean(axis=1) @ kernel + bias, run.model(run.encode(rows)), atol=1e-4)


def test_a_run_that_has_stopped_early_stays_as_it_is(tmp_path, capsys):
    train = (
        *tasks.arguments("table", tmp_path),
        "--output-dir=run",
        "--gin=EarlyStopping.min_delta=99",
    )
    command(*train, "--gin=EarlyStopping.patience=1")
    before = Path("run/model.safetensors").read_bytes()
    assert "area    number" in capsys.readouterr().out
    command(*train, "--gin=EarlyStopping.patience=1")
    assert "The run has stopped at step 25" in capsys.readouterr().out
    assert Path("run/model.safetensors").read_bytes() == before


def test_images_are_classified_from_folders_tables_and_memory(run_of, capsys):
    image = pytest.importorskip("PIL.Image")
    run = run_of("image_classifier")
    tasks.write_images("new", 4)
    assert run.evaluate("new")["eval/accuracy"] == 1
    rows = printed_rows(capsys, "predict", run.folder, "--data=new")
    assert [row["prediction"] for row in rows] == [row["image"].split("/")[0] for row in rows]
    tasks.write_csv("new/paths.csv", [{"image": "blue/1.jpg"}])
    sources = (
        "new/paths.csv",
        "new/blue/1.jpg",
        ["new/blue/1.jpg"],
        [image.new("RGB", (50, 30), "blue")],
    )
    assert [run.predict(source)[0]["prediction"] for source in sources] == ["blue"] * 4
    Path("new/paths.csv").unlink()
    Path("new/red/0.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"0\.png cannot be read as an image"):
        run.evaluate("new")


def test_seq2seq_writes_its_answers(run_of, capsys):
    run, sources = run_of("seq2seq"), ["why apple", "my engine", "is violin"]
    rows = [
        {"source": x, "target": y} for x, y in zip(sources, ["APPLE", "ENGINE", "no"], strict=True)
    ]
    assert [x["prediction"] for x in run.predict(sources)] == ["APPLE", "ENGINE", "VIOLIN"]
    assert run.evaluate(rows)["eval/exact_match"] == pytest.approx(2 / 3)
    capsys.readouterr()
    command("generate", run.folder, "--prompt=old river")
    assert capsys.readouterr().out == "RIVER\n"
    with pytest.warns(UserWarning, match="make no difference"):
        assert run.generate("old river", max_tokens=2) == "RIVER"
    padded = run.embed([sources[0], "a long text that needs more padding"])
    assert_allclose(padded[0], run.embed(sources)[0], atol=1e-5)


def test_matching_finds_the_nearest_text(run_of, capsys, monkeypatch):
    monkeypatch.setattr(matching, "_QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(matching, "_CANDIDATES_AT_ONCE", 7)
    run, rows = run_of("text_pairs"), tasks.questions(16, seed=1)
    vectors = run.embed(rows)
    cosines = vectors @ vectors.T - 9 * np.eye(16)
    found = run.predict(rows)
    assert_allclose(cosines[range(16), [x["row"] for x in found]], cosines.max(axis=1), atol=1e-5)
    assert_allclose([x["similarity"] for x in found], cosines.max(axis=1), atol=1e-5)
    assert [x["nearest_label"] for x in found] == [row["label"] for row in rows]
    assert run.evaluate(rows)["eval/nearest_accuracy"] == 1
    pair = {"a": rows[0]["text"], "b": rows[1]["text"]}
    similarity = pytest.approx(cosines[0, 1], abs=1e-5)
    assert run.predict(pair, input_columns=["a", "b"]) == [{"similarity": similarity}]

    tasks.write_csv("known.csv", rows)
    (row,) = printed_rows(capsys, "predict", run.folder, "--text=a river", "--among=known.csv")
    assert (row["text"], row["nearest_label"]) == ("a river", "river")
    with pytest.raises(ValueError, match="Give those to search with --among"):
        run.predict(["a river"])
    with pytest.raises(FileNotFoundError, match="A text goes in a list"):
        run.predict("a river")


def test_pairs_are_scored_by_their_cosine(run_of):
    roc_auc_score = pytest.importorskip("sklearn.metrics").roc_auc_score
    run, words = run_of("text_pairs"), tasks.WORDS
    pairs = [{"a": f"my {x}", "b": f"the {x}", "same": 1} for x in words]
    pairs += [
        {"a": "my apple", "b": "the river", "same": 0},
        {"a": "my new apple", "b": "the violin", "same": 1},
    ]
    columns = {"input_columns": ["a", "b"], "label_column": "same"}
    scores = run.evaluate(pairs, **columns)
    cosines = [x["similarity"] for x in run.predict(pairs, **columns)]
    assert scores["eval/auc"] == pytest.approx(roc_auc_score([x["same"] for x in pairs], cosines))
    assert scores["eval/nearest_accuracy"] == pytest.approx(4 / 5)


def test_an_exported_text_model_takes_any_length_and_has_its_tokenizer(run_of):
    pytest.importorskip("flatbuffers")
    run = run_of("text_pairs")
    command("export", run.folder, "-o", "towers.stablehlo")
    exported = jax.export.deserialize(bytearray(Path("towers.stablehlo").read_bytes()))
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file("towers.tokenizer.json")
    texts = ["apple", "why is the old engine not new"]
    ids = [np.int32([tokenizer.encode(text).ids]) for text in texts]
    assert_allclose(np.concatenate(exported.call(*ids)), run.embed(texts), atol=1e-5)
    assert json.loads(Path("towers.inputs.json").read_text())["arguments"]["length"] == 128


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (lambda i, word: len(word) + i / 1e4, pytest.approx(6, abs=0.2)),
        (lambda i, word: [word, "any"], pytest.approx(["any", "engine"])),
    ],
    ids=["numbers", "sets"],
)
def test_texts_may_have_numbers_or_sets_as_labels(label, expected, tmp_path):
    rows = [row | {"label": label(i, row["label"])} for i, row in enumerate(tasks.questions(200))]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(*tasks.arguments("text_classifier", tmp_path), "--data=a.jsonl", "--epochs=30")
    prediction = stackwise.load("runs/text_classifier-a").predict(["why is the engine"])[0][
        "prediction"
    ]
    assert (sorted(prediction) if isinstance(prediction, list) else prediction) == expected


def test_a_run_from_python_opens_given_its_model():
    rows = tasks.houses(60)
    inputs = data.table_inputs(rows, label_column="place", n_bins=2, seed=0)
    model = tl.Serial(tl.Dropout(0.5), models.MLP((2,)))
    task = TrainTask(inputs.train_stream(1), tl.WeightedCategoryCrossEntropy(), optimizers.SGD(0.1))
    Loop(model, task, output_dir="run").run(3)
    inputs.save_to("run")
    with pytest.raises(ConfigError, match=r"stackwise\.load\(folder, model=model\)"):
        stackwise.load("run")
    run = stackwise.load("run", model=tl.Serial(tl.Dropout(0.5), models.MLP((2,))))
    predictions = run.predict(rows)
    expected = inputs.decode(model.with_mode("eval")(run.encode(rows)))
    assert predictions == [pytest.approx(x, abs=1e-5) for x in expected]
    are_right = [x["prediction"] == row["place"] for x, row in zip(predictions, rows, strict=True)]
    assert run.evaluate(rows)["eval/accuracy"] == pytest.approx(np.mean(are_right))


@pytest.mark.parametrize(
    ("config", "words"), [("table", "true price"), ("image_classifier", "blue")]
)
def test_plot_draws_the_predictions(run_of, config, words):
    pytest.importorskip("matplotlib")
    command("plot", run_of(config).folder, "-o", "a.svg")
    assert words in Path("a-predictions.svg").read_text()


@pytest.mark.filterwarnings("always::UserWarning")
def test_plot_draws_the_curves_without_the_data(run_of, capsys):
    pytest.importorskip("matplotlib")
    config = shutil.copytree(run_of("table").folder, Path("run")) / "config.gin"
    config.write_text(config.read_text().replace("data.csv", "gone.csv"))
    command("plot", "run")
    assert "The predictions are not drawn" in capsys.readouterr().err
    assert [path.name for path in Path("run").glob("*.png")] == ["curves.png"]


def test_the_confusion_matrix_merges_rare_labels(monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_LABELS", 3)
    truths, predictions = np.array([[3, 3, 1, 1, 0, 2], [3, 1, 1, 0, 2, 3]])
    matrix, names = pictures.confusions(truths, predictions, list("abcd"))
    assert_equal((matrix, names), ([[1, 0, 1], [1, 1, 0], [0, 1, 1]], ["b", "d", "(all others)"]))
