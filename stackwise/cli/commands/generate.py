"""`stackwise generate`: prints a prompt, and the text with which a language model continues it."""

import argparse
import itertools
from collections.abc import Iterator

from stackwise.cli import options
from stackwise.cli.output import show

SUMMARY = "continue a text"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pretrained = "a pretrained model's folder or name, such as distilbert/distilgpt2"
    options.add_run(parser, f"{options.A_RUN}, or {pretrained}")
    options.add_quantize(parser)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", default="", help="the text to continue")
    add(
        "--max-tokens",
        metavar="N",
        type=options.at_least(0, int),
        default=300,
        help="the most tokens, or bytes, to add (default: 300)",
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


def main(arguments: argparse.Namespace) -> None:
    pieces = _pieces(arguments)
    try:
        for piece in pieces:
            show(piece, end="")
    finally:
        show()


def _pieces(arguments: argparse.Namespace) -> Iterator[str]:
    from stackwise import interop
    from stackwise.decoding.text import sample_text

    name, prompt, n_tokens = arguments.run_dir, arguments.prompt, arguments.max_tokens
    drawing = {key: vars(arguments)[key] for key in ("temperature", "top_k", "top_p", "seed")}
    if options.is_a_run(name):
        run = options.load_run(arguments)
        pieces = run.generate_stream(prompt, max_tokens=n_tokens, **drawing)
        return pieces if run.writes_answers else itertools.chain([prompt], pieces)
    options.refuse_a_checkpoint(arguments)
    tokenizer = interop.load_tokenizer(name)
    model = interop.from_pretrained(name, quantize=arguments.quantize)
    pieces = sample_text(model, prompt, n_tokens, tokenizer=tokenizer, **drawing)
    return itertools.chain([prompt], pieces)
