"""The options that several commands share, and checks of their values."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import stackwise
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config, registry
from stackwise.errors import ConfigError
from stackwise.storage import as_path, is_url

A_RUN = "a run folder that `stackwise train` wrote"


def add_run(parser: argparse.ArgumentParser, meaning: str = A_RUN) -> None:
    """Adds `run_dir` and `allow_imports`."""
    add = parser.add_argument
    add("run_dir", metavar="RUN", help=meaning)
    add("--allow-imports", action="store_true", help="let its config import Python modules")


def add_quantize(parser: argparse.ArgumentParser) -> None:
    """Adds `quantize`."""
    meaning = "keep the matrices in 8 bits, which is smaller and faster, and a little less exact"
    parser.add_argument("--quantize", choices=["int8"], help=meaning)


def load_run(arguments: argparse.Namespace) -> "stackwise.TrainedRun":
    """Opens the run that `add_run` and `add_quantize` describe."""
    return stackwise.load(
        arguments.run_dir, allow_imports=arguments.allow_imports, quantize=arguments.quantize
    )


def add_data(parser: argparse.ArgumentParser, meaning: str, is_required: bool = False) -> None:
    """Adds `data`, `input_column`, `label_column` and `encoding`."""
    add = parser.add_argument
    add("--data", metavar="PATH", required=is_required, help=meaning)
    add("--input-column", metavar="NAME", action="append", help="its inputs; may be repeated")
    add("--label-column", metavar="NAME", help="its labels")
    add("--encoding", metavar="NAME", help="its encoding, such as cp1251 (default: detected)")


def add_bindings(parser: argparse.ArgumentParser) -> None:
    """Adds `gin`."""
    parser.add_argument(
        "--gin",
        "--config",
        metavar="BINDING",
        action="append",
        default=[],
        help="override the config, as in 'TransformerLM.n_layers=3'; may be repeated",
    )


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
    from stackwise.supervised.from_gin import bind_data, bind_encoding, is_bound

    source = ", ".join(files) or "--gin"
    alias_imports()  # The config may import modules that were written for Trax.
    load_config(*files, bindings=arguments.gin)
    bind_data(source, arguments.data, arguments.input_column, arguments.label_column)
    missing = [] if is_bound("model") else ["train.model"]
    if not is_bound("inputs") and not registry.has_bindings("trax.data.batcher"):
        missing.append("train.inputs")
    if missing:
        raise ConfigError(
            f"{source}: {' and '.join(missing)} must be set, as in "
            "`train.model = @TransformerLM` and `train.inputs = @text_inputs`."
        )
    if arguments.encoding is not None:
        bind_encoding(source, arguments.encoding)


def is_a_run(name: str) -> bool:
    """Tells a run, even one that is missing or incomplete, from a pretrained model."""
    path = as_path(name)
    if path.is_dir():
        return not (path / "config.json").exists()
    return is_url(path) or len(path.parts) != 2 or path.parent.is_dir() or path.parts[0] == "runs"


def output_path(name: str | Path, data: str | None = None) -> Path:
    """Returns where a command may write, which is neither its data nor a file that a run needs."""
    from stackwise.runs.folder import refuse_to_replace_a_runs_file

    path = as_path(name)
    if data and not is_url(path) and path.is_file() and path.samefile(Path(data).expanduser()):
        raise ValueError(f"The output would replace the data, {path}. Choose another file.")
    refuse_to_replace_a_runs_file(path)
    return path
