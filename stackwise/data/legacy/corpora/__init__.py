"""Trax's helpers for particular data sets, which `data` imports when one is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names

__all__ = []

_serve_old_names(__name__)
