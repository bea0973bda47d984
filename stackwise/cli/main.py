"""Parses the command line, and turns mistakes into short messages."""

import argparse
import contextlib
import importlib.metadata
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import stackwise
from stackwise import compat
from stackwise.cli import commands
from stackwise.config import ConfigError
from stackwise.config.reports import explain

_SWITCHES = {
    "--no-tune-allocator": "leave glibc's allocator as it is: slower, with a lower peak of memory",
    "--no-compilation-cache": "keep no compiled programs in ~/.cache/stackwise",
    "--no-optimizations": "turn off those two, and all else that is only there for speed",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command; returns its exit status."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.run is commands.run and (arguments.is_module, arguments.script) == (
        True,
        "trax.trainer",
    ):
        compat.install()
        return main(["train", *arguments.arguments])
    _set_up_the_process(arguments)
    if arguments.run is commands.run:  # A script's errors, warnings and output are its own.
        if not arguments.is_module and not Path(arguments.script).exists():
            parser.error(f"the script {arguments.script} does not exist")
        commands.run(arguments)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample may hold any character.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except KeyboardInterrupt:
        print("\nInterrupted. A training run resumes from its last finished step.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"error: {_message(error)}", file=sys.stderr, flush=True)
        if getattr(arguments, "has_peers", False):
            os._exit(1)  # An orderly exit would wait for the others, which wait for this one.
        return 1
    return 0


def _set_up_the_process(arguments: argparse.Namespace) -> None:
    if arguments.run is commands.configs:
        return
    if arguments.no_optimizations:
        stackwise.fastmath.set_optimizations(False)
        return
    if not arguments.no_tune_allocator:
        stackwise.tune_allocator()
    # Importing JAX now would be too early for a script that sets its environment variables.
    if not arguments.no_compilation_cache and arguments.run is not commands.run:
        with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
            stackwise.cache_compilations()


def _message(error: Exception) -> str:
    line, message = explain(error)
    if isinstance(error, (AttributeError, LookupError, NameError, ZeroDivisionError)):
        message = f"{type(error).__name__}: {message} (--traceback shows where)"
    has_no_line = line is None or isinstance(error, (ConfigError, FloatingPointError))
    return message if has_no_line else f"{line}: {message}"


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stackwise", description="Train neural networks from gin files, and sample from them."
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        subparser = subparsers.add_parser(run.__name__, help=summary, description=run.__doc__)
        subparser.set_defaults(run=run)
        subparser.add_argument("--traceback", action="store_true", help="show errors in full")
        for flag, effect in _SWITCHES.items() if run is not commands.configs else ():
            subparser.add_argument(flag, action="store_true", help=effect)
        return subparser.add_argument

    add = command(commands.train, "train a model from a gin file")
    add(
        "config", metavar="CONFIG", nargs="?", help="a gin file, or a name from `stackwise configs`"
    )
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
    add("--data", metavar="PATH", help="the data, which the config takes as %%DATA")
    add(
        "--gin",
        "--config",
        metavar="BINDING",
        action="append",
        default=[],
        help="override the config, as in 'TransformerLM.n_layers=3'; may be repeated",
    )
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

    add = command(commands.generate, "continue a text with a trained model")
    add("run_dir", metavar="DIR", help="a run folder that `stackwise train` wrote")
    add("--prompt", metavar="TEXT", default="", help="the text to continue")
    add(
        "--max-tokens",
        metavar="N",
        type=_at_least(0, int),
        default=300,
        help="the number of bytes to add (default: 300)",
    )
    add(
        "--temperature",
        metavar="T",
        type=_at_least(0, float),
        default=0.8,
        help="0 takes the likeliest byte; higher values vary more (default: 0.8)",
    )
    add("--seed", metavar="N", type=_at_least(0, int), help="makes the sample repeatable")
    add("--allow-imports", action="store_true", help="let the run's config import Python modules")

    add = command(commands.run, "run a script that was written for Trax")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    add("script", metavar="SCRIPT", help="a Python file")
    add("arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's own arguments")

    command(commands.configs, "list the configs that come with Stackwise")
    return parser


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
