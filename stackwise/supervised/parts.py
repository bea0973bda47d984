"""The parts of a run, each given as the thing itself or as a function that makes it."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stackwise import layers as tl
from stackwise.base.stack import inputs_from_stack
from stackwise.fastmath.types import Tree
from stackwise.optimizers.from_optax import FromOptax, is_optax
from stackwise.supervised.heads import are_categories, loss_inputs
from stackwise.supervised.lr_schedules import Schedule

Part = TypeVar("Part")


def build_model(model: tl.Layer | Callable[..., tl.Layer], mode: str) -> tl.Layer:
    """Returns the model that `train`'s argument `model` stands for, in the given mode."""
    if _takes_mode(model):
        return made("model", model(mode=mode), tl.Layer)  # type: ignore[call-arg]
    layer = made("model", model, tl.Layer)
    return layer if mode == "train" else layer.with_mode(mode)


def initial_model(
    model: tl.Layer | Callable[..., tl.Layer],
    batch: Tree,
    checkpoint: str | os.PathLike[str] | None,
) -> tl.Layer:
    """Returns the model to train, with the checkpoint's weights if there is one."""
    layer = build_model(model, "train")
    if checkpoint is not None:
        signature = inputs_from_stack(batch, layer.n_in)
        layer.init_from_file(checkpoint, weights_only=True, input_signature=signature)
    return layer


def separate_eval_model(model: tl.Layer | Callable[..., tl.Layer]) -> tl.Layer | None:
    """Returns a second model in eval mode, if `model` is a function that can make one."""
    return build_model(model, "eval") if _takes_mode(model) else None


def _takes_mode(model: object) -> bool:
    if isinstance(model, tl.Layer) or not callable(model):
        return False
    # A class that gin has scoped shows its signature only in `__init__`.
    parameters = inspect.signature(model.__init__ if inspect.isclass(model) else model).parameters
    if "sublayers" in parameters:  # A combinator's own mode does not reach its sublayers.
        return False
    return any(p.name == "mode" or p.kind is p.VAR_KEYWORD for p in parameters.values())


def made(name: str, part: Any, kind: type[Part]) -> Part:
    """Returns `part`, or what it makes if it is a function or a class."""
    made = part() if callable(part) and not isinstance(part, kind) else part
    made = FromOptax(made) if is_optax(made) else made
    if not isinstance(made, kind):
        raise TypeError(
            f"{name} must be of the type {kind.__name__}, or a function that makes one (`@name` "
            f"in gin); got {made!r}."
        )
    return made


def made_schedule(schedule: Any) -> Schedule | None:
    """Returns a schedule, or what a maker of schedules makes."""
    if schedule is not None and not callable(schedule):
        raise TypeError(
            f"lr_schedule_fn must be a function, such as @multifactor; got {schedule!r}."
        )
    is_schedule = schedule is None or list(inspect.signature(schedule).parameters) == ["step"]
    result: Schedule | None = schedule if is_schedule else schedule()
    return result


def metric_layers(
    metrics: Mapping[str, tl.Layer | Callable[[], tl.Layer]] | None, model: tl.Layer, batch: Tree
) -> dict[str, tl.Layer]:
    """Returns the metrics by name; None stands for the default ones."""
    if metrics is None:
        return _default_metrics(model, batch)
    return {name: made("metrics", metric, tl.Layer) for name, metric in metrics.items()}


def _default_metrics(model: tl.Layer, batch: Tree) -> dict[str, tl.Layer]:
    """Returns Trax's metrics if the loss gets scores, category ids and weights; else none."""
    stack = loss_inputs(model, batch)
    if len(stack) != 3 or not are_categories(*stack[:2]):
        return {}
    return {
        "accuracy": tl.WeightedCategoryAccuracy(),
        "sequence_accuracy": tl.MaskedSequenceAccuracy(),
        "neg_log_perplexity": tl.Serial(tl.WeightedCategoryCrossEntropy(None, 0.0), tl.Negate()),
        "weights_per_batch_per_core": tl.Serial(tl.Select([2]), tl.Sum(None, False)),
    }
