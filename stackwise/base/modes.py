"""Views of a model in another mode: copies of its layers that have the same slots."""

from __future__ import annotations

import copy
import inspect
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from stackwise.base.binding import ShadowSlot, Slot
from stackwise.base.paths import walk
from stackwise.config.registry import suggestion

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

MODES = ("train", "eval", "predict")

Model = TypeVar("Model", bound="Layer")


def checked_mode(mode: str) -> str:
    """Returns `mode`. Any unknown one acts like 'eval', so a near miss gets a warning."""
    is_unknown = isinstance(mode, str) and mode not in MODES
    if is_unknown and (advice := suggestion(mode, ["train", "predict"])):
        warnings.warn(f"The mode {mode!r} acts like 'eval'.{advice}", stacklevel=2)
    return mode


def view_in_mode(model: Model, mode: str) -> Model:
    """Implements `Layer.with_mode`."""
    if mode not in MODES:
        raise ValueError(f"The mode must be 'train', 'eval' or 'predict'; got {mode!r}.")
    places = list(walk(model))
    if fixed := [path for layer, _, path in places if _is_stuck(layer, mode)]:
        more = f" and {len(fixed) - 1} more" if fixed[1:] else ""
        warnings.warn(
            f"{fixed[0]}{more} cannot switch to {mode} mode, having fixed its mode privately. Let "
            "the layer set `self.mode = mode` and read that in `forward`, or build a second "
            f"model with mode={mode!r} (give it to `Loop` as `eval_model=`).",
            stacklevel=3,
        )
    # In a model that was built for this mode, the parts built in eval mode are meant to stay so.
    # A `Scan` does not tell: it is in train mode by default, which is the same as eval to it.
    witnesses = [p.layer for p in places if mode == "predict" or not _only_caches(p.layer)]
    keeps_eval_parts = any(_built_mode(layer) == mode for layer in witnesses)
    viewer = Viewer(mode, keeps_eval_parts)
    view: Model = viewer.view_of(model, mode, {})
    # No layer calls the whole model. Compiled code may hold on to a layer, but then not to this.
    del viewer._views[model._weights_slot]
    return view


class Viewer:
    """Makes the layers of one view, and stays with them to replace what it could not reach."""

    def __init__(self, mode: str, keeps_eval_parts: bool) -> None:
        self._mode, self._keeps_eval_parts = mode, keeps_eval_parts
        self._views: dict[Slot, Layer] = {}

    def stand_in_for(self, layer: Layer) -> Layer:
        """Returns what to run when a layer of the view calls an original, as a closure may."""
        if layer._weights_slot in self._views:
            return self._views[layer._weights_slot]
        if self._mode == "train" or _mode(layer) == "predict":
            return layer
        # No tree has a place for this layer's caches, but its dropout can be turned off.
        view: Layer = Viewer("eval", False).view_of(layer, "eval", {})
        return view

    def view_of(self, value: Any, mode: str, made: dict[int, Layer]) -> Any:
        """Returns `value` with each layer in it replaced by its view; `made` has those by id."""
        return map_layers(lambda layer: self._view_of_layer(layer, mode, made), value)

    def _view_of_layer(self, value: Layer, mode: str, made: dict[int, Layer]) -> Layer:
        if id(value) not in made:
            mode = "eval" if mode == "predict" and not value._can_predict else mode
            view = made[id(value)] = copy.copy(value)
            # This also gives the copy the original's slots.
            vars(view).update(
                {k: self.view_of(item, mode, made) for k, item in vars(value).items()}
            )
            stays_in_eval = self._keeps_eval_parts and _built_mode(value) == "eval"
            _switch(view, "eval" if stays_in_eval else mode)
            view._viewer = self
            self._views.setdefault(value._weights_slot, view)
        return made[id(value)]


def map_layers(f: Callable[[Layer], Layer], value: Any) -> Any:
    """Returns an attribute's value with `f(layer)` for each layer that it holds or is bound to."""
    if type(value) in (list, tuple):
        return type(value)(map_layers(f, item) for item in value)
    if type(value) is dict:
        return {key: map_layers(f, item) for key, item in value.items()}
    if isinstance(value, types.MethodType) and _is_layer(value.__self__):
        return types.MethodType(value.__func__, map_layers(f, value.__self__))
    return f(value) if _is_layer(value) else value


def _switch(view: Layer, mode: str) -> None:
    """Finishes a view whose sublayers are views already, and whose slots are the original's."""
    old_mode = _mode(view)
    if old_mode is not None:
        view._built_mode = _built_mode(view)
        vars(view)["mode"] = mode
    has_cache = view._state_is_a_cache() and "predict" in (old_mode, mode)
    view._has_own_caches = has_cache or any(layer._has_own_caches for layer in view.sublayers)
    slot = view._state_slot
    if has_cache and old_mode in ("predict", None) and not isinstance(slot, ShadowSlot):
        view._state_slot = Slot((), slot.is_initialised)
    elif view._has_own_caches:
        view._state_slot = ShadowSlot(slot.original if isinstance(slot, ShadowSlot) else slot)


def _is_layer(value: object) -> bool:
    return isinstance(getattr(value, "_weights_slot", None), Slot)


def _only_caches(layer: Layer) -> bool:
    return bool(layer.sublayers) and layer._state_is_a_cache()


def _mode(layer: Layer) -> str | None:
    """Returns the layer's `mode`, unless that attribute means something else, as padding's does."""
    mode = vars(layer).get("mode")
    return mode if isinstance(mode, str) and mode in MODES else None


def _built_mode(layer: Layer) -> str | None:
    return layer._built_mode or _mode(layer)


def _is_stuck(layer: Layer, mode: str) -> bool:
    """Tells whether a user's layer seems to depend on a mode other than `mode`, in private."""
    if "mode" in vars(layer):
        return False
    private_mode = vars(layer).get("_mode", layer._captured_mode())
    if isinstance(private_mode, str):
        return private_mode in MODES and private_mode not in (mode, "eval")
    # A combinator that takes a mode usually just hands it to its sublayers.
    return not layer.sublayers and "mode" in inspect.signature(type(layer).__init__).parameters
