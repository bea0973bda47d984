"""What a run folder says: its gin bindings, its checkpoints, and how its data is read."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

import gin

from stackwise.base import Layer, saving
from stackwise.checkpoints.formats import checkpoint_meant_by, find_checkpoint, read_checkpoint
from stackwise.checkpoints.record import Record
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config
from stackwise.config.reports import SeparateBindings
from stackwise.data import FileInputs, Inputs, presets, run_files
from stackwise.data.fingerprints import Fingerprint
from stackwise.data.readers.numbers import DecimalMark
from stackwise.data.readers.sources import Source
from stackwise.data.streams.positions import Position
from stackwise.errors import ConfigError
from stackwise.layers.adapters.quantization import Quantization, with_quantized
from stackwise.runs import saved_config
from stackwise.runs.retention import best_basename
from stackwise.storage import as_path, is_file
from stackwise.supervised import building, from_gin
from stackwise.supervised.training.data_positions import positions_in

Model: TypeAlias = Layer | Callable[..., Layer]
Checkpoint: TypeAlias = Literal["best", "last"] | int

_MACROS = {"source": "DATA", "input_columns": "INPUT_COLUMNS", "label_column": "LABEL_COLUMN"}


class ReadingOptions(TypedDict, total=False):
    """How to read a source. Each is by default as in training, but an encoding is detected anew."""

    input_columns: Sequence[str] | None
    label_column: str | None
    encoding: str | None
    header: bool | None
    decimal: DecimalMark | None
    thousands: str | None


class SavedRun:
    """A run folder, for reading.

    Attributes:
        folder: The folder.
        config: The path of its gin file.
        files: What it has learned from its data.
        bindings: Those of the gin file.
        has_gin_inputs: Whether they describe the inputs, and so the loss and the metrics too.
        checkpoint: The path of the one that was chosen.
    """

    head = None  # Unlike a pretrained model, it says by its inputs what its model gives.

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Model | None,
        checkpoint: Checkpoint | None,
        allow_imports: bool,
    ) -> None:
        self._given_model = model
        self.folder = as_path(folder).absolute()
        if is_file(self.folder):
            raise NotADirectoryError(f"{self.folder} is a file. Give the run's folder.")
        self.config, self._allow_imports = self.folder / saved_config.FILE_NAME, allow_imports
        self._last = checkpoint_meant_by(self.folder) if self.folder.is_dir() else self.folder
        for path in (self._last, self.config):
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} does not exist. Give the folder that `stackwise train` wrote, "
                    "such as runs/quickstart."
                )
        if allow_imports:
            alias_imports()  # The config may import modules that were written for Trax.
        self.bindings = self._read_config()
        self.files = run_files.RunFiles.saved_in(self.folder)
        with self.bindings.in_use():
            if model is None and not from_gin.is_bound("model"):
                raise ConfigError(
                    f"{self.config} has no `train.model`, because the model was built in Python. "
                    "Build it there, and call `stackwise.load(folder, model=model)`."
                )
            lacks_tokenizer = run_files.TOKENIZER not in self.files.texts
            if lacks_tokenizer and not self.files.saved and from_gin.text_is_tokenized():
                raise self.files.missing(run_files.TOKENIZER)
            self.has_gin_inputs = from_gin.has_inputs()
            default = from_gin.configured("final_checkpoint")
            self.checkpoint = self._path_of(default if checkpoint is None else checkpoint)
        saved_config.warn_of_missing_settings(self.config)

    def model(self, quantize: Quantization | None) -> Layer:
        """Builds the model in eval mode, and gives it the checkpoint's weights."""
        with self.files.in_use():
            model = building.build_model(self._given_model or from_gin.configured("model"), "eval")
        position = _training_position(saving.load(model, self.checkpoint, False, None, True))
        if self.files.saved and isinstance(position, dict) and "files" in position:
            self.files.require_digests(position["files"])
        return with_quantized(model, quantize) if quantize else model

    @contextlib.contextmanager
    def reading(
        self, purpose: run_files.Purpose, source: Source | None, options: ReadingOptions
    ) -> Iterator[Inputs]:
        """Yields data that is read with the run's files, which stay in use, like its bindings."""
        if unknown := options.keys() - ReadingOptions.__annotations__:
            raise TypeError(
                f"{unknown.pop()} is no option. Choose from {[*ReadingOptions.__annotations__]}."
            )
        name, files = str(self.config), dataclasses.replace(self.files, purpose=purpose, data=[])
        with self._read_config().in_use(), files.in_use():
            if not self.has_gin_inputs:
                self._bind_the_preset()
            columns = options.get("input_columns"), options.get("label_column")
            from_gin.bind_data(name, source, *columns)
            from_gin.bind_reading(name, {k: x for k, x in options.items() if k not in _MACROS})
            if source is not None and options.get("encoding") is None:
                from_gin.forget_the_encoding()  # That of one file says nothing about another's.
            inputs = building.build("inputs", from_gin.configured("inputs"), Inputs)
            if files.data and not files.saved and isinstance(inputs, FileInputs):
                # The folder has no fingerprint, but its checkpoint knows at least the data's size.
                position = _training_position(read_checkpoint(self._last))
                inputs.go_on_from(Fingerprint.in_position(position))
            yield inputs

    def files_to_export(self) -> run_files.RunFiles:
        """Returns those that go with an exported model: all."""
        return self.files

    def _read_config(self) -> SeparateBindings:
        bindings = SeparateBindings()
        with bindings.in_use():
            load_config(self.config, allow_imports=self._allow_imports)
        return bindings

    def _bind_the_preset(self) -> None:
        """Gives gin the call of a preset that a program made, as a config would have it."""
        if self.files.preset is None or self.files.preset["name"] not in presets.__all__:
            raise ConfigError(
                f"{self.folder} does not say how its data was read. Train on the inputs of a "
                "preset, such as `table_inputs`, and with `Loop` call their `save_to(folder)`."
            )
        name, arguments = f"trax.data.{self.files.preset['name']}", self.files.preset["arguments"]
        statements = [f"{macro} = None\n{name}.{x} = %{macro}" for x, macro in _MACROS.items()]
        load_config(bindings=[f"{saved_config.TRAIN}.inputs = @{name}", *statements])
        for parameter, value in arguments.items():
            key = f"%{_MACROS[parameter]}" if parameter in _MACROS else f"{name}.{parameter}"
            gin.bind_parameter(key, value)

    def _path_of(self, checkpoint: Checkpoint) -> Path:
        if checkpoint == "last":
            return self._last
        if checkpoint == "best":
            return self._best()
        if not isinstance(checkpoint, int) or isinstance(checkpoint, bool):
            raise ValueError(f"checkpoint must be 'best', 'last' or a step; got {checkpoint!r}.")
        if path := find_checkpoint(self.folder, f"model_{checkpoint}"):
            return path
        by_step = {read_checkpoint(x).step: x for x in [*self._kept_as("*est_*"), self._last]}
        if checkpoint in by_step:
            return by_step[checkpoint]
        permanent = [x.name.partition(".")[0][len("model_") :] for x in self._kept_as("model_*")]
        steps = sorted({int(x) for x in [*map(str, by_step), *permanent] if x.isdigit()})
        raise FileNotFoundError(
            f"{self.folder} has no checkpoint of step {checkpoint}, only of {steps}. To keep more, "
            "set train.permanent_checkpoint_frequency."
        )

    def _best(self) -> Path:
        for word in ("highest", "lowest"):
            metric = from_gin.configured(f"checkpoint_{word}")
            if metric and (path := find_checkpoint(self.folder, best_basename(word, metric))):
                return path
        for word in ("highest", "lowest"):  # A program may have asked for one.
            if len(paths := self._kept_as(f"{word}_*")) == 1:
                return paths[0]
        raise FileNotFoundError(
            f"{self.folder} has no best checkpoint. Pass --checkpoint last (`checkpoint='last'`). "
            "A run keeps one if it has `train.checkpoint_lowest = 'loss'`."
        )

    def _kept_as(self, pattern: str) -> list[Path]:
        names = {path.name.removesuffix(".pkl.gz") for path in self.folder.glob(pattern)}
        basenames = sorted({name.removesuffix(".safetensors") for name in names})
        return [path for name in basenames if (path := find_checkpoint(self.folder, name))]


def _training_position(saved: object) -> Position:
    """Returns where a checkpoint's training stream stood, or None."""
    positions = positions_in(saved) if isinstance(saved, Record) else {}
    return positions.get("data/train0", [None])[0]
