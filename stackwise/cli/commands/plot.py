"""`stackwise plot`: draws the curves of one run, or of several together."""

import argparse

from stackwise.cli import options
from stackwise.cli.output import show
from stackwise.storage import as_path

SUMMARY = "draw the curves of losses and metrics"
COMPUTES = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help=options.A_RUN)
    add("--metric", metavar="NAME", action="append", help="draw only this; may be repeated")
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: curves.png)")


def main(arguments: argparse.Namespace) -> None:
    from stackwise.runs.curves import plot_curves

    folder = arguments.runs[0] if len(arguments.runs) == 1 else ""
    path = as_path(arguments.output or as_path(folder) / "curves.png")
    plot_curves(arguments.runs, path, arguments.metric)
    show(f"Wrote {path}.")
