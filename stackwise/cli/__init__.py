"""The `stackwise` command."""

from stackwise.cli.main import main
from stackwise.compat.hooks import serve_old_names as _serve_old_names

__all__ = ["main"]

_serve_old_names(__name__)
