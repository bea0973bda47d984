"""`stackwise compare`: prints the settings in which runs differ, beside their metrics."""

import argparse
import shutil

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "print the settings in which runs differ, and their metrics"
COMPUTES = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help=options.A_RUN)


def main(arguments: argparse.Namespace) -> None:
    from stackwise.runs.comparison import compare

    show(compare(*arguments.runs).table(shutil.get_terminal_size((100, 24)).columns))
