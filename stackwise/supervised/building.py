"""Builds the parts of a run, each given as the thing itself or as a function that makes it."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.stack import inputs_from_stack
from stackwise.config import registry
from stackwise.fastmath.types import Tree
from stackwise.optimizers import FromOptax
from stackwise.optimizers.wrappers.base import is_optax
from stackwise.supervised.lr_schedules import Schedule
from stackwise.supervised.training.measures import Measure, layer_of, takes_arrays
from stackwise.supervised.training.objectives import are_categories, loss_inputs

Part = TypeVar("Part")
Metrics: TypeAlias = Mapping[str, Measure | Callable[[], Measure]]


def build_model(model: tl.Layer | Callable[..., tl.Layer], mode: Mode) -> tl.Layer:
    """Returns the model that `train`'s argument `model` stands for, in the given mode."""
    if _takes_mode(model):
        return build("model", model(mode=mode), tl.Layer)  # type: ignore[call-arg]
    layer = build("model", model, tl.Layer)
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
    """Tells whether `model(mode=...)` builds a model in that mode, as Trax's models do."""
    if isinstance(model, tl.Layer) or not callable(model):
        return False
    # A class that gin has scoped shows its signature only in `__init__`.
    parameters = inspect.signature(model.__init__ if inspect.isclass(model) else model).parameters
    if "sublayers" in parameters:  # A combinator's own mode does not reach its sublayers.
        return False
    return any(p.name == "mode" or p.kind is p.VAR_KEYWORD for p in parameters.values())


def build(name: str, part: object, kind: type[Part]) -> Part:
    """Returns `part`, or what it makes if it is a function or a class."""
    result = part() if callable(part) and not isinstance(part, kind) else part
    result = FromOptax(result) if is_optax(result) else result
    if not isinstance(result, kind):
        raise TypeError(
            f"{name} must be of the type {kind.__name__}, or a function that makes one (`@name` "
            f"in gin); got {result!r}."
        )
    return result


def build_measure(name: str, given: Measure | Callable[[], Measure]) -> tl.Layer:
    """Returns the layer for a loss or a metric. A function that needs no arguments makes one."""
    if callable(given) and not (isinstance(given, tl.Layer) or takes_arrays(given)):
        given = given()
    if takes_arrays(given):
        return layer_of(given)
    if not isinstance(given, tl.Layer):
        raise TypeError(
            f"{name} must be of the type Layer, a function such as `f(outputs, targets)`, or a "
            f"function that makes either (`@name` in gin); got {given!r}."
        )
    return given


def build_metrics(metrics: Metrics | Callable[[], Metrics] | None) -> Metrics | None:
    """Returns the metrics by name as they are, and calls a function that makes them."""
    if isinstance(metrics, tl.Layer) or takes_arrays(metrics):
        raise TypeError(f"metrics must be a dict, such as {{'name': metric}}; got {metrics!r}.")
    return metrics() if callable(metrics) else metrics


def build_count(name: str, given: int | Callable[[], int]) -> int:
    """Returns a number of steps as it is, and calls a function that counts them."""
    count = given() if callable(given) else given
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"{name} must be a whole number, such as 1000; got {count!r}.")
    return count


def build_schedule(given: Callable[..., Any] | None) -> Schedule | None:
    """Returns a schedule as it is, and calls a function that makes one.

    A schedule needs one argument, the step. What makes one needs none, or gets them from gin.
    """
    if given is None:
        return None
    if not callable(given):
        raise TypeError(f"lr_schedule_fn must be a function, such as @multifactor; got {given!r}.")
    parameters = list(inspect.signature(given).parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(required) == len(parameters) == 1 and not registry.gets_its_arguments_from_gin(given):
        return given
    result = given()
    return result if result is None or callable(result) else given  # Its step may have a default.


def metric_layers(
    metrics: Metrics | Callable[[], Metrics] | None, model: tl.Layer, batch: Tree
) -> dict[str, tl.Layer]:
    """Returns the metrics by name; None stands for the default ones."""
    if (by_name := build_metrics(metrics)) is None:
        return _default_metrics(model, batch)
    return {name: build_measure("metrics", metric) for name, metric in by_name.items()}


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
