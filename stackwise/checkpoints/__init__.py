"""Named arrays to and from files. This package knows nothing of layers."""

from stackwise.errors import CheckpointError

__all__ = ["CheckpointError"]
