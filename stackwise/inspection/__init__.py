"""Seeing inside a model: a table of its layers, a diagram of its data flow, and inner outputs."""

from stackwise.inspection.capturing import capture
from stackwise.inspection.diagrams import diagram
from stackwise.inspection.summaries import Summary, summary

__all__ = ["Summary", "capture", "diagram", "summary"]
