"""`stackwise embed`: writes a vector for each row, as a .npy file."""

import argparse

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "write a vector for each row"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_quantize(parser)
    options.add_data(parser, "the rows to embed", takes_texts=True)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="a .npy file")


def main(arguments: argparse.Namespace) -> None:
    import numpy as np

    from stackwise.checkpoints.files import replacing

    run = options.load_run(arguments)
    path = options.output_path(arguments.output, arguments.data)
    vectors = run.embed(arguments.text or arguments.data, **options.reading(arguments))
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, vectors)
    show(f"Wrote an array {list(vectors.shape)} to {path}.")
