"""Builds what a config or a run folder describes."""

import argparse
from pathlib import Path
from typing import Literal

from stackwise.base import Layer
from stackwise.checkpoints.formats import find_checkpoint
from stackwise.cli.bindings import bind_data_options, is_bound
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config
from stackwise.data import Inputs
from stackwise.data.run_files import RunFiles
from stackwise.errors import ConfigError
from stackwise.supervised import parts, saved_config, trainer_lib

_SUFFIXES_IN_A_RUN = (".gin", ".gz", ".json", ".jsonl", ".safetensors")


class Run:
    """A run folder. Opening it binds its config, and then the command's own options."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.folder = Path(arguments.run_dir).expanduser()
        if self.folder.is_file():
            raise NotADirectoryError(f"{self.folder} is a file. Give the run's folder.")
        self._checkpoint = find_checkpoint(self.folder) or self.folder / "model.safetensors"
        config = self.folder / saved_config.FILE_NAME
        for path in (self._checkpoint, config):
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} does not exist. Give the folder that `stackwise train` wrote, "
                    "such as runs/quickstart."
                )
        alias_imports()
        load_config(config, allow_imports=arguments.allow_imports)
        if not is_bound("model"):
            raise ConfigError(
                f"{config} has no `train.model`, because the model was built in Python. Build it "
                "there, and load it with `init_from_file`."
            )
        bind_data_options(arguments, str(config))
        self.files = RunFiles.saved_in(self.folder)

    def model(self) -> Layer:
        """Returns the trained model, in eval mode."""
        with self.files.in_use():
            model = parts.build_model(trainer_lib.configured("model"), "eval")
        model.init_from_file(self._checkpoint, averaged=True)
        return model

    def inputs(self, purpose: Literal["training", "evaluation", "prediction"]) -> Inputs:
        """Returns the data, read with the run's tokenizer and labels."""
        self.files.purpose = purpose
        with self.files.in_use():
            return parts.made("inputs", trainer_lib.configured("inputs"), Inputs)


def output_path(name: str | Path, data: str | None = None) -> Path:
    """Returns where a command may write, which is neither its data nor a file that a run needs."""
    path = Path(name).expanduser()
    if path.is_file() and data and path.samefile(Path(data).expanduser()):
        raise ValueError(f"The output would replace the data, {path}. Choose another file.")
    is_in_a_run = path.with_name(saved_config.FILE_NAME).exists()
    if path.is_file() and is_in_a_run and path.suffix in _SUFFIXES_IN_A_RUN:
        raise ValueError(
            f"The output would replace {path}, which a run needs. Choose another file."
        )
    return path
