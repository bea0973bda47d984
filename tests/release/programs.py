"""Programs written against release 11cc20f. They must keep working as they are."""

import contextlib
import io
import json
import runpy
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np

from stackwise import cli, data, fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask

FIXTURES = Path(__file__).parents[1] / "fixtures" / "11cc20f"

# Runs. Each is `runs/<name>`, trained from `<name>.gin` to step 4 in the folder of the fixtures.

USES = {
    "language_model": [
        ["eval"],
        ["generate", "--prompt", "the ", "--max-tokens", "30", "--seed", "1", "--top-k", "9"],
    ],
    "text_classifier": [["eval"], ["predict", "--data", "reviews.csv"]],
    "image_classifier": [["eval"], ["predict", "--data", "images.npz"]],
    "wrapped_optimizer": [["eval"], ["predict", "--data", "table.csv"]],
    "optax": [["eval", "--data", "table.csv"], ["predict", "--data", "table.csv"]],
}


def command(*arguments):
    """Runs the command `stackwise`, and returns what it printed."""
    gin.clear_config()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main([*arguments, "--traceback"]) == 0
    return output.getvalue()


def use_run(name):
    """Returns what the commands print for a run."""
    return [command(verb, f"runs/{name}", *options) for verb, *options in USES[name]]


def train_run(name, steps):
    """Trains up to a step, and returns the run's metrics."""
    command("train", f"{name}.gin", "--steps", str(steps))
    return metrics_in(f"runs/{name}")


def run_trax_script():
    """Runs the script in a process of its own, since the alias cannot be undone."""
    arguments = [sys.executable, "-m", "stackwise", "run", "trax_script.py"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def metrics_in(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: x for k, x in line.items() if not k.endswith("per_second")} for line in lines]


# Pickles.

IDS = (np.arange(32, dtype=np.int32).reshape(4, 8) * 7 + 3) % 11
SMALL = {"d_model": 8, "d_ff": 16, "n_layers": 1, "n_heads": 2, "max_len": 16}


def make_pickled():
    """Returns, by name, an initialised model of ids with its loss and an optimizer."""
    shared = tl.Dense(6)
    methods = tl.Serial(
        tl.ShiftRight(),
        tl.Embedding(11, 6),
        tl.Remat(tl.Residual(shared, tl.BatchNorm(axis=(0, 1)), tl.Dropout(0.2))),
        tl.WeightNoise(shared, 0.1),
        tl.Branch([], [tl.Mean(), tl.AuxiliaryLoss()]),
        tl.RunningNormalize(),
        tl.LSTM(6),
        tl.Ensemble(lambda: tl.Dense(11), 2),
        tl.EnsembleMean(),
    )
    made = {
        "transformer": (
            tl.Serial(*models.TransformerLM(11, **SMALL).sublayers, tl.LogSoftmax()),
            tl.CrossEntropyLoss(),
            optimizers.Accumulate(optimizers.Adam(0.01), 2),
        ),
        "lora": (
            models.Llama(11, **SMALL),
            tl.WeightedCategoryCrossEntropy(0.1),
            optimizers.MovingAverage(optimizers.AdamW(0.01), 0.5),
        ),
        "methods": (
            methods,
            tl.CrossEntropyLossWithLogSoftmax(),
            optimizers.Partition({"*Embedding*": optimizers.SGD(0.1), "*": optimizers.SM3(0.1)}),
        ),
    }
    for model, _, _ in made.values():
        model.init(shapes.signature(IDS), fastmath.random.get_prng(0))
    made["lora"] = (tl.with_lora(made["lora"][0], rank=2), *made["lora"][1:])
    return {name: (*parts, parts[0].with_mode("predict")) for name, parts in made.items()}


def use_pickled(model, loss, optimizer, predict_view):
    """Returns the model's outputs in two modes, and its losses as it trains on."""
    outputs = fastmath.jit(model.with_mode("eval").pure_fn)(IDS, model.weights, model.state, None)
    stepwise = tl.Accelerate(predict_view)
    steps = [stepwise(IDS[:1, i : i + 1])[0, 0].tolist() for i in range(2)]
    batches = [(IDS, np.roll(IDS, -1, 1), np.ones(IDS.shape, np.float32))]
    task = TrainTask(data.FromSequence(batches, shuffle=False)(), loss, optimizer)
    loop = Loop(model, task, eval_tasks=EvalTask(batches, []), random_seed=0)
    loop.run(3)
    return {
        "outputs": np.asarray(outputs[0][0, -1]).tolist(),
        "steps": steps,
        "losses": [loop.metrics["train/loss"], loop.run_evals()["eval/loss"]],
    }


def trax_cases():
    """Returns, by name, a player for each of Trax's recorded cases that applies a layer."""
    folder = FIXTURES.parent / "trax"
    replay = runpy.run_path(str(folder / "replay.py"))["Replay"]
    files = sorted((folder / "cases").glob("*.json"))
    cases = [case for file in files for case in json.loads(file.read_text(encoding="utf-8"))]
    return {
        case["id"]: replay("stackwise", case, folder / "cases")
        for case in cases
        if case["kind"] == "layer" and "outputs" in case and "lambda" not in case["expr"]
    }


def make_layers():
    """Returns layers and models of every kind that Trax has, without weights."""
    return {name: player.evaluate(player.case["expr"]) for name, player in trax_cases().items()}
