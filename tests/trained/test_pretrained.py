"""A pretrained model as a run, against transformers' own models and pipelines."""

import csv
import io
from pathlib import Path

import gin
import jax
import numpy as np
import pytest
from helpers import logged
from numpy.testing import assert_allclose
from trained import tasks

import stackwise
from stackwise.cli import main

pytestmark = pytest.mark.slow

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *tasks.WORDS]
VOCABULARY += ["how", "is", "my", "the", "new", "old", "why", "not"]
TEXTS = ["My new apples", "why is the old river not the violin"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a tiny random BERT as `bert`, and returns it with its tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)

    def save(kind, labels=("no", "yes", "maybe")):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=len(VOCABULARY),
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            initializer_range=0.5,
            id2label=dict(enumerate(labels)),
        )
        model = getattr(transformers, kind)(config).eval()
        tokenizer = transformers.BertTokenizer({x: i for i, x in enumerate(VOCABULARY)})
        for part in (model, tokenizer):
            part.save_pretrained("bert")
        return model, tokenizer

    return save


def pipeline(task, model, tokenizer, **options):
    return pytest.importorskip("transformers").pipeline(task, model, tokenizer=tokenizer, **options)


def command(*arguments):
    gin.clear_config()
    assert main([*arguments, "--traceback"]) == 0


def test_a_classifier_predicts_for_texts_and_pairs_and_embeds(saved, capsys):
    model, tokenizer = saved("BertForSequenceClassification")
    run, theirs = stackwise.load("bert"), pipeline("text-classification", model, tokenizer)
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    ours = [*run.predict(TEXTS), *run.predict(pair, input_columns=list(pair))]
    for mine, reference in zip(ours, theirs([*TEXTS, pair]), strict=True):
        assert mine["prediction"] == reference["label"]
        assert mine["probability"] == pytest.approx(reference["score"], abs=1e-4)
    rows = [{"text": x, "label": y["prediction"]} for x, y in zip(TEXTS, ours, strict=False)]
    assert run.evaluate(rows)["eval/accuracy"] == 1

    command("embed", "bert", f"--text={TEXTS[0]}", f"--text={TEXTS[1]}", "-o", "a.npy")
    states = [model.bert(**tokenizer(x, return_tensors="pt"))[0][0].detach() for x in TEXTS]
    assert_allclose(np.load("a.npy"), [x.numpy().mean(axis=0) for x in states], atol=1e-4)


def test_an_export_says_that_it_takes_no_pairs_and_how_to(saved):
    pytest.importorskip("flatbuffers")
    model, tokenizer = saved("BertForSequenceClassification")
    run, pair = stackwise.load("bert"), {"a": TEXTS[0], "b": TEXTS[1]}
    with pytest.warns(UserWarning, match="takes single texts"):
        assert [x.name for x in run.export("a.stablehlo")] == ["a.tokenizer.json", "a.labels.json"]
    inputs = run.encode(pair, input_columns=["a", "b"])
    stackwise.interop.export(run.model, "b.stablehlo", inputs)
    exported = jax.export.deserialize(bytearray(Path("b.stablehlo").read_bytes()))
    expected = model(**tokenizer(*TEXTS, return_tensors="pt")).logits.detach()
    assert_allclose(exported.call(inputs), expected.numpy(), atol=1e-4)


def test_a_masked_language_model_fills_in(saved):
    theirs = pipeline("fill-mask", *saved("BertForMaskedLM"))("the [MASK] is old")[0]
    (ours,) = stackwise.load("bert").predict(["the [MASK] is old"])
    assert ours == {
        "prediction": [theirs["token_str"]],
        "probability": [pytest.approx(theirs["score"], abs=1e-4)],
    }
    with pytest.raises(ValueError, match=r"has no \[MASK\]"):
        stackwise.load("bert").predict(TEXTS)


def test_a_token_classifier_finds_spans(saved):
    parts = saved("BertForTokenClassification", ["O", "I-X", "B-X", "I-Y"])
    theirs = pipeline("token-classification", *parts, aggregation_strategy="first")(TEXTS)
    assert sum(map(len, theirs)) > 2
    for ours, spans, text in zip(stackwise.load("bert").predict(TEXTS), theirs, TEXTS, strict=True):
        assert ours["prediction"] == [x["entity_group"] for x in spans]
        assert ours["words"] == [text[x["start"] : x["end"]] for x in spans]
        assert_allclose(ours["probability"], [x["score"] for x in spans], atol=1e-4)


@pytest.mark.parametrize(
    ("config", "column"),
    [("finetune_classifier", "prediction"), ("finetune_embedder", "nearest_label")],
)
def test_fine_tuning_starts_from_the_model_and_learns(saved, config, column, capsys):
    saved("BertModel")
    tasks.write_csv("a.csv", tasks.questions(200))
    options = "--model=bert", "--gin=warmup_cosine.max_value=0.01", "--output-dir=run"
    command("train", config, "--data=a.csv", *options)
    first, *_, last = logged("run")
    assert last["eval/loss"] < first["eval/loss"] / 2
    table, original = (
        next(
            iter(stackwise.layers.find_layers(stackwise.load(x).model, "*.Words").values())
        ).weights
        for x in ("run", "bert")
    )
    assert_allclose(table, original)

    tasks.write_csv("b.csv", tasks.questions(20, seed=1))
    capsys.readouterr()
    command("predict", "run", "--data=b.csv")
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row[column] for row in rows] == [row["label"] for row in rows]
