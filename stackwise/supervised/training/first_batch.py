"""Looks at a task's first batch for mistakes that would only show as a wrong loss."""

import functools
import warnings

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiling import compiled_call
from stackwise.base.paths import predicts_next_token
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.combinators import Cache, Parallel, Remat, Serial
from stackwise.combinators.routing import selected_indices
from stackwise.distributed.layout import Layout
from stackwise.fastmath.types import Tree
from stackwise.layers import AssertShape, Embedding
from stackwise.supervised.training.objectives import are_categories, loss_inputs


def warn_about_mistakes(model: Layer, batch: Tree, loss: Layer, layout: Layout) -> None:
    """Makes all the checks, on an initialised model."""
    with layout.tracing(batch) as rows:
        _warn_about_unknown_labels(model, rows, loss)
    _warn_about_ids(model, batch)
    if not (layout.is_per_device or layout.spans_processes):  # There it cannot just be called.
        _warn_about_logits(model, batch, loss)


def _warn_about_unknown_labels(model: Layer, batch: Tree, loss: Layer) -> None:
    """Warns of targets that name no category, since a cross-entropy scores them as perfect."""
    if loss.traits.cross_entropy_of is None:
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
            stacklevel=5,
        )


def _warn_about_ids(model: Layer, batch: Tree) -> None:
    """Warns of ids that an `Embedding` would clip, and of targets that a model could just copy."""
    items = as_items(batch)
    _follow_the_batch(model, items)
    if predicts_next_token(model) and len(items) > 1 and np.array_equal(*items[:2]):
        warnings.warn(
            f"{model.name} predicts the next token, but the targets are the inputs, so it will "
            "learn to copy. Use the ids one place later, as `text_inputs(next_token=True)` does.",
            stacklevel=5,
        )


def _follow_the_batch(layer: Layer, stack: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """Checks the ids that reach an `Embedding` unchanged, and returns the stack after the layer.

    That has None for what is no longer an item of the batch.
    """
    inputs, rest = stack[: layer.n_in], stack[layer.n_in :]
    if isinstance(layer, Embedding) and inputs and hasattr(inputs[0], "shape"):
        ids, n_ids = np.asarray(inputs[0]), fastmath.tree_leaves(layer.weights)[0].shape[0]
        if (unknown := ids[(ids < 0) | (ids >= n_ids)]).size:
            warnings.warn(
                f"The first batch has the id {unknown[0]}, but {layer.name} has only the ids 0 to "
                f"{n_ids - 1}, and takes the nearest. Raise its vocab_size.",
                stacklevel=2,
            )
    if isinstance(layer, AssertShape) or layer.traits.shifts_input:
        return stack
    if (indices := selected_indices(layer)) is not None and len(inputs) == layer.n_in:
        return (*(inputs[i] for i in indices), *rest)
    if type(layer) is Parallel:
        outputs: tuple[Tree, ...] = ()
        for part in layer.sublayers:
            outputs, inputs = (
                outputs + _follow_the_batch(part, inputs[: part.n_in]),
                inputs[part.n_in :],
            )
        return outputs + rest
    if type(layer) is Serial or isinstance(layer, (Remat, Cache)):
        return functools.reduce(
            lambda items, part: _follow_the_batch(part, items), layer.sublayers, stack
        )
    return (None,) * layer.n_out + rest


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
            stacklevel=5,
        )


def _declares_log_probs(model: Layer) -> bool:
    """Spares most correct models the compilation of a forward pass."""
    while not model.traits.gives_log_probs and isinstance(model, Serial) and model.sublayers:
        model = model.sublayers[-1]
    return model.traits.gives_log_probs
