"""Changes a model for fine-tuning: freezes or replaces the layers that a selector picks.

Selectors are those of `find_layers`; `freeze` and `unfreeze` also take patterns for arrays. The
`with_` functions return a new model, and do not change the one that they are given.
"""

from collections.abc import Callable

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.copying import Copier, copy_tree
from stackwise.base.initialising import init_missing
from stackwise.base.named import select
from stackwise.base.paths import Selector, require_layers, walk
from stackwise.base.variables import Variable
from stackwise.combinators.serial import Layers, as_one_layer
from stackwise.config import configurable


@configurable("trax.layers")
def freeze(model: Layer, selector: Selector = "*", *, statistics: bool = False) -> Layer:
    """Makes training leave the picked weights as they are; returns `model`.

    The selector picks layers, or after `init` also arrays, as '*/bias' does. Those weights get no
    gradients and no optimizer slots. Their layers' running statistics, such as `BatchNorm`'s, still
    move, and training warns of that. With `statistics` they are frozen too, and used as in eval
    mode.
    """
    layers, arrays = select(model, selector)
    for layer in layers:
        layer.own_weights.set_frozen(True)
    for layer, position, _ in arrays:
        layer.own_weights.set_frozen_at(position, True)
    for layer in [*layers, *(array.layer for array in arrays)]:
        if statistics and layer.traits.has_running_statistics:
            layer.own_state.set_frozen(True)
    return model


@configurable("trax.layers")
def freeze_all_but_last(model: Layer, n: int, *, selector: Selector = "*.Block") -> Layer:
    """Freezes all that comes before the last `n` of the picked layers; returns `model`.

    Running statistics there are frozen too. Gradients then need not go back any further. With
    `n=0` only what follows the last picked layer trains.
    """
    paths = require_layers(model, selector)
    if not isinstance(n, int) or not 0 <= n <= len(paths):
        raise ValueError(f"n must be from 0 to the {len(paths)} layers picked; got {n!r}.")
    picked = [place.indices for place in walk(model) if place.path in paths]
    end = picked[-n] if n else (*picked[-1][:-1], picked[-1][-1] + 1)
    for layer, indices, _ in walk(model):
        if indices < end[: len(indices)]:  # It comes earlier, and does not contain that place.
            freeze(layer, "*", statistics=True)
    return model


@configurable("trax.layers")
def unfreeze(model: Layer, selector: Selector = "*") -> Layer:
    """Undoes `freeze`, also in the middle of a run; returns `model`.

    Picking arrays leaves their layers' running statistics as they are, frozen or not.
    """
    layers, arrays = select(model, selector)
    for layer in layers:
        layer.own_weights.set_frozen(False)
        layer.own_state.set_frozen(False)
    for layer, position, _ in arrays:
        layer.own_weights.set_frozen_at(position, False)
    return model


@configurable("trax.layers")
def with_replaced(model: Layer, selector: Selector, make_layer: Callable[[], Layers]) -> Layer:
    """Returns a copy with `make_layer()` in place of each picked layer.

    The other layers keep their weights, and the new ones are initialised if the model was. Do not
    call `init` on the result, which would draw all its weights anew.
    """
    picked = {id(layer) for layer in require_layers(model, selector).values()}

    def replacement(old: Layer) -> Layer | None:
        if id(old) not in picked:
            return None
        new = as_one_layer(make_layer())
        if (new.n_in, new.n_out) != (old.n_in, old.n_out):
            raise ValueError(
                f"{old.name} has {old.n_in} input(s) and {old.n_out} output(s), but its "
                f"replacement has {new.n_in} and {new.n_out}. Make them the same."
            )
        return new

    return with_replacements(model, replacement)


def with_replacements(model: Layer, replacement: Callable[[Layer], Layer | None]) -> Layer:
    """Returns a copy with `replacement(layer)` in place of each layer for which that is not None.

    The new layers are initialised if the model was.
    """

    def visit(layer: Layer, copy: Copier) -> Layer:
        if (new := replacement(layer)) is not None:
            return new
        new = copy(layer)
        has_outdated_state = new.traits.state_copies_sublayers and str(new) != str(layer)
        if has_outdated_state:
            new.own_state = Variable()
        has_new_sublayers = not all(inner.own_weights.is_initialised for inner in new.sublayers)
        if has_outdated_state or has_new_sublayers:  # Marks the layer for `init_missing`.
            new.own_weights = Variable(new.own_weights.value, is_initialised=False)
        return new

    result, signature = copy_tree(model, visit), model.init_signature
    if signature is None and model.traits.predicts_next_token and model.own_weights.is_initialised:
        signature = shapes.ShapeDtype((1, 1), numpy.int32)  # A pretrained model had no `init`.
    if signature is not None:
        init_missing(result, signature)
    return result
