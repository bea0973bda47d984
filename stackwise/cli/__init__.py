"""The `stackwise` command."""

from stackwise.cli.main import main

__all__ = ["main"]
