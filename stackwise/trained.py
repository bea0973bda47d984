"""Opens a trained run, to evaluate it, predict with it, sample from it or export it."""

import contextlib
import csv
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Literal, TextIO, TypeAlias

import numpy as np

from stackwise import fastmath, interop
from stackwise.base import Layer, saving
from stackwise.base.compiled.cache import compiled_call
from stackwise.base.stack import as_items, as_stack
from stackwise.checkpoints.formats import checkpoint_meant_by, read_checkpoint
from stackwise.checkpoints.record import Record
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config
from stackwise.config.reports import SeparateBindings
from stackwise.data import FileInputs, Inputs, run_files
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.data.fingerprints import Fingerprint
from stackwise.data.streams.positions import Position
from stackwise.decoding.text import sample_text
from stackwise.distributed.layout import Layout
from stackwise.errors import ConfigError
from stackwise.inert_text import csv_cells
from stackwise.inspection import Summary
from stackwise.layers.adapters.quantization import Quantization, with_quantized
from stackwise.runs import saved_config
from stackwise.runs.folder import refuse_to_replace_a_runs_file
from stackwise.storage import as_path, is_file
from stackwise.supervised import building, from_gin
from stackwise.supervised.training.data_positions import positions_in
from stackwise.supervised.training.evaluation import Evaluator
from stackwise.supervised.training.tasks import EvalTask

__all__ = ["TrainedRun", "load"]

FilePath: TypeAlias = str | os.PathLike[str]
Prediction: TypeAlias = dict[str, str | float]


def load(
    folder: FilePath, *, allow_imports: bool = False, quantize: Quantization | None = None
) -> "TrainedRun":
    """Opens a run folder that `stackwise train`, or `train` with a gin file, wrote.

    Args:
        folder: The folder.
        allow_imports: Whether its config may import Python modules, which runs them.
        quantize: 'int8' keeps the model's matrices in 8 bits; see `layers.with_quantized`.
    """
    return TrainedRun(folder, allow_imports=allow_imports, quantize=quantize)


