"""The options that several commands share, and checks of their values."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import stackwise
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config
from stackwise.errors import ConfigError
from stackwise.storage import as_path, is_url

if TYPE_CHECKING:
    from stackwise.trained.saved_run import ReadingOptions

A_RUN = "a run folder that `stackwise train` wrote"


def add_run(
    parser: argparse.ArgumentParser, meaning: str = f"{A_RUN}, or a pretrained model"
) -> None:
    """Adds `run_dir`, and what `add_loading` does."""
    parser.add_argument("run_dir", metavar="RUN", help=meaning)
    add_loading(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    """Adds `checkpoint` and `allow_imports`."""
    add = parser.add_argument
    add(
        "--checkpoint",
        metavar="best|last|STEP",
        type=_checkpoint,
        help="which weights (default: the best if the config says so, else the last)",
    )
    add("--allow-imports", action="store_true", help="let its config import Python modules")


def _checkpoint(text: str) -> str | int:
    if text not in ("best", "last") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected best, last or a step; got '{text}'")
    return int(text) if text.isdecimal() else text


def add_quantize(parser: argparse.ArgumentParser) -> None:
    """Adds `quantize`."""
    meaning = "keep the matrices in 8 bits, which is smaller and faster, and a little less exact"
    parser.add_argument("--quantize", choices=["int8"], help=meaning)


def load_run(arguments: argparse.Namespace, folder: str | None = None) -> "stackwise.TrainedRun":
    """Opens the run that `add_run` and any `add_quantize` describe."""
    return stackwise.load(
        folder or arguments.run_dir,
        checkpoint=arguments.checkpoint,
        allow_imports=arguments.allow_imports,
        quantize=getattr(arguments, "quantize", None),
    )


def add_data(parser: argparse.ArgumentParser, meaning: str, takes_texts: bool = False) -> None:
    """Adds `data`, and the options that `reading` returns. With `takes_texts`, `text` too."""
    source = parser.add_mutually_exclusive_group(required=True) if takes_texts else parser
    source.add_argument("--data", metavar="PATH", help=meaning)
    if takes_texts:
        source.add_argument("--text", action="append", help="one row's text; may be repeated")
    add = parser.add_argument
    add("--input-column", metavar="NAME", action="append", help="its inputs; may be repeated")
    add("--label-column", metavar="NAME", help="its labels")
    add("--encoding", metavar="NAME", help="its encoding, such as cp1251 (default: detected)")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether it names its columns; without a header they are 1, 2 and so on",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="its decimal mark, '.' or ','")
    add("--thousands", metavar="MARK", help="its mark between thousands")


def reading(arguments: argparse.Namespace) -> "ReadingOptions":
    """Returns what the options of `add_data` say about how to read."""
    return {
        "input_columns": arguments.input_column,
        "label_column": arguments.label_column,
        "encoding": arguments.encoding,
        "header": arguments.header,
        "decimal": arguments.decimal,
        "thousands": arguments.thousands,
    }


def add_bindings(parser: argparse.ArgumentParser) -> None:
    """Adds `gin`, and `model`, `task` and `kind`, which also change a config."""
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME",
        help="the pretrained model, which the config takes as %%PRETRAINED",
    )
    tasks = ["classification", "regression", "multilabel"]
    add("--task", choices=tasks, help="what the labels are (default: inferred)")
    add(
        "--kind",
        metavar="COLUMN=KIND",
        action="append",
        type=_kind,
        help="number, category, boolean, date, text, set, vector, image or ignore; may be repeated",
    )
    add(
        "--gin",
        "--config",
        metavar="BINDING",
        action="append",
        default=[],
        help="override the config, as in 'TransformerLM.n_layers=3'; may be repeated",
    )


def _kind(text: str) -> tuple[str, str]:
    column, equals, kind = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(
            f"expected COLUMN=KIND, such as zip=category; got '{text}'"
        )
    return column, kind


def at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    """Returns an option's `type`, for finite numbers from `least` on."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun}, at least {least}; got '{text}'")
        return value

    return parse


def load_configs(files: list[str], arguments: argparse.Namespace) -> None:
    """Binds gin files, and then what the options of `add_bindings` and `add_data` say."""
    from stackwise.supervised.from_gin import (
        bind_data,
        bind_pretrained,
        bind_reading,
        has_inputs,
        is_bound,
    )

    source = ", ".join(files) or "--gin"
    alias_imports()  # The config may import modules that were written for Trax.
    load_config(*files, bindings=arguments.gin)
    bind_data(source, arguments.data, arguments.input_column, arguments.label_column)
    if arguments.model is not None:
        bind_pretrained(source, arguments.model)
    missing = [] if is_bound("model") else ["train.model"]
    if not has_inputs():
        missing.append("train.inputs")
    if missing:
        raise ConfigError(
            f"{source}: {' and '.join(missing)} must be set, as in "
            "`train.model = @TransformerLM` and `train.inputs = @text_inputs`."
        )
    names = ("encoding", "header", "decimal", "thousands", "task")
    kinds = dict(arguments.kind) if arguments.kind else None
    bind_reading(source, {name: vars(arguments)[name] for name in names} | {"kinds": kinds})


def output_path(name: str | Path, *sources: str | None) -> Path:
    """Returns where a command may write, which is neither its data nor a file that a run needs."""
    from stackwise.runs.folder import refuse_to_replace_a_runs_file

    path = as_path(name)
    for data in filter(None, sources):
        if not is_url(path) and path.is_file() and path.samefile(Path(data).expanduser()):
            raise ValueError(f"The output would replace the data, {path}. Choose another file.")
    refuse_to_replace_a_runs_file(path)
    return path
