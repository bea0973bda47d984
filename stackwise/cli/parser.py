"""The command line: each command's own arguments, and the options that all of them have."""

import argparse
import importlib.metadata

from stackwise.cli.commands import COMMANDS

_SWITCHES = {
    "--no-tune-allocator": "leave glibc's allocator as it is: slower, with a lower peak of memory",
    "--no-compilation-cache": "keep no compiled programs in ~/.cache/stackwise",
    "--no-optimizations": "turn off those two, and all else that is only there for speed",
}


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of all the commands."""
    parser = argparse.ArgumentParser(
        prog="stackwise", description="Train neural networks from gin files, and use them."
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary = command.SUMMARY
        subparser = subparsers.add_parser(name, help=summary, description=summary.capitalize())
        subparser.set_defaults(command=name)
        add = subparser.add_argument_group("general options").add_argument
        add("--traceback", action="store_true", help="show errors in full")
        if command.COMPUTES:
            for flag, effect in _SWITCHES.items():
                add(flag, action="store_true", help=effect)
        command.add_arguments(subparser)
    return parser


def _version() -> str:
    try:
        return f"stackwise {importlib.metadata.version('stackwise')}"
    except importlib.metadata.PackageNotFoundError:
        return "stackwise (not installed)"
