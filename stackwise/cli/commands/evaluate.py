"""`stackwise eval`: prints a run's metrics, on its held-out data or on all of other data."""

import argparse

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "measure a trained model"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_quantize(parser)
    options.add_data(
        parser, "labelled data to measure on, whole (default: the run's held-out data)"
    )


def main(arguments: argparse.Namespace) -> None:
    from stackwise.runs.progress import formatted

    run = options.load_run(arguments)
    results = run.evaluate(arguments.data, **options.reading(arguments))
    for name, value in results.items():
        show(f"{name:<{max(map(len, results))}}  {formatted(value)}")
