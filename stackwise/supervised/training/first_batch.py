"""Looks at a task's first batch for mistakes that would only show as a wrong loss."""

import math
import warnings

import numpy as np

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.compiled.cache import compiled_call
from stackwise.base.paths import predicts_next_token
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.combinators import Serial
from stackwise.distributed.layout import Layout
from stackwise.errors import TrainingWarning
from stackwise.fastmath.types import Tree
from stackwise.supervised.training.objectives import WithLoss, loss_inputs


def check_first_batch(model: Layer, batch: Tree, loss: Layer, layout: Layout) -> None:
    """Makes all the checks, on an initialised model. Every step counts ids out of range itself."""
    _warn_about_copying(model, batch)
    if loss.traits.cross_entropy_of not in ("logits", "log_probs"):
        return
    with layout.tracing(batch) as rows:
        scores, *rest = loss_inputs(model, rows)
    if not (layout.is_per_device or layout.spans_processes):  # There it cannot just be called.
        if rest and _are_real_numbers_per_prediction(scores, rest[0]):
            _refuse_fractions(model, batch, loss)
        _warn_about_logits(model, batch, loss)
    if isinstance(scores, shapes.ShapeDtype) and scores.shape[-1:] == (1,):
        warnings.warn(
            f"The model scores only one category, so {loss.name} is always 0. Give it one output "
            "per category; or use `BinaryCrossEntropy` for yes or no, and `L2Loss` for numbers.",
            TrainingWarning,
            stacklevel=4,
        )


def _are_real_numbers_per_prediction(scores: shapes.Signature, targets: shapes.Signature) -> bool:
    return (
        isinstance(scores, shapes.ShapeDtype)
        and isinstance(targets, shapes.ShapeDtype)
        and "float" in str(targets.dtype)
        and math.prod(targets.shape) == math.prod(scores.shape[:-1])
    )


def _refuse_fractions(model: Layer, batch: Tree, loss: Layer) -> None:
    """Refuses a regression under a cross-entropy. Whole numbers in any dtype serve as ids."""
    joined = WithLoss(model, Serial([]))
    stack, _ = compiled_call(joined, batch, joined.weights, joined.state, model.rng)
    targets = np.asarray(stack[1], np.float64)
    if (fractions := targets[np.abs(targets - np.round(targets)) > 0]).size > targets.size / 2:
        raise ValueError(
            f"The targets are real numbers, such as {fractions[0]:g}, but the loss {loss.name} "
            "takes the ids of categories. For a regression use `L2Loss`; in a config, that is "
            "`train.loss_fn = @L2Loss()`."
        )


def _warn_about_copying(model: Layer, batch: Tree) -> None:
    items = as_items(batch)
    if predicts_next_token(model) and len(items) > 1 and np.array_equal(*items[:2]):
        warnings.warn(
            f"{model.name} predicts the next token, but the targets are the inputs, so it will "
            "learn to copy. Use the ids one place later, as `text_inputs(next_token=True)` does.",
            TrainingWarning,
            stacklevel=5,
        )


def _warn_about_logits(model: Layer, batch: Tree, loss: Layer) -> None:
    """Warns if a loss that takes log-probabilities gets something else."""
    if loss.traits.cross_entropy_of != "log_probs" or _declares_log_probs(model):
        return
    inputs = inputs_from_stack(batch, model.n_in)
    outputs, _ = compiled_call(model, inputs, model.weights, model.state, model.rng)
    log_totals = np.logaddexp.reduce(np.asarray(as_items(outputs)[0], np.float32), axis=-1)
    if np.abs(log_totals).max() > 0.05:  # Leaves room for the rounding of bfloat16.
        warnings.warn(
            f"{loss.name} takes log-probabilities, and the model's outputs are not "
            "log-probabilities, so the loss is meaningless. For logits, use "
            "`WeightedCategoryCrossEntropy`, or end the model with `LogSoftmax`.",
            TrainingWarning,
            stacklevel=5,
        )


def _declares_log_probs(model: Layer) -> bool:
    """Spares most correct models the compilation of a forward pass."""
    while not model.traits.gives_log_probs and isinstance(model, Serial) and model.sublayers:
        model = model.sublayers[-1]
    return model.traits.gives_log_probs
