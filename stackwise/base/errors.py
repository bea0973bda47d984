"""Builds a `LayerError`: the path of the layer that failed, its inputs, and the remedy."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from stackwise import shapes
from stackwise.base.binding import current_binding, read
from stackwise.base.paths import label, walk
from stackwise.config.locations import calling_line
from stackwise.errors import ArgumentError, LayerError
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


def layer_error(layer: Layer, method: str, inputs: Tree, problem: str) -> LayerError:
    """Returns an error that blames `layer`."""
    try:
        signature = shapes.signature(inputs)
    except TypeError:  # Bad inputs may be the very problem.
        signature = inputs
    error = LayerError(label(layer), method, layer._made_at, signature, problem)
    error.layers.append(layer)
    return error


def passing_through(layer: Layer, method: str, inputs: Tree, cause: Exception) -> LayerError:
    """Returns the error to raise when `cause` leaves a method of `layer`."""
    if isinstance(cause, ArgumentError) and not cause.layers:
        vars(cause).update(vars(layer_error(layer, method, inputs, cause.message)))
        return cause
    if isinstance(cause, LayerError):
        if cause.layers and layer.traits.is_in_paths:
            cause.layers.append(layer)
            cause.path = _path_through(cause.layers)
        # The path replaces the frames of the layers in between; the cause keeps its own.
        return cause.with_traceback(None)
    first_paragraph = str(cause).strip().split("\n\n")[0]
    problem = f"{type(cause).__name__}: {first_paragraph}".removesuffix(": ")
    if method == "forward" and _lacks_init(layer):
        problem = (
            "The layer has not been initialised. Call `model.init(shapes.signature(x))` or "
            f"`model.init_from_file(path)` first.\n  cause:   {problem}"
        )
    error = layer_error(layer, method, inputs, problem)
    error.__cause__ = cause
    return error


def _path_through(layers: list[Layer]) -> str:
    """Returns the path of the first layer, given all the layers whose calls enclose its call."""
    paths = {id(place.layer): place.path for place in walk(layers[-1])}
    unlisted: list[str] = []  # Layers that their holder calls, but does not list as sublayers.
    for layer in layers:
        if id(layer) in paths:
            break
        unlisted.insert(0, label(layer))
    return "/".join([paths[id(layer)], *unlisted])


def _lacks_init(layer: Layer) -> bool:
    binding = current_binding()
    return (
        layer._has_init()
        and not layer.sublayers
        and not layer.own_state.is_initialised
        and (binding is None or binding.signatures is None)
        and is_empty(read(layer.own_weights))
        and is_empty(read(layer.own_state))
    )


def wrong_input_count(layer: Layer, n_given: int) -> str:
    """Says that `layer` got `n_given` stack items instead of its `n_in`, and what to do."""
    problem = f"{label(layer)} takes {layer.n_in} input(s), but got {n_given}."
    if (layer.n_in, layer.n_out, n_given) == (3, 1, 2):
        return (
            f"{problem} If it is a loss or a metric, the batch lacks loss weights: yield "
            "(inputs, targets, weights), or add `data.AddLossWeights()` to the pipeline."
        )
    if layer.n_in == 1 and n_given > 1:
        return f"{problem} A list or a tuple is several inputs; wrap numbers in `np.array`."
    return f"{problem} Pass several inputs as one tuple, and check what earlier layers leave."


def creation_site(layer: Layer) -> dict[str, Any]:
    """Returns the user's line, in Python or in a gin file, that is building `layer` now.

    That is the innermost frame outside the libraries, as for a warning.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "stackwise.config.locations" and (line := calling_line()):
            filename, _, number = line.rpartition(":")
            return {"filename": filename, "lineno": int(number)}
        if module.startswith("stackwise.cli"):
            break
        is_library = module.partition(".")[0] in ("stackwise", "gin", "copy")
        if not is_library and not _is_constructor_of(layer, frame):
            return {"filename": frame.f_code.co_filename, "lineno": frame.f_lineno}
        frame = frame.f_back
    return {}


def _is_constructor_of(layer: Layer, frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is layer
