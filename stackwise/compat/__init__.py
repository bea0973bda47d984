"""Runs code that was written for Trax: the `trax` import name, and every old spelling."""

from stackwise.compat.alias import install

__all__ = ["install"]