class TrainedRun:
    """What `load` returns. The commands `eval`, `predict`, `generate` and `export` call it.

    The run's gin bindings hold only while one of its methods works. Gin has one set of
    bindings for all threads, so such methods take turns, and meanwhile other threads see the run's.

    Attributes:
        folder: The run folder.
    """

    def __init__(
        self, folder: FilePath, *, allow_imports: bool = False, quantize: Quantization | None = None
    ) -> None:
        self.folder = as_path(folder).absolute()
        if is_file(self.folder):
            raise NotADirectoryError(f"{self.folder} is a file. Give the run's folder.")
        self._config, self._allow_imports = self.folder / saved_config.FILE_NAME, allow_imports
        is_there = self.folder.is_dir()
        self._checkpoint = checkpoint_meant_by(self.folder) if is_there else self.folder
        for path in (self._checkpoint, self._config):
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} does not exist. Give the folder that `stackwise train` wrote, "
                    "such as runs/quickstart."
                )
        if allow_imports:
            alias_imports()  # The config may import modules that were written for Trax.
        self._bindings = self._read_config()
        self._files = run_files.RunFiles.saved_in(self.folder)
        with self._bindings.in_use():
            if not from_gin.is_bound("model"):
                raise ConfigError(
                    f"{self._config} has no `train.model`, because the model was built in Python. "
                    "Build it there, and load it with `init_from_file`."
                )
            lacks_tokenizer = run_files.TOKENIZER not in self._files.texts
            if lacks_tokenizer and not self._files.saved and from_gin.text_is_tokenized():
                raise self._files.missing(run_files.TOKENIZER)
        saved_config.warn_of_missing_settings(self._config)
        self._model: Layer | None = None
        self._quantize = quantize

    @property
    def model(self) -> Layer:
        """The trained model in eval mode, with its weights' `MovingAverage` if there is one."""
        with self._bindings.in_use():
            if self._model is None:
                with self._files.in_use():
                    model = building.build_model(from_gin.configured("model"), "eval")
                record = saving.load(model, self._checkpoint, False, None, averaged=True)
                position = _training_position(record)
                if self._files.saved and isinstance(position, dict) and "files" in position:
                    self._files.require_digests(position["files"])
                self._model = with_quantized(model, self._quantize) if self._quantize else model
            return self._model

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the run was trained with; None for bytes, and for other data."""
        content = self._files.value(run_files.TOKENIZER)
        return None if content is None else tokenizer_from(content)

    def evaluate(
        self,
        source: FilePath | None = None,
        *,
        input_columns: Sequence[str] | None = None,
        label_column: str | None = None,
        encoding: str | None = None,
    ) -> dict[str, float]:
        """Returns the run's metrics on all of a labelled file, or else on its held-out data.

        The columns are by default those that it was trained on. A file's encoding is detected. If
        the run's own data has changed, there is a warning.
        """
        purpose: Literal["training", "evaluation"] = "evaluation" if source else "training"
        with self._reading(purpose, source, input_columns, label_column, encoding) as inputs:
            batches = inputs.eval_stream(1)
            n_batches = None if isinstance(batches, Sequence) else from_gin.configured("eval_steps")
            model, sample = self.model, EvalTask(batches, []).sample_batch
            metrics = building.metric_layers(from_gin.configured("metrics"), model, sample)
            task = EvalTask(batches, list(metrics.values()), list(metrics), n_batches, sample)
            loss = building.build("loss_fn", from_gin.configured("loss_fn"), Layer)
            key, layout = fastmath.random.get_prng(0), Layout(model)
            with fastmath.use_precision(from_gin.configured("precision")):
                return Evaluator(model, task, loss, "eval/", key, layout, lambda _: None).evaluate()

    def predict(
        self,
        source: FilePath,
        *,
        input_columns: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> list[Prediction]:
        """Returns a dict for each row of a file, in the labels and units of the training data.

        A classifier gives `prediction` and `probability`. A regression gives `prediction`, or for
        several numbers `prediction_0` and so on.
        """
        with self._reading("prediction", source, input_columns, None, encoding) as inputs:
            return list(self._predictions(_with_rows(inputs)))

    def write_predictions(
        self,
        source: FilePath,
        file: TextIO,
        *,
        input_columns: Sequence[str] | None = None,
        label_column: str | None = None,
        encoding: str | None = None,
    ) -> int:
        """Writes each row with what `predict` gives for it, as CSV; returns the number of rows.

        It needs no more memory for a longer file. `label_column` names a column that is no input.
        A cell that a spreadsheet would run as a formula gets an apostrophe before it.
        """
        with self._reading("prediction", source, input_columns, label_column, encoding) as given:
            inputs, writer = _with_rows(given), csv.writer(file, lineterminator="\n")
            columns = list(dict.fromkeys(name for cells in inputs.cells for name in cells))
            pairs = zip(inputs.cells, self._predictions(inputs), strict=True)
            for i, (cells, results) in enumerate(pairs):
                if i == 0:
                    added = [f"new_{name}" if name in columns else name for name in results]
                    writer.writerow(csv_cells([*columns, *added]))
                writer.writerow(csv_cells([*map(cells.get, columns), *_as_texts(results)]))
            return len(inputs.cells)

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 300,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """Returns the text that a language model adds to `prompt`; see `decoding.generate`."""
        pieces = self.generate_stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        return "".join(pieces)

    def generate_stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 300,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the text of `generate` in pieces, as they come."""
        arguments = self.model, prompt, max_tokens, temperature, seed
        with self._bindings.in_use():
            pieces = sample_text(*arguments, tokenizer=self.tokenizer, top_k=top_k, top_p=top_p)

        def next_piece() -> str | None:
            with self._bindings.in_use():
                return next(pieces, None)

        return iter(next_piece, None)

    def summary(self) -> Summary:
        """Returns the table of the model's layers."""
        with self._bindings.in_use():
            return self.model.summary()

    def export(self, path: FilePath) -> None:
        """Writes the model as StableHLO; see `interop.export`."""
        refuse_to_replace_a_runs_file(as_path(path))
        with self._bindings.in_use():
            interop.export(self.model, path)

    def _read_config(self) -> SeparateBindings:
        bindings = SeparateBindings()
        with bindings.in_use():
            load_config(self._config, allow_imports=self._allow_imports)
        return bindings

    @contextlib.contextmanager
    def _reading(
        self,
        purpose: Literal["training", "evaluation", "prediction"],
        source: FilePath | None,
        input_columns: Sequence[str] | None,
        label_column: str | None,
        encoding: str | None,
    ) -> Iterator[Inputs]:
        """Yields data that is read with the run's tokenizer, labels and bindings."""
        if source is not None and not isinstance(source, (str, os.PathLike)):
            raise TypeError(f"The data must be the path of a file; got a {type(source).__name__}.")
        with self._read_config().in_use():
            from_gin.bind_data(str(self._config), source, input_columns, label_column)
            if source or encoding:  # The training file's encoding says nothing about another's.
                from_gin.bind_encoding(str(self._config), encoding)
            files = dataclasses.replace(self._files, purpose=purpose, data=[])
            with files.in_use():
                inputs = building.build("inputs", from_gin.configured("inputs"), Inputs)
            if files.data and not files.saved and isinstance(inputs, FileInputs):
                inputs.go_on_from(self._fingerprint_in_checkpoint())
            yield inputs

    def _fingerprint_in_checkpoint(self) -> Fingerprint:
        """Returns what is known of the data if the folder has no fingerprint: at least its size."""
        return Fingerprint.in_position(_training_position(read_checkpoint(self._checkpoint)))

    def _predictions(self, inputs: FileInputs) -> Iterator[Prediction]:
        model = self.model
        arrays = model.weights, model.state, model.rng
        for batch in inputs.eval_stream(1):
            outputs, _ = compiled_call(model, as_stack(batch), *arrays)
            yield from inputs.decode(np.asarray(as_items(outputs)[0]))


def _training_position(saved: object) -> Position:
    """Returns where a checkpoint's training stream stood, or None."""
    positions = positions_in(saved) if isinstance(saved, Record) else {}
    return positions.get("data/train0", [None])[0]


def _with_rows(inputs: Inputs) -> FileInputs:
    if not isinstance(inputs, FileInputs) or not inputs.cells:
        raise ValueError(
            "predict needs a run whose inputs are `text_classification_inputs` or `array_inputs`. "
            "For a language model, use `stackwise generate`."
        )
    return inputs


def _as_texts(prediction: Prediction) -> list[str]:
    return [
        format(x, ".4f" if name == "probability" else ".7g") if isinstance(x, float) else str(x)
        for name, x in prediction.items()
    ]
