"""`stackwise generate`: prints a prompt, and the text with which a language model continues it."""

import argparse
import itertools
import shlex
from collections.abc import Iterable, Iterator
from typing import TypedDict

from stackwise.cli import options
from stackwise.cli.output import complain, show

SUMMARY = "continue a text"
COMPUTES = True


class SamplingOptions(TypedDict):
    """How tokens are drawn."""

    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pretrained = "a pretrained model's folder or name, such as distilbert/distilgpt2"
    options.add_run(parser, f"{options.A_RUN}, or {pretrained}")
    options.add_quantize(parser)
    parser.add_argument("--prompt", metavar="TEXT", default="", help="the text to continue")
    add_sampling(parser, "the most tokens, or bytes, to add")


def add_sampling(parser: argparse.ArgumentParser, meaning_of_max_tokens: str) -> None:
    """Adds `max_tokens`, and the options that `sampling` returns."""
    add = parser.add_argument
    add(
        "--max-tokens",
        metavar="N",
        type=options.at_least(0, int),
        default=300,
        help=f"{meaning_of_max_tokens} (default: 300)",
    )
    add(
        "--temperature",
        metavar="T",
        type=options.at_least(0, float),
        default=0.8,
        help="0 takes the likeliest token; higher values vary more (default: 0.8)",
    )
    add("--top-k", metavar="K", type=options.at_least(1, int), help="draw among the K likeliest")
    add(
        "--top-p",
        metavar="P",
        type=options.at_least(0, float),
        help="or the likeliest that add up to P",
    )
    add("--seed", metavar="N", type=options.at_least(0, int), help="makes the sample repeatable")


def sampling(arguments: argparse.Namespace) -> SamplingOptions:
    """Returns what the options of `add_sampling` say about how to draw."""
    return {
        "temperature": arguments.temperature,
        "top_k": arguments.top_k,
        "top_p": arguments.top_p,
        "seed": arguments.seed,
    }


def main(arguments: argparse.Namespace) -> None:
    show_pieces(_pieces(arguments))


def show_pieces(pieces: Iterable[str]) -> None:
    """Prints a text as it comes, and ends its line however it stops."""
    try:
        for piece in pieces:
            show(piece, end="")
    finally:
        show()


def _pieces(arguments: argparse.Namespace) -> Iterator[str]:
    from stackwise.interop.chat_templates import chat_template_folder

    run, prompt = options.load_run(arguments), arguments.prompt
    pieces = run.generate_stream(prompt, max_tokens=arguments.max_tokens, **sampling(arguments))
    if chat_template_folder(run.model, run.folder):
        complain(
            "note: This is a chat model, and `generate` only continues a text. For answers, use "
            f"`stackwise chat {shlex.quote(arguments.run_dir)}`."
        )
    return pieces if run.writes_answers else itertools.chain([prompt], pieces)
