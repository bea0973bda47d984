"""Shows how the time and the memory of each shipped task grow when it has ten times the rows.

It times `train` for one epoch and then `predict` on the same rows, less what both take for a few
rows, which is mostly compiling. Memory is the peak of what is not mapped from files.
It needs Linux.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

N_FEW = 500
# For each config: the rows of the smaller run, and its columns.
TASKS = {
    "table": (10_000, ["--label-column=price"]),
    "image_classifier": (2_000, []),
    "seq2seq": (1_000, ["--input-column=word", "--label-column=label"]),
    "text_pairs": (8_000, ["--input-column=text", "--input-column=word"]),
    "text_classifier": (20_000, []),
}


def write_data(config: str, folder: Path, n_rows: int) -> Path:
    rng, words = np.random.default_rng(0), [f"w{i}x" for i in range(500)]
    if config == "image_classifier":
        for i in range(n_rows):
            path = folder / "images" / str(i % 2) / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (28, 28), np.uint8)).save(path)
        return folder / "images"
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["area", "text", "word", "label", "price"])
        for ids in rng.integers(len(words), size=(n_rows, 6)).tolist():
            text, word = " ".join(words[i] for i in ids), words[ids[0]] + words[ids[1]][:2]
            writer.writerow([ids[1] / 7, text, word, "abc"[ids[0] % 3], ids[1] + ids[2] / 9])
    return folder / "rows.csv"


def measure(*arguments: str) -> np.ndarray:
    """Runs a command, and returns its seconds of CPU time and its peak in megabytes."""
    command, peak = [sys.executable, "-m", "stackwise", *arguments, "--no-compilation-cache"], 0
    before = sum(os.times()[2:4])
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return np.array([sum(os.times()[2:4]) - before, peak / 1000])


def train_and_predict(config: str, n_rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = f"--data={write_data(config, Path(folder), n_rows)}", f"{folder}/run"
        options = "--epochs=1", "--gin=EarlyStopping.patience=100", *TASKS[config][1]
        training = measure("train", config, data, f"--output-dir={run}", *options)
        predicting = measure("predict", run, data)
    return training[0] + predicting[0], max(training[1], predicting[1])


def main() -> None:
    for config in sys.argv[1:] or TASKS:
        n = TASKS[config][0]
        sizes = N_FEW, N_FEW + n, N_FEW + 10 * n
        (fixed, _), (short, small), (long, large) = (train_and_predict(config, x) for x in sizes)
        print(
            f"{config:<17} {n:>6,} rows more take {short - fixed:.0f} s, and ten times as many "
            f"{(long - fixed) / (short - fixed):.1f}x that; {small:.0f} MB, then {large:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
