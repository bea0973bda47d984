"""The `Layer` class, and the machinery that runs, initialises and saves layers."""

from stackwise.base.layer import Layer
from stackwise.base.nesting import (
    EMPTY_STATE,
    EMPTY_WEIGHTS,
    GET_STATE_FROM_CACHE,
    GET_WEIGHTS_FROM_CACHE,
    flatten_weights_and_state,
    unflatten_weights_and_state,
)
from stackwise.base.paths import find_layers
from stackwise.base.pure import Fn, PureLayer, to_list
from stackwise.base.traits import Traits
from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.errors import LayerError

__all__ = [
    "EMPTY_STATE",
    "EMPTY_WEIGHTS",
    "GET_STATE_FROM_CACHE",
    "GET_WEIGHTS_FROM_CACHE",
    "Fn",
    "Layer",
    "LayerError",
    "PureLayer",
    "Traits",
    "find_layers",
    "flatten_weights_and_state",
    "to_list",
    "unflatten_weights_and_state",
]

_serve_old_names(__name__)
