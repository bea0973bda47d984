"""The loss and the metrics that suit a run's target, for a config that serves several tasks."""

from stackwise import layers as tl
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.data.presets.targets import task_of
from stackwise.data.run_files import current_files
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

__all__ = ["task_loss", "task_metrics"]


@configurable("trax.supervised")
def task_loss(*, label_smoothing: float | None = None, per_member: bool = False) -> tl.Layer:
    """Returns the loss for `train`'s inputs: `train.loss_fn = @task_loss`.

    That is `L2Loss` for a regression, `WeightedBinaryCrossEntropy` for sets of labels, and else
    `WeightedCategoryCrossEntropy`.

    Args:
        label_smoothing: That of the last.
        per_member: Whether the outputs may be those of an ensemble's members, `[batch, n_members,
            n]`, as in `TableModel`. Each member then counts as a row of its own.
    """
    match task_of(current_files()):
        case "regression":
            loss = tl.L2Loss()
        case "multilabel":
            loss = tl.WeightedBinaryCrossEntropy()
        case _:
            options = {} if label_smoothing is None else {"label_smoothing": label_smoothing}
            loss = tl.WeightedCategoryCrossEntropy(**options)  # Gin may have bound it instead.
    if not per_member:
        return loss
    members = tl.Fn("WithMembers", _with_an_axis_of_members, traits=STOCK)
    return tl.Serial(members, tl.PerMember(loss), name=loss.name)


def _with_an_axis_of_members(outputs: Array) -> Array:
    return np.reshape(outputs, (outputs.shape[0], -1, outputs.shape[-1]))


@configurable("trax.supervised")
def task_metrics() -> dict[str, tl.Layer]:
    """Returns R² for a regression, and accuracy for classes: `train.metrics = @task_metrics`."""
    match task_of(current_files()):
        case "regression":
            return {"r2": tl.RSquared()}
        case "classification":
            return {"accuracy": tl.WeightedCategoryAccuracy()}
        case _:
            return {}
