"""`History`, the metrics of a run over time."""

from stackwise.runs.history import History

__all__ = ["History"]
