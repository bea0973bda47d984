"""Opens a trained run, to evaluate it, predict with it, sample from it or export it."""

from stackwise.trained.run import TrainedRun, load

__all__ = ["TrainedRun", "load"]
