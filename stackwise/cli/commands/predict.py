"""`stackwise predict`: writes each row with the model's prediction, as CSV."""

import argparse
import io
import sys

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "write a classifier's predictions, or a regression's"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_quantize(parser)
    options.add_data(parser, "the rows to predict for", is_required=True)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a CSV file (default: standard output)"
    )


def main(arguments: argparse.Namespace) -> None:
    from stackwise.checkpoints.files import replacing

    run = options.load_run(arguments)
    reading = {
        "input_columns": arguments.input_column,
        "label_column": arguments.label_column,
        "encoding": arguments.encoding,
    }
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # As in a file, so that no label is garbled.
        run.write_predictions(arguments.data, sys.stdout, **reading)
        return
    path = options.output_path(arguments.output, arguments.data)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        n_rows = run.write_predictions(arguments.data, file, **reading)
    show(f"Wrote {n_rows:,} predictions to {path}.")
