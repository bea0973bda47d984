"""The command line. Each command names the function that carries it out, as `module.function`."""

import argparse
import importlib.metadata
import math
from collections.abc import Callable
from typing import Any

Add = Callable[..., Any]

_SWITCHES = {
    "--no-tune-allocator": "leave glibc's allocator as it is: slower, with a lower peak of memory",
    "--no-compilation-cache": "keep no compiled programs in ~/.cache/stackwise",
    "--no-optimizations": "turn off those two, and all else that is only there for speed",
}
_RUN = "a run folder that `stackwise train` wrote"


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of all the commands."""
    parser = argparse.ArgumentParser(
        prog="stackwise", description="Train neural networks from gin files, and use them."
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str, computes: bool = True) -> Add:
        subparser = subparsers.add_parser(name, help=summary, description=summary.capitalize())
        subparser.set_defaults(command=name, function=function, computes=computes)
        add = subparser.add_argument_group("general options").add_argument
        add("--traceback", action="store_true", help="show errors in full")
        for flag, effect in _SWITCHES.items() if computes else ():
            add(flag, action="store_true", help=effect)
        return subparser.add_argument

    def on_a_run(name: str, function: str, summary: str, what: str = _RUN) -> Add:
        add = command(name, f"using.{function}", summary)
        add("run_dir", metavar="RUN", help=what)
        add("--allow-imports", action="store_true", help="let its config import Python modules")
        return add

    _training_options(command("train", "commands.train", "train a model, or go on with a run"))

    add = on_a_run("eval", "evaluate", "measure a trained model")
    _data_options(add, "labelled data to measure on, whole (default: the run's held-out data)")

    add = on_a_run("predict", "predict", "write a classifier's predictions, or a regression's")
    _data_options(add, "the rows to predict for", is_required=True)
    add("-o", "--output", metavar="FILE", help="a CSV file (default: standard output)")

    what = f"{_RUN}, or a pretrained model's folder or name, such as distilbert/distilgpt2"
    _sampling_options(on_a_run("generate", "generate", "continue a text", what))

    add = on_a_run("summary", "summary", "list a model's layers", f"a config, or {_RUN}")
    _data_options(add, "the data, which gives a config its shapes")
    _binding_option(add)
    add("--diagram", metavar="FILE", help="also draw the data flow, as SVG")

    add = command("plot", "plotting.plot", "draw the curves of losses and metrics", False)
    add("runs", metavar="RUN", nargs="+", help=_RUN)
    add("--metric", metavar="NAME", action="append", help="draw only this; may be repeated")
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: curves.png)")

    add = on_a_run("export", "export", "write a model that runs without this library")
    add("-o", "--output", metavar="PATH", help="where to (default: RUN/model.stablehlo)")
    add("--transformers", action="store_true", help="write a fine-tuned model for transformers")

    add = command("run", "commands.run", "run a script with `trax` standing for this library")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    add("script", metavar="SCRIPT", help="a Python file")
    add("arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's own arguments")

    command("configs", "commands.configs", "list the configs that come with it", False)
    return parser


def _training_options(add: Add) -> None:
    add("config", metavar="CONFIG", nargs="?", help="a gin file, or one of `stackwise configs`")
    add(
        "--config_file",
        metavar="FILE",
        action="append",
        default=[],
        help="Trax's way to give CONFIG; may be repeated, and later files win",
    )
    add(
        "--output-dir",
        "--output_dir",
        metavar="DIR",
        help="the run folder (default: runs/<config>, or runs/<config>-<data>)",
    )
    add("--steps", metavar="N", type=_at_least(1, int), help="the total number of steps to reach")
    _data_options(add, "the data, which the config takes as %%DATA")
    _binding_option(add)
    add("--coordinator", metavar="HOST:PORT", help="for several processes: process 0's address")
    add("--num-processes", metavar="N", type=_at_least(1, int), help="how many there are")
    add("--process-id", metavar="I", type=_at_least(0, int), help="this one's number, from 0")
    add("--distributed", action="store_true", help="take those three from the cluster, as Slurm's")
    add(
        "--peer-timeout",
        metavar="SECONDS",
        type=_at_least(1, int),
        default=60,
        help="how soon the others end when a process is lost (default: 60)",
    )


def _data_options(add: Add, meaning: str, is_required: bool = False) -> None:
    add("--data", metavar="PATH", required=is_required, help=meaning)
    add("--input-column", metavar="NAME", action="append", help="its inputs; may be repeated")
    add("--label-column", metavar="NAME", help="its labels")


def _binding_option(add: Add) -> None:
    add(
        "--gin",
        "--config",
        metavar="BINDING",
        action="append",
        default=[],
        help="override the config, as in 'TransformerLM.n_layers=3'; may be repeated",
    )


def _sampling_options(add: Add) -> None:
    add("--prompt", metavar="TEXT", default="", help="the text to continue")
    add(
        "--max-tokens",
        metavar="N",
        type=_at_least(0, int),
        default=300,
        help="the most tokens, or bytes, to add (default: 300)",
    )
    add(
        "--temperature",
        metavar="T",
        type=_at_least(0, float),
        default=0.8,
        help="0 takes the likeliest token; higher values vary more (default: 0.8)",
    )
    add("--top-k", metavar="K", type=_at_least(1, int), help="draw among the K likeliest")
    add("--top-p", metavar="P", type=_at_least(0, float), help="or the likeliest that add up to P")
    add("--seed", metavar="N", type=_at_least(0, int), help="makes the sample repeatable")


def _version() -> str:
    try:
        return f"stackwise {importlib.metadata.version('stackwise')}"
    except importlib.metadata.PackageNotFoundError:
        return "stackwise (not installed)"


def _at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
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
