"""The commands that use a model. They import what is heavy, so the parser imports them late."""

import argparse
import csv
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

from stackwise import fastmath, inspection, interop
from stackwise.base import Layer
from stackwise.base.stack import as_items
from stackwise.checkpoints.files import replacing
from stackwise.cli.commands import load_configs
from stackwise.cli.runs import Run, output_path
from stackwise.config import shipped_configs
from stackwise.data import FileInputs, Inputs, run_files
from stackwise.data.bpe import tokenizer_from
from stackwise.distributed.layout import Layout
from stackwise.supervised import parts, text_sampling, trainer_lib
from stackwise.supervised.evaluation import Evaluator
from stackwise.supervised.progress import formatted
from stackwise.supervised.tasks import EvalTask


def _is_a_run(name: str) -> bool:
    """Tells a run, even one that is missing or incomplete, from a pretrained model."""
    path = Path(name).expanduser()
    if path.is_dir():
        return not (path / "config.json").exists()
    return len(path.parts) != 2 or path.parent.is_dir() or path.parts[0] == "runs"


def generate(arguments: argparse.Namespace) -> None:
    """Prints the prompt, and the text with which a language model continues it."""
    if _is_a_run(name := arguments.run_dir):
        run = Run(arguments)
        model, content = run.model(), run.files.value(run_files.TOKENIZER)
        tokenizer = content and tokenizer_from(content)
    else:
        tokenizer, model = interop.load_tokenizer(name), interop.from_pretrained(name)
    pieces = text_sampling.sample_text(
        *(model, arguments.prompt, arguments.max_tokens, arguments.temperature, arguments.seed),
        tokenizer=tokenizer,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
    )
    print(arguments.prompt, end="", flush=True)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def evaluate(arguments: argparse.Namespace) -> None:
    """Prints a run's metrics, on its held-out data or on all of other data."""
    run = Run(arguments)
    batches = run.inputs("evaluation" if arguments.data else "training").eval_stream(1)
    n_batches = None if isinstance(batches, Sequence) else trainer_lib.configured("eval_steps")
    model, sample = run.model(), EvalTask(batches, []).sample_batch
    metrics = parts.metric_layers(trainer_lib.configured("metrics"), model, sample)
    task = EvalTask(batches, list(metrics.values()), list(metrics), n_batches, sample)
    loss = parts.made("loss_fn", trainer_lib.configured("loss_fn"), Layer)
    key = fastmath.random.get_prng(0)
    with fastmath.use_precision(trainer_lib.configured("precision")):
        results = Evaluator(
            model, task, loss, "eval/", key, Layout(model), lambda _: None
        ).evaluate()
    for name, value in results.items():
        print(f"{name:<{max(map(len, results))}}  {formatted(value)}")


def predict(arguments: argparse.Namespace) -> None:
    """Writes each row with the model's prediction, as CSV."""
    run = Run(arguments)
    inputs = run.inputs("prediction")
    if not isinstance(inputs, FileInputs) or not inputs.cells:
        raise ValueError(
            "predict needs a run whose inputs are `text_classification_inputs` or `array_inputs`. "
            "For a language model, use `stackwise generate`."
        )
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # As in a file, so that no label is garbled.
        _write_predictions(run.model(), inputs, sys.stdout)
        return
    path = output_path(arguments.output, arguments.data)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        _write_predictions(run.model(), inputs, file)
    print(f"Wrote {len(inputs.cells):,} predictions to {path}.")


def _write_predictions(model: Layer, inputs: FileInputs, file: io.TextIOBase | Any) -> None:
    columns = list(dict.fromkeys(name for cells in inputs.cells for name in cells))
    writer = csv.writer(file, lineterminator="\n")
    for i, (cells, results) in enumerate(
        zip(inputs.cells, _predictions(model, inputs), strict=True)
    ):
        if i == 0:
            writer.writerow([*columns, *(f"new_{x}" if x in columns else x for x in results)])
        writer.writerow([*(cells.get(name, "") for name in columns), *results.values()])


def _predictions(model: Layer, inputs: FileInputs) -> Iterator[dict[str, str]]:
    forward, names = fastmath.jit(model.pure_fn), inputs.label_names
    arrays = model.weights, model.state, model.rng
    for (x,) in inputs.eval_stream(1):
        outputs = np.asarray(as_items(forward(x, *arrays)[0])[0], np.float64).reshape(len(x), -1)
        if np.isnan(outputs).any() or (names and outputs.shape[1] != len(names)):
            raise ValueError(
                f"The model must give a number for each of the labels {names}; it gives "
                f"{outputs.shape[1]}{', with NaN' * bool(np.isnan(outputs).any())}."
            )
        for row in outputs:
            if names:
                chance = scipy.special.softmax(row).max()
                yield {"prediction": names[row.argmax()], "probability": f"{chance:.4f}"}
            else:
                yield {
                    f"prediction{f'_{i}' * (len(row) > 1)}": f"{y:.7g}" for i, y in enumerate(row)
                }


def summary(arguments: argparse.Namespace) -> None:
    """Prints a table of the layers of a config's model, or of a run's."""
    name = arguments.run_dir
    signature: Any = None
    if Path(name).expanduser().is_dir() and name not in shipped_configs():
        if arguments.gin:
            raise ValueError("--gin changes a config, and not a trained model. Leave it out.")
        if _is_a_run(name):
            model = Run(arguments).model()
        else:
            model, signature = interop.from_pretrained(name), np.zeros((1, 8), np.int32)
    else:
        load_configs([name], arguments)
        with run_files.RunFiles().in_use():
            inputs = parts.made("inputs", trainer_lib.configured("inputs"), Inputs)
            model = parts.build_model(trainer_lib.configured("model"), "train")
        signature = next(iter(inputs.train_stream(1)))
    print(model.summary(signature))
    if arguments.diagram:
        with replacing(output_path(arguments.diagram, arguments.data)) as partial:
            partial.write_text(inspection.diagram(model), encoding="utf-8")
        print(f"Wrote {arguments.diagram}.")


def export(arguments: argparse.Namespace) -> None:
    """Writes a run's model in a form that runs without Stackwise."""
    run = Run(arguments)
    path = arguments.output or run.folder / (
        "transformers" if arguments.transformers else "model.stablehlo"
    )
    if arguments.transformers:
        interop.save_pretrained(run.model(), path)
        print(f"Wrote {path}, which transformers' `from_pretrained` loads.")
        return
    interop.export(run.model(), output_path(path))
    print(
        f"Wrote {path}. With JAX and flatbuffers alone, run it as\n"
        f"  jax.export.deserialize(bytearray(open({str(path)!r}, 'rb').read())).call(*inputs)"
    )
