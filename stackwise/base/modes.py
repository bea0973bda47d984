"""Views of a model in another mode: copies of its layers that have the same slots."""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import TYPE_CHECKING, Any, TypeVar

from stackwise.base.binding import Slot
from stackwise.base.paths import walk

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

MODES = ("train", "eval", "predict")

Model = TypeVar("Model", bound="Layer")


def view_in_mode(model: Model, mode: str, layer_class: type[Layer]) -> Model:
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
    keeps_eval_parts = any(_built_mode(place.layer) == mode for place in places)
    views: dict[int, Layer] = {}

    def view_of(value: Any, mode: str) -> Any:
        """Returns `value` with each layer in it replaced by that layer's view."""
        if type(value) in (list, tuple):
            return type(value)(view_of(item, mode) for item in value)
        if type(value) is dict:
            return {key: view_of(item, mode) for key, item in value.items()}
        if not isinstance(value, layer_class):
            return value
        if id(value) not in views:
            mode = "eval" if mode == "predict" and not value._can_predict else mode
            view = views[id(value)] = copy.copy(value)
            # This also gives the copy the original's slots.
            vars(view).update({name: view_of(item, mode) for name, item in vars(value).items()})
            stays_in_eval = keeps_eval_parts and _built_mode(value) == "eval"
            _switch(view, "eval" if stays_in_eval else mode)
        return views[id(value)]

    root: Model = view_of(model, mode)
    return root


def _switch(view: Layer, mode: str) -> None:
    """Finishes a view whose sublayers are views already, and whose slots are the original's."""
    old_mode = _mode(view)
    if old_mode is not None:
        view._built_mode = _built_mode(view)
        vars(view)["mode"] = mode
    has_cache = view._state_is_a_cache() and "predict" in (old_mode, mode)
    view._is_view = True
    view._has_own_caches = has_cache or any(layer._has_own_caches for layer in view.sublayers)
    if view._has_own_caches:
        must_empty = has_cache and old_mode in ("predict", None)
        slot = view._state_slot
        view._state_slot = Slot(() if must_empty else slot.value, slot.is_initialised)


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
