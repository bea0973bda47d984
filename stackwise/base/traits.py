"""Traits: the facts that a layer declares about itself, so that nothing has to guess them."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from stackwise.fastmath.types import Function

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

__all__ = ["Traits"]

AnyLayer = TypeVar("AnyLayer", bound="Layer")
AnyFunction = TypeVar("AnyFunction", bound=Function)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What the library may assume of a layer. The defaults assume nothing, and are always safe.

    Set them as `traits` on a layer's class or on one layer, or pass them to `Fn`. The first seven
    are promises about the layer's code: a subclass that adds or overrides a method other than
    `__init__` loses them, unless it declares them again. Nothing checks a promise, and a false one
    changes results; to test it, compare with `fastmath.set_optimizations(False)`.

    Attributes:
        is_pure: `forward` depends only on its inputs, on the layer's attributes, weights, state and
            `rng`, and on its sublayers; and it has no other effects. Equal blocks of such layers
            are traced once, and scanned.
        is_portable: Its code uses arrays only through `fastmath`, and gives the same on every
            backend. Its weights are then drawn with NumPy, which needs no compilation.
        is_positionwise: It maps each vector along the last axis by itself, with no state and no
            random draws, as `Dense` does. At a model's end, such layers are fused with the loss.
        gives_log_probs: Its output is log-probabilities along the last axis.
        loss_per_position: For a loss that is the mean, or with a third input the weighted mean, of
            `f(scores, target_ids)`, that function from `[..., n]` and `[...]` to `[...]`. The loss
            can then run in chunks, so that the scores never exist all at once.
        can_rewind: In predict mode it takes a sequence in pieces of any lengths. It has a method
            `rewound(state, position)`, which returns its state as it was after so many positions,
            and `max_positions`, which may be None. `generate` then compiles once per size class.
        scans_itself: It is a cell without state or random draws, whose method `scan(xs, carry)`
            gives what a `Scan` along axis 1 does, for `[batch, length, depth]` and one carry; or
            None, to leave that to the `Scan`.
        cross_entropy_of: For a cross-entropy over categories, what its first input must be; or
            'binary' for one against targets from 0 to 1. Training then checks its inputs.
        shifts_input: It moves a sequence later, so that a position sees only earlier tokens.
        predicts_next_token: It is a language model whose logits at a position are for the next one.
        is_residual: It adds a block's output to a shortcut, as `Residual` does.
        is_branch: It gives several layers a copy of its inputs, as `Branch` does.
        takes_mask: Its last input is a padding mask, which `Bidirectional` must reverse too.
        sees_whole_sequences: It gets whole sequences even while a decoder predicts, as an encoder
            does, so a predict view has it in eval mode.
        prepends_source: It puts the source in front of the target, so that the decoder's caches
            need room for both.
        state: 'cache' for what a layer remembers between calls in predict mode; 'fixed' for state
            whose shapes never change, and which all modes share. By default, the state of a layer
            that has a `mode` counts as a cache.
        has_sized_cache: It has a method `fit_cache_to(n_positions)`, with which `generate` makes
            its next cache just large enough. That must change none of its results.
        state_copies_sublayers: Replacing a layer inside it outdates its state.
        has_running_statistics: In train mode it updates statistics in its state, unless
            `own_state.is_frozen`.
        weights_assume: Settings that decide what the model's weights mean but not their shapes, as
            in 'n_heads=4'. Checkpoints keep the text, and loading one warns if it has changed.
        starts_frozen: Its weights are frozen until `unfreeze` is called.
        n_ensemble_axes: How many of the first axes of its weights count members of ensembles.
        is_transparent: Its weights, state and paths are those of its one sublayer.
        wraps_for_predicting: It has one sublayer, which stands in its place if the model is built
            in another mode. The checkpoints of such a model can then be loaded.
        is_in_paths: False for a layer that only joins a model to its loss or its metrics.
        title: What paths, summaries and diagrams call it, where its `name` has to stay Trax's.
        origin: For a pretrained model, JSON with its `folder`, `config` and `head`; its settings
            for `generation`, if it writes texts; and from the Hub, its `name` and `revision`.
    """

    is_pure: bool = False
    is_portable: bool = False
    is_positionwise: bool = False
    gives_log_probs: bool = False
    loss_per_position: Function | None = None
    can_rewind: bool = False
    scans_itself: bool = False

    cross_entropy_of: Literal["logits", "log_probs", "binary"] | None = None
    shifts_input: bool = False
    predicts_next_token: bool = False
    is_residual: bool = False
    is_branch: bool = False
    takes_mask: bool = False
    sees_whole_sequences: bool = False
    prepends_source: bool = False

    state: Literal["cache", "fixed"] | None = None
    has_sized_cache: bool = False
    state_copies_sublayers: bool = False
    has_running_statistics: bool = False
    weights_assume: str | None = None
    starts_frozen: bool = False
    n_ensemble_axes: int = 0

    is_transparent: bool = False
    wraps_for_predicting: bool = False
    is_in_paths: bool = True
    title: str | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        choices = {
            "cross_entropy_of": ("logits", "log_probs", "binary"),
            "state": ("cache", "fixed"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (*allowed, None):
                raise ValueError(f"{name} must be one of {allowed}, or None; got {value!r}.")

    def replace(self, **changes: Any) -> Self:
        """Returns these traits with some changed."""
        return dataclasses.replace(self, **changes)

    def without_promises(self) -> Self:
        """Returns the traits that still hold when a subclass changes the code."""
        return self.replace(
            is_pure=False,
            is_portable=False,
            is_positionwise=False,
            gives_log_probs=False,
            loss_per_position=None,
            can_rewind=False,
            scans_itself=False,
        )


STOCK = Traits(is_pure=True, is_portable=True)  # What nearly all of Stackwise's own layers are.


def declare(layer: AnyLayer, **traits: Any) -> AnyLayer:
    """Changes some traits of one layer, and returns the layer."""
    layer.traits = layer.traits.replace(**traits)
    return layer


def has_code_beyond_its_traits(cls: type) -> bool:
    """Tells whether a class has methods that the class whose `traits` it inherits did not have."""
    for base in cls.__mro__:
        if "traits" in vars(base):
            break
        members = [member for name, member in vars(base).items() if name != "__init__"]
        if any(callable(member) or isinstance(member, property) for member in members):
            return True
    return False


portable_functions: weakref.WeakSet[Function] = weakref.WeakSet()


def portable(function: AnyFunction) -> AnyFunction:
    """Declares of a function that layers hold, such as an initializer, that it `is_portable`."""
    portable_functions.add(function)
    return function
