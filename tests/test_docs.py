"""Runs the Python, gin and shell examples in the README and the docs."""

import json
import re
import runpy
import shlex
from pathlib import Path

import gin
import pytest
from trained import tasks

from stackwise import cli, config, interop

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def is_slow(page, language):
    return bool(re.search("distilgpt2|train seq2seq", "".join(blocks(page, language))))


def pages_with(language):
    """Returns the pages that have such examples. Downloading or training many models is slow."""
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow(page, language))
        for page in PAGES
        if blocks(page, language)
    ]


def skip_without_its_needs(examples):
    needs = {"export": "flatbuffers", "plot": "matplotlib", "text_classifier": "tokenizers"}
    for word, module in (needs | {"distilgpt2": "huggingface_hub"}).items():
        if word in examples:
            pytest.importorskip(module)
    try:
        if "distilgpt2" in examples:
            interop.load_tokenizer("distilbert/distilgpt2")
    except FileNotFoundError as error:
        pytest.skip(str(error))


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run(page, tmp_path, monkeypatch):
    """Training is cut short. `test_installation.py` does what the lines with pip do."""
    skip_without_its_needs(examples := "".join(blocks(page, "sh")))
    monkeypatch.chdir(tmp_path)
    Path("my_text.txt").write_text("One line of a text.\n" * 300)
    Path("reviews.csv").write_text(
        "text,label\n" + "".join(f"{i} stars,{i % 2}\n" for i in range(60))
    )
    tasks.write_csv("houses.csv", tasks.houses(30))
    tasks.write_csv("dates.csv", [{"source": f"{i} May", "target": i} for i in range(60)])
    if "photos" in examples:
        tasks.write_images("photos", 20)
    for name in re.findall(r"\w+\.py", examples):
        Path(name).write_text("assert __name__ == '__main__'")
    monkeypatch.setattr("stackwise.compat.install", lambda: None)  # It would outlast the test.
    monkeypatch.setattr("sys.argv", [])
    for command in re.findall(r"(?m)(?:^|&& )stackwise (.*)", examples):
        arguments = shlex.split(command, comments=True)
        gin.clear_config()
        assert cli.main(arguments + ["--steps", "1"] * (arguments[0] == "train")) == 0


def test_the_notebook_is_the_tour_of_layers():
    notebook = json.loads((ROOT / "docs" / "tour.ipynb").read_text("utf-8"))
    assert notebook == runpy.run_path(str(ROOT / "docs" / "make_tour.py"))["notebook"]
    code = [cell["source"] + "\n" for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert code == blocks(ROOT / "docs" / "layers.md", "python")


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    skip_without_its_needs("".join(blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "gin")])
def test_gin_examples_train(text, tmp_path):
    from stackwise.supervised import train

    config.load_config(bindings=[text, "train.steps = 1"])
    assert train(tmp_path).step == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
