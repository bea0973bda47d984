"""Writes a release's fixtures: `python -m release.record`, from `tests/`, with it installed."""

import gzip
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import gin
import numpy as np
from release import interface, programs

from stackwise import fastmath


def write_data():
    generator = np.random.default_rng(0)
    words = ["the", "cat", "sat", "on", "a", "mat", "good", "dull", "fine", "bad"]
    lines = [" ".join(generator.choice(words, 5)) for _ in range(24)]
    Path("text.txt").write_text("".join(f"{line}\n" for line in lines))
    reviews = [f"{line},{'Good' if 'good' in line else 'bad'}\n" for line in lines[:16]]
    Path("reviews.csv").write_text("text,label\n" + "".join(reviews))
    rows = generator.normal(size=(16, 3)).round(2)
    table = [f"{a},{b},{c},{'xyz'[np.argmax([a, b, c])]}\n" for a, b, c in rows]
    Path("table.csv").write_text("width,height,depth,label\n" + "".join(table))
    images = generator.integers(256, size=(16, 6, 6), dtype=np.uint8)
    np.savez("images.npz", x=images, y=np.arange(16) % 3)


def record_runs():
    for name in programs.USES:
        programs.train_run(name, 4)
    programs.run_trax_script()
    shutil.copytree("runs", "at_step_4", ignore=shutil.ignore_patterns("train", "eval", ".lock"))
    expected = {
        name: {"printed": programs.use_run(name), "metrics": programs.train_run(name, 8)}
        for name in programs.USES
    }
    expected["alias"] = {
        "outputs": programs.run_trax_script(),
        "metrics": programs.metrics_in("runs/alias"),
    }
    shutil.rmtree("runs")
    Path("at_step_4").rename("runs")
    return expected


def record_pickles():
    gin.clear_config()
    random.seed(0)
    pickled = {"models": programs.make_pickled(), "layers": programs.make_layers()}
    content = pickle.dumps(pickled, protocol=4)
    Path("pickles.pkl.gz").write_bytes(gzip.compress(content, mtime=0))
    models = pickle.loads(content)["models"]
    return {name: programs.use_pickled(*parts) for name, parts in models.items()}


def write_json(name, sections):
    """Writes one line for each entry of each section."""
    blocks = [
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items())
        + "\n}"
        for title, entries in sections.items()
    ]
    Path(name).write_text("{" + ",\n".join(blocks) + "}\n")


if __name__ == "__main__":
    assert fastmath.global_device_count() == 1
    os.chdir(programs.FIXTURES)
    write_json("interface.json", interface.describe())
    write_data()
    write_json("expected.json", {"runs": record_runs(), "pickles": record_pickles()})
