"""The commands, one file each. They import what is heavy only in `main`, so `--help` is quick."""

import argparse
from typing import Protocol

from stackwise.cli.commands import (
    chat,
    compare,
    configs,
    embed,
    evaluate,
    export,
    generate,
    plot,
    predict,
    run,
    summary,
    train,
)


class Command(Protocol):
    """What a command's file defines."""

    SUMMARY: str
    COMPUTES: bool  # Whether it uses JAX, and so takes the options that concern speed.

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...
    def main(self, arguments: argparse.Namespace) -> None: ...


COMMANDS: dict[str, Command] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "embed": embed,
    "generate": generate,
    "chat": chat,
    "summary": summary,
    "plot": plot,
    "compare": compare,
    "export": export,
    "run": run,
    "configs": configs,
}
