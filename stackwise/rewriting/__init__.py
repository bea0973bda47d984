"""The one pass that turns a model into one that computes the same, and compiles or runs faster."""

from stackwise.rewriting.rewritten import (
    Rewritten,
    Slices,
    joined,
    sliced,
    stacked,
    unsliced,
    unstacked,
)

__all__ = ["Rewritten", "Slices", "joined", "sliced", "stacked", "unsliced", "unstacked"]
