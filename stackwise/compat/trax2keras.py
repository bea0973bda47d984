"""Trax's module of `AsKeras`. Importing it does not import Keras yet."""

from stackwise.compat.hooks import serve_old_names

serve_old_names("stackwise.compat")
