"""`stackwise predict`: writes each row with the model's prediction, as CSV."""

import argparse
import functools
import io
import sys
import warnings

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "write a prediction for each row"
COMPUTES = True

_OTHER_FORMATS = (".gz", ".json", ".jsonl", ".npy", ".parquet", ".tsv", ".xls", ".xlsx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_quantize(parser)
    options.add_data(parser, "the rows to predict for", takes_texts=True)
    parser.add_argument("--among", metavar="PATH", help="for matching, the texts to search")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a CSV file (default: standard output)"
    )


def main(arguments: argparse.Namespace) -> None:
    from stackwise.checkpoints.files import replacing

    run = options.load_run(arguments)
    write = functools.partial(
        run.write_predictions,
        arguments.text or arguments.data,
        among=arguments.among,
        **options.reading(arguments),
    )
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # As in a file, so that no label is garbled.
        write(sys.stdout)
        return
    path = options.output_path(arguments.output, arguments.data, arguments.among)
    if path.suffix.lower() in _OTHER_FORMATS:
        warnings.warn(f"{path} will hold CSV, whatever its name. Name it .csv.", stacklevel=2)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        n_rows = write(file)
    show(f"Wrote {n_rows:,} predictions to {path}.")
