"""Brings the layers in a pickle of release 11cc20f up to date.

That release had no traits, and told such facts by names. So here, and only here, names decide.
"""

import functools
from typing import Any

from stackwise import layers as tl
from stackwise.base import Layer, PureLayer
from stackwise.base.modes import View
from stackwise.base.traits import STOCK, declare

_RENAMED = {
    "_weights_slot": "own_weights",
    "_state_slot": "own_state",
    "_input_signature": "init_signature",
}
_NOW_TRAITS = {
    "_n_member_axes": "n_ensemble_axes",
    "_origin": "origin",
    "_predicts_next_token": "predicts_next_token",
    "_title": "title",
}
_SERIAL_LOSSES = (
    *("BinaryCrossEntropyLoss", "BinaryCrossEntropySum"),
    *("CrossEntropyLoss", "CrossEntropyLossWithLogSoftmax", "CrossEntropySum"),
)


def upgrade_layer(layer: Layer) -> None:
    """Renames the attributes of a layer that has just been unpickled, and declares its traits."""
    members = vars(layer)
    for old in _RENAMED.keys() & members.keys():
        members[_RENAMED[old]] = members.pop(old)
    if "_viewer" in members:
        layer._view = View(
            members.pop("_viewer"), members.pop("_built_mode", None), members.pop("_has_own_caches")
        )
    if isinstance(layer, PureLayer):
        _declare_pure_layer(layer)
    elif type(layer) is tl.Serial:
        _declare_serial(layer)
    elif isinstance(layer, tl.LoRA):
        declare(layer, weights_assume=f"alpha / rank = {members['_scale']:g}")
    elif isinstance(layer, tl.PureAttention):
        declare(layer, weights_assume=f"n_heads = {members['_n_heads']}")
    elif isinstance(layer, tl.RotaryPositions):
        declare(layer, weights_assume=f"base = {members['_base']:g}")
    for old in _NOW_TRAITS.keys() & members.keys():
        declare(layer, **{_NOW_TRAITS[old]: members.pop(old)})


def _declare_pure_layer(layer: PureLayer) -> None:
    members = vars(layer)
    function = members["_forward_fn"]
    if not _is_stock(function):
        return
    if type(layer) is PureLayer:
        layer.traits = STOCK
    if layer.name == "LogSoftmax":
        layer.traits = tl.LogSoftmax(function.args[0].keywords["axis"]).traits
    if layer.name == "SplitIntoHeads":
        declare(layer, weights_assume=f"n_heads = {function.args[0].keywords['n_heads']}")
    if layer.name == "BinaryCrossEntropy":
        layer.traits = tl.BinaryCrossEntropy().traits
    if layer.name.endswith("CategoryCrossEntropy"):
        layer.traits = STOCK.replace(
            cross_entropy_of="logits", loss_per_position=members.pop("losses")
        )


def _declare_serial(layer: Layer) -> None:
    members, kinds = vars(layer), [type(each) for each in layer.sublayers]
    shown = members["_sublayers_to_print"]
    if layer.name in _SERIAL_LOSSES and shown == []:
        layer.traits = getattr(tl, layer.name)().traits
    if kinds == [PureLayer, tl.Parallel] and shown is not None:
        declare(layer, is_branch=True)
    is_checked_dense = kinds == [tl.AssertShape, tl.Dense, tl.AssertShape]
    if is_checked_dense and vars(layer.sublayers[2])["_spec"] == "...v":  # A model's last layer.
        declare(layer, is_positionwise=True)
    if members.get("_title") == "Residual":
        declare(layer, is_residual=True)
    if not members.pop("_can_predict", True):
        declare(layer, sees_whole_sequences=True)


def _is_stock(value: Any) -> bool:
    """Tells whether a function, with the functions that it is applied to, is Stackwise's own."""
    if isinstance(value, functools.partial):
        return all(map(_is_stock, (value.func, *value.args, *value.keywords.values())))
    return not callable(value) or str(getattr(value, "__module__", "")).startswith("stackwise.")
