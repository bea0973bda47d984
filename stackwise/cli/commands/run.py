"""`stackwise run`: runs a Python script, or a module, in which `import trax` gives Stackwise."""

import argparse
import runpy
import sys
from pathlib import Path

from stackwise import compat

SUMMARY = "run a script with `trax` standing for this library"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    add("script", metavar="SCRIPT", help="a Python file")
    add("arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's own arguments")


def main(arguments: argparse.Namespace) -> None:
    compat.install()
    sys.argv = [arguments.script, *arguments.arguments]
    if arguments.is_module:
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments.script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(arguments.script).resolve().parent))
        runpy.run_path(arguments.script, run_name="__main__")
