"""Modes, and views of a model in another mode: copies of its layers with the same variables."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, cast

from stackwise.base.copying import Copier, copy_tree
from stackwise.base.paths import walk
from stackwise.base.variables import ShadowVariable, Variable
from stackwise.config.registry import suggestion
from stackwise.errors import ModeWarning

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

MODES = ("train", "eval", "predict")  # Those that a view can have.
# 'viz' is like 'eval', and makes attention layers keep their attention weights in their state.
Mode: TypeAlias = Literal["train", "eval", "predict", "viz"]

Model = TypeVar("Model", bound="Layer")


def checked_mode(mode: Mode) -> Mode:
    """Returns `mode`. Any unknown one acts like 'eval', so a near miss gets a warning."""
    is_unknown = isinstance(mode, str) and mode not in MODES
    if is_unknown and (advice := suggestion(mode, ["train", "predict"])):
        warnings.warn(f"The mode {mode!r} acts like 'eval'.{advice}", stacklevel=2)
    return mode


def mode_of(layer: Layer) -> Mode | None:
    """Returns the layer's `mode`, unless that attribute means something else, as padding's does."""
    mode = vars(layer).get("mode")
    return cast(Mode, mode) if isinstance(mode, str) and mode in MODES else None


def state_is_a_cache(layer: Layer) -> bool:
    """Tells whether the layer's own state is what it remembers between calls in predict mode."""
    declared = layer.traits.state
    return "mode" in vars(layer) if declared is None else declared == "cache"


def has_own_caches(layer: Layer) -> bool:
    """Tells whether a layer is part of a view, and holds caches that the original does not see."""
    return layer._view is not None and layer._view.has_own_caches


def view_in_mode(model: Model, mode: Mode) -> Model:
    """Implements `Layer.with_mode`."""
    if mode not in MODES:
        raise ValueError(f"The mode must be 'train', 'eval' or 'predict'; got {mode!r}.")
    if stuck := [path for layer, _, path in walk(model) if _has_a_private_mode(layer, mode)]:
        more = f" and {len(stuck) - 1} more" if stuck[1:] else ""
        warnings.warn(
            f"{stuck[0]}{more} cannot switch to {mode} mode, having fixed its mode privately. Let "
            "the layer set `self.mode = mode` and read that in `forward`, or build a second "
            f"model with mode={mode!r} (give it to `Loop` as `eval_model=`).",
            ModeWarning,
            stacklevel=3,
        )
    # In a model that was built for this mode, the parts built in eval mode are meant to stay so.
    was_built_for_it = any(_shows_it_was_built_for(mode, place.layer) for place in walk(model))
    return cast(Model, Viewer(mode, keeps_eval_parts=was_built_for_it).view_of(model))


@dataclasses.dataclass(frozen=True)
class View:
    """What a layer in a view knows beyond what its original does."""

    viewer: Viewer
    built_mode: Mode | None  # The mode that the original was made with.
    has_own_caches: bool


class Viewer:
    """Makes the layers of one view, and redirects their calls of originals to the copies."""

    def __init__(self, mode: Mode, keeps_eval_parts: bool) -> None:
        self._mode, self._keeps_eval_parts = mode, keeps_eval_parts
        self._views: dict[Variable, Layer] = {}

    def view_of(self, model: Layer) -> Layer:
        """Returns the view of a model."""
        modes = [self._mode]  # That of each layer from the root down to the current one.

        def visit(layer: Layer, copy: Copier) -> Layer:
            is_exempt = modes[-1] == "predict" and layer.traits.sees_whole_sequences
            modes.append("eval" if is_exempt else modes[-1])
            view, mode = copy(layer), modes.pop()
            stays_in_eval = self._keeps_eval_parts and _built_mode(layer) == "eval"
            self._switch(view, layer, "eval" if stays_in_eval else mode)
            # No layer calls the whole model. Leaving it out lets it be freed even while compiled
            # code holds on to one of its layers, and so to this object.
            if layer is not model:
                self._views.setdefault(layer.own_weights, view)
            return view

        return copy_tree(model, visit)

    def stand_in_for(self, layer: Layer) -> Layer:
        """Returns what to run when a layer of the view calls an original, as a closure may."""
        if layer.own_weights in self._views:
            return self._views[layer.own_weights]
        if self._mode == "train" or mode_of(layer) == "predict":
            return layer
        # No tree has a place for this layer's caches, but its dropout can be turned off.
        return Viewer("eval", keeps_eval_parts=False).view_of(layer)

    def _switch(self, view: Layer, original: Layer, mode: Mode) -> None:
        """Gives a copy, whose sublayers are views already, its mode and its variables."""
        old_mode = mode_of(original)
        if old_mode is not None:
            vars(view)["mode"] = mode
        has_cache = state_is_a_cache(view) and "predict" in (old_mode, mode)
        holds_caches = has_cache or any(map(has_own_caches, view.sublayers))
        view._view = View(self, _built_mode(original), holds_caches)

        view.own_weights, state = original.own_weights, original.own_state
        if not holds_caches:
            view.own_state = state
        elif isinstance(state, ShadowVariable):
            view.own_state = ShadowVariable(state.original)
        elif has_cache and old_mode in ("predict", None):  # The original's state is a cache too.
            view.own_state = Variable((), state.is_initialised)
        else:
            view.own_state = ShadowVariable(state)


def _built_mode(layer: Layer) -> Mode | None:
    return (layer._view and layer._view.built_mode) or mode_of(layer)


def _shows_it_was_built_for(mode: Mode, layer: Layer) -> bool:
    """A `Scan` is in train mode by default, which to it is the same as eval, so it shows little."""
    is_a_caching_combinator = bool(layer.sublayers) and state_is_a_cache(layer)
    return _built_mode(layer) == mode and (mode == "predict" or not is_a_caching_combinator)


def _has_a_private_mode(layer: Layer, mode: Mode) -> bool:
    """Tells whether a layer seems to depend on a mode other than `mode` that a view cannot set.

    Layers that were written for Trax declare nothing, so this looks for their habits. It leads to
    a warning, and changes no result.
    """
    if "mode" in vars(layer):
        return False
    private_mode = vars(layer).get("_mode", layer._captured_mode())
    if isinstance(private_mode, str):
        return private_mode in MODES and private_mode not in (mode, "eval")
    # A combinator that takes a mode usually just hands it to its sublayers.
    return not layer.sublayers and "mode" in inspect.signature(type(layer).__init__).parameters


class ModeAlias:
    """A layer's `_mode`: another name for `mode`, or an ordinary attribute where that is absent."""

    def __get__(self, layer: object, owner: type) -> Any:
        members = {} if layer is None else vars(layer)
        if members.keys().isdisjoint(("_mode", "mode")):
            raise AttributeError(f"{owner.__name__!r} object has no attribute '_mode'")
        return members.get("_mode", members.get("mode"))

    def __set__(self, layer: object, mode: Any) -> None:
        members = vars(layer)
        has_mode = str(members.get("mode")) in (*MODES, "viz")
        members["mode" if has_mode and "_mode" not in members else "_mode"] = mode
