"""The models of Trax's papers, which `models` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names

__all__ = []

_serve_old_names(__name__)
