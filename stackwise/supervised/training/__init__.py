"""The training loop, and its tasks."""

from stackwise.supervised.training.loop import Loop
from stackwise.supervised.training.tasks import EvalTask, TrainTask

__all__ = ["EvalTask", "Loop", "TrainTask"]
