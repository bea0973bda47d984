"""`Trainer`: the compiled step, its queue, its state between steps, and diagnosis."""

from stackwise.optimizers.trainer.trainer import StepResults, Trainer

__all__ = ["StepResults", "Trainer"]
