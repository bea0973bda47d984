"""The config `finetune_seq2seq`, on a tiny T5."""

import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
from trained import tasks

import stackwise
from stackwise import interop
from stackwise import layers as tl
from stackwise.cli import main

tokenizers = pytest.importorskip("tokenizers")


def command(*arguments):
    gin.clear_config()
    assert main([*arguments, "--traceback"]) == 0
    gin.clear_config()


@pytest.mark.slow
def test_it_learns_and_its_adapter_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "transformers" / "t5", "base")
    ids = {word: i for i, word in enumerate(["<pad>", "</s>", *"0123456789"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    tokenizer.add_special_tokens(["<pad>", "</s>"])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save("base/tokenizer.json")
    rows = [{"source": " ".join(f"{i:02}"), "target": "7"} for i in range(80)]
    tasks.write_csv("rows.csv", rows)
    train = ["train", "finetune_seq2seq", "--data=rows.csv", "--output-dir=run"]
    command(*train, "--gin=PRETRAINED='base'", "--gin=warmup_cosine.max_value=0.02")
    command("export", "run", "--adapter")

    run = stackwise.load("run")
    inputs = np.array([[3, 4, 1]], np.int32), np.array([[9, 1]], np.int32)
    models = run.model, interop.from_pretrained("run/adapter")
    tuned, loaded = (tl.Accelerate(model)(inputs)[0] for model in models)
    np.testing.assert_allclose(loaded, tuned, atol=1e-5)
    assert run.evaluate()["eval/exact_match"] == 1
