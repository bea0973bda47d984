"""Carries out a command, and turns mistakes into short messages."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import stackwise
from stackwise import compat
from stackwise.cli.commands import COMMANDS
from stackwise.cli.output import complain
from stackwise.cli.parser import make_parser
from stackwise.config.reports import explain
from stackwise.errors import ConfigError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command; returns its exit status."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "run" and arguments.is_module and arguments.script == "trax.trainer":
        compat.install()
        return main(["train", *arguments.arguments])
    command = COMMANDS[arguments.command]
    if command.COMPUTES:
        _set_up_the_process(arguments)
    if arguments.command == "run":  # A script's errors, warnings and output are its own.
        if not arguments.is_module and not Path(arguments.script).exists():
            parser.error(f"the script {arguments.script} does not exist")
        command.main(arguments)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample may hold any character.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.main(arguments)
    except KeyboardInterrupt:
        complain("\nInterrupted. A training run resumes from its last finished step.")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        complain(f"error: {_message(error)}")
        if getattr(arguments, "has_peers", False):
            os._exit(1)  # An orderly exit would wait for the others, which wait for this one.
        return 1
    return 0


def _set_up_the_process(arguments: argparse.Namespace) -> None:
    if arguments.no_optimizations:
        stackwise.fastmath.set_optimizations(False)
        return
    if not arguments.no_tune_allocator:
        stackwise.tune_allocator()
    # Importing JAX now would be too early for a script that sets its environment variables.
    if not arguments.no_compilation_cache and arguments.command != "run":
        try:
            stackwise.cache_compilations()
        except (OSError, RuntimeError) as error:  # There may be no home folder to write to.
            _show_warning(
                f"Compiled programs will not be kept: {error}. Set JAX_COMPILATION_CACHE_DIR, or "
                "pass --no-compilation-cache."
            )


def _message(error: Exception) -> str:
    line, message = explain(error)
    if isinstance(error, (AttributeError, LookupError, NameError, ZeroDivisionError)):
        message = f"{type(error).__name__}: {message} (--traceback shows where)"
    # A config may name a missing file, but it is not why a disk is full.
    is_the_systems = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    has_no_line = not line or is_the_systems or isinstance(error, (ConfigError, FloatingPointError))
    return message if has_no_line else f"{line}: {message}"


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    complain(f"warning: {message}")
