"""Runs the Python and gin examples in the README and the docs."""

import re
from pathlib import Path

import pytest

from stackwise import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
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
