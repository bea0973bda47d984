"""`stackwise chat`: answers each line of its input, as one conversation."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from stackwise.cli import options
from stackwise.cli.commands.generate import add_sampling, sampling, show_pieces
from stackwise.cli.output import complain, show

if TYPE_CHECKING:
    from stackwise.decoding.chat import Chat

SUMMARY = "talk with a chat model"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pretrained = "a chat model's folder or name, such as HuggingFaceTB/SmolLM2-135M-Instruct"
    options.add_run(parser, f"{options.A_RUN}, or {pretrained}")
    options.add_quantize(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="instructions that come before the conversation")
    add("--prompt", metavar="TEXT", help="the only message (default: each line of the input)")
    add_sampling(parser, "the most tokens in an answer")


def main(arguments: argparse.Namespace) -> None:
    chat = _chat(arguments)
    if arguments.prompt is not None:
        _answer(chat, arguments.prompt)
    elif sys.stdin.isatty():
        _converse(chat)
    else:
        for message in filter(None, map(str.strip, sys.stdin)):
            _answer(chat, message)


def _chat(arguments: argparse.Namespace) -> "Chat":
    from stackwise import interop
    from stackwise.decoding.chat import Chat
    from stackwise.interop.chat_templates import chat_template_folder

    run = options.load_run(arguments)
    model = run.model
    template = interop.load_chat_template(chat_template_folder(model, run.folder) or run.folder)
    tokenizer = run.tokenizer or interop.load_tokenizer(run.folder)
    system, max_tokens = arguments.system, arguments.max_tokens
    return Chat(
        model, tokenizer, template, system=system, max_tokens=max_tokens, **sampling(arguments)
    )


def _converse(chat: "Chat") -> None:
    """At a terminal, neither Ctrl-C during an answer nor a refused message ends the chat."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (Lets `input` edit its line.)
    complain("Type a message. Ctrl-C takes it back during its answer, and Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> ").strip():
                try:
                    _answer(chat, message)
                except KeyboardInterrupt:
                    continue
                except ValueError as error:
                    complain(f"error: {error}")
    show()


def _answer(chat: "Chat", message: str) -> None:
    show_pieces(chat.answer_stream(message))
    if chat.was_cut:
        complain("note: The answer is cut, at --max-tokens or at the end of the model's context.")
