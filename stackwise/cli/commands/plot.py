"""`stackwise plot`: draws the curves of runs, and for a single one its predictions too."""

import argparse
import warnings
from pathlib import Path

from stackwise.cli import options
from stackwise.cli.output import show
from stackwise.config.reports import explain
from stackwise.errors import ConfigError
from stackwise.storage import as_path

SUMMARY = "draw the curves of losses and metrics, and the predictions"
COMPUTES = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help=options.A_RUN)
    add("--metric", metavar="NAME", action="append", help="draw only this; may be repeated")
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: curves.png)")
    options.add_loading(parser)
    options.add_data(parser, "labelled data for the predictions (default: the held-out data)")


def main(arguments: argparse.Namespace) -> None:
    from stackwise.runs.curves import plot_curves

    folder = arguments.runs[0] if len(arguments.runs) == 1 else ""
    path = as_path(arguments.output or as_path(folder) / "curves.png")
    plot_curves(arguments.runs, path, arguments.metric)
    show(f"Wrote {path}.")
    is_asked_for = arguments.data is not None or arguments.checkpoint is not None
    if is_asked_for and not folder:
        raise ValueError(
            "--data and --checkpoint are for the predictions of one run. Name only it."
        )
    if is_asked_for or (folder and not arguments.metric and _has_labels(folder)):
        stem = f"{path.stem}-predictions" if arguments.output else "predictions"
        try:
            _plot_predictions(arguments, path.with_stem(stem))
        except (OSError, ValueError, ConfigError) as error:  # The data may well be gone.
            if is_asked_for:
                raise
            warnings.warn(f"The predictions are not drawn. {explain(error)[1]}", stacklevel=2)


def _has_labels(folder: str) -> bool:
    """Tells by the run's files whether it is a classifier or a regression."""
    from stackwise.data.fields import CategoryField, StandardizedField

    return any(
        (as_path(folder) / x.file_name).is_file() for x in (CategoryField, StandardizedField)
    )


def _plot_predictions(arguments: argparse.Namespace, path: Path) -> None:
    run = options.load_run(arguments, arguments.runs[0])
    run.plot_predictions(path, arguments.data, **options.reading(arguments))
    show(f"Wrote {path}.")
