"""Looks at a task's first batch for mistakes that would only show as a wrong loss."""

import warnings

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.combinators import Serial
from stackwise.fastmath.types import Tree
from stackwise.supervised.heads import are_categories, loss_inputs


def warn_about_unknown_labels(model: Layer, batch: Tree, loss: Layer) -> None:
    """Warns of targets that name no category, since a cross-entropy scores them as perfect."""
    if "CrossEntropy" not in loss.name or "Binary" in loss.name:
        return
    scores, *rest = loss_inputs(model, batch)
    if not 0 < len(rest) <= len(as_items(batch)) or not are_categories(scores, rest[0]):
        return
    targets, *weights = (np.asarray(x) for x in as_items(batch)[-len(rest) :])
    if weights and weights[0].shape == targets.shape:
        targets = targets[weights[0] != 0]
    n_categories = scores.shape[-1]
    if (unknown := targets[(targets < 0) | (targets >= n_categories)]).size:
        warnings.warn(
            f"The first batch has the target {unknown[0]}, but the model scores only the "
            f"categories 0 to {n_categories - 1}, so the loss will be too low. Widen the model's "
            "last layer, renumber the targets, or give such targets the weight 0.",
            stacklevel=4,
        )


def warn_about_logits(model: Layer, batch: Tree, loss: Layer) -> None:
    """Warns if a loss that takes log-probabilities gets something else."""
    if loss.name not in ("CrossEntropyLoss", "CrossEntropySum") or _ends_in_log_softmax(model):
        return
    inputs = inputs_from_stack(batch, model.n_in)
    outputs, _ = fastmath.jit(model.pure_fn)(inputs, model.weights, model.state, model.rng)
    log_totals = np.logaddexp.reduce(np.asarray(as_items(outputs)[0], np.float32), axis=-1)
    if np.abs(log_totals).max() > 0.05:  # Leaves room for the rounding of bfloat16.
        warnings.warn(
            f"{loss.name} takes log-probabilities, and the model's outputs are not "
            "log-probabilities, so the loss is meaningless. For logits, use "
            "`WeightedCategoryCrossEntropy`, or end the model with `LogSoftmax`.",
            stacklevel=4,
        )


def _ends_in_log_softmax(model: Layer) -> bool:
    """Spares most correct models the compilation of a forward pass."""
    while isinstance(model, Serial) and model.sublayers:
        model = model.sublayers[-1]
    return model.name == "LogSoftmax"
